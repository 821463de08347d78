//! Which signals the launcher passes on, and what they mean to it.

use std::fs;

use rustix::process::Signal;

/// Signals that ask the job to end.
pub const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];

/// Signals that are forwarded to the ranks, but do not end the job.
const OTHER_FORWARDED: [Signal; 5] =
    [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT, Signal::WINCH];

/// The signals to catch: those that are passed on, and SIGCHLD.
pub fn caught() -> Vec<i32> {
    ENDING
        .into_iter()
        .filter(|&signal| signal != Signal::HUP || !under_nohup())
        .chain(OTHER_FORWARDED)
        .chain([Signal::CHILD])
        .map(Signal::as_raw)
        .collect()
}

/// The signal to pass on for a caught one, if any.
pub fn to_forward(caught: i32) -> Option<Signal> {
    Signal::from_named_raw(caught).filter(|&signal| signal != Signal::CHILD)
}

pub fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), String::from)
}

/// Whether SIGHUP is ignored. Catching it would undo that, for the ranks too.
fn under_nohup() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    status
        .lines()
        .find_map(|line| line.strip_prefix("SigIgn:"))
        .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & (1 << (Signal::HUP.as_raw() - 1)) != 0)
}
