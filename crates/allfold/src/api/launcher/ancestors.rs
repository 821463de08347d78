//! Looks at this process's ancestors, to find its launcher, and how launchers are nested.

use std::fs;

/// Whether some ancestor has the variable `outer` but not `inner`. If this process has both, then
/// whatever set `inner` was started after `outer` was set. Ancestors that cannot be read don't
/// count.
pub(super) fn any_has_only(outer: &str, inner: &str) -> bool {
    let mut environments =
        ancestors().filter_map(|pid| fs::read(format!("/proc/{pid}/environ")).ok());
    environments.any(|environment| has(&environment, outer) && !has(&environment, inner))
}

/// The pid and the start time of the nearest ancestor that is a proxy of Hydra, the `mpiexec` of MPICH
/// and Intel MPI. A job has one proxy on each host.
pub(super) fn hydra_proxy() -> Option<(String, String)> {
    ancestors().find_map(|pid| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.rsplit_once(')')?;
        // The fields after the name count from 3, and the start time is number 22.
        let start = fields.split_whitespace().nth(19).filter(|_| name.ends_with("pmi_proxy"))?;
        Some((pid, start.to_owned()))
    })
}

fn ancestors() -> impl Iterator<Item = String> {
    std::iter::successors(parent_of("self"), |pid| parent_of(pid))
}

fn parent_of(pid: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
}

fn has(environment: &[u8], name: &str) -> bool {
    let entries = environment.split(|&byte| byte == 0);
    entries
        .filter_map(|entry| entry.strip_prefix(name.as_bytes()))
        .any(|rest| matches!(rest, [b'=', _, ..]))
}
