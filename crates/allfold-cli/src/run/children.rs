//! Adopting, reaping and killing descendants.

use std::fs;

use anyhow::{Context, Result};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::ending::Ending;

// /proc/PID/stat reads "pid (name) state parent group session ...". These count from the state.
const PARENT_FIELD: usize = 1;
const SESSION_FIELD: usize = 3;

/// Makes this process the parent of every descendant that loses its own.
pub fn adopt_orphans() -> Result<()> {
    process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")
}

/// Reaps the children that have ended, and returns whether any is still running.
pub fn reap(mut on_end: impl FnMut(Pid, Ending)) -> bool {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => on_end(pid, status.into()),
            Ok(None) => return true,
            Err(_no_children) => return false,
        }
    }
}

/// Kills and reaps the children that are `doomed`, and all their descendants.
///
/// Each generation becomes our children as the one before it dies. Signalling only unreaped
/// children means that a recycled pid is never hit.
pub fn kill_all(doomed: impl Fn(Pid) -> bool) {
    loop {
        let mut killed = list();
        killed.retain(|&pid| doomed(pid) && process::kill_process(pid, Signal::KILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}

fn list() -> Vec<Pid> {
    // Collected first, to give the directory's descriptor back: we may be here for lack of them.
    let mut pids: Vec<Pid> = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?))
        .collect();
    let me = process::getpid().as_raw_pid();
    pids.retain(|&pid| stat_field(pid, PARENT_FIELD) == Some(me));
    pids
}

pub fn session_of(pid: Pid) -> Option<i32> {
    stat_field(pid, SESSION_FIELD)
}

fn stat_field(pid: Pid, field: usize) -> Option<i32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name may hold any byte, parentheses included.
    let stat = String::from_utf8_lossy(&stat);
    let (_, fields) = stat.rsplit_once(')')?;
    fields.split_whitespace().nth(field)?.parse().ok()
}
