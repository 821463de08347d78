//! Adopting, reaping and killing descendants.

use anyhow::{Context, Result};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::exit_reason::ExitReason;
use crate::procfs;

/// Makes this process the parent of every descendant that loses its own.
pub fn adopt_orphans() -> Result<()> {
    process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")
}

/// Reaps the children that have ended, and returns whether any is still running.
pub fn reap(mut on_end: impl FnMut(Pid, ExitReason)) -> bool {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => on_end(pid, status.into()),
            Ok(None) => return true,
            Err(_no_children) => return false,
        }
    }
}

/// Kills and reaps the children that `should_kill` selects, and all their descendants.
///
/// Each generation becomes our children as the one before it dies. Signalling only unreaped
/// children means that a recycled pid is never hit.
pub fn kill_all(should_kill: impl Fn(Pid) -> bool) {
    loop {
        let mut killed = list();
        killed.retain(|&pid| should_kill(pid) && process::kill_process(pid, Signal::KILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}

fn list() -> Vec<Pid> {
    let is_child = |&pid: &u32| procfs::parent_of(pid) == Some(std::process::id());
    procfs::pids()
        .into_iter()
        .filter(is_child)
        .filter_map(|pid| Pid::from_raw(pid as i32))
        .collect()
}

pub fn session_of(pid: Pid) -> Option<i32> {
    procfs::session_of(pid.as_raw_pid() as u32).map(|session| session as i32)
}
