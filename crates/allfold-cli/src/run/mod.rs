//! `allfold run`: starts the ranks of a job on this machine, and makes sure that none outlives it.
//!
//! A process cannot clean up after its own SIGKILL, so the launcher is two processes:
//!
//! ```text
//! foreground ── supervisor ─┬─ rank 0 ── whatever it starts
//!                           └─ rank 1
//! ```
//!
//! The *foreground* process is the one that the user started; it only forwards signals. The
//! *supervisor* does the work, in a session of its own. Both adopt orphaned descendants, and
//! whichever outlives the other kills the job.

mod args;
mod children;
mod exit_reason;
mod foreground;
mod output;
mod ranks;
mod restarts;
mod signals;
mod sink;
mod supervisor;

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

pub use self::args::{Args, command_from};

pub fn main(args: &Args, itself: &[OsString]) -> Result<u8> {
    match args.supervisor_of {
        Some(foreground) => supervisor::main(args, foreground),
        None => foreground::main(supervisor_command(args, itself)?),
    }
}

/// Runs `command` on each of `ranks` ranks, which write straight to our stdout and stderr.
pub fn unlabelled(ranks: usize, command: Vec<OsString>, itself: &[OsString]) -> Result<u8> {
    let grace = Duration::from_secs(3);
    let args = Args {
        ranks,
        grace,
        restarts: 0,
        bind: false,
        no_label: true,
        supervisor_of: None,
        command,
    };
    main(&args, itself)
}

fn supervisor_command(args: &Args, itself: &[OsString]) -> Result<Command> {
    let mut supervisor = command_from(itself)?;
    supervisor
        .arg("run")
        .arg(format!("--supervisor-of={}", std::process::id()))
        .arg(format!("--ranks={}", args.ranks))
        .arg(format!("--grace={}", args.grace.as_secs_f64()))
        .arg(format!("--restarts={}", args.restarts))
        .args(args.bind.then_some("--bind"))
        .args(args.no_label.then_some("--no-label"))
        .arg("--")
        .args(&args.command);
    Ok(supervisor)
}
