//! Which process holds which socket, by `/proc`. Processes come and go, so nothing here fails.

use std::collections::HashMap;
use std::fs;

use crate::procfs;

/// The pid that holds each socket, by its inode: among `roots` and their descendants, or among all
/// processes if there are no `roots`.
pub fn socket_holders(roots: &[u32]) -> HashMap<u64, u32> {
    let with_parent = |pid| Some((pid, procfs::parent_of(pid)?));
    let parents: HashMap<_, _> = procfs::pids().into_iter().filter_map(with_parent).collect();
    let is_wanted = |&pid: &u32| {
        // A pid that was reused while we looked could close a loop.
        let ancestors = std::iter::successors(Some(pid), |pid| parents.get(pid).copied());
        roots.is_empty() || ancestors.take(parents.len()).any(|ancestor| roots.contains(&ancestor))
    };
    let pids = parents.keys().copied().filter(is_wanted);
    pids.flat_map(|pid| sockets_of(pid).map(move |inode| (inode, pid))).collect()
}

fn sockets_of(pid: u32) -> impl Iterator<Item = u64> {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().filter_map(|entry| {
        let target = fs::read_link(entry.ok()?.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}
