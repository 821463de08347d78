//! The foreground process, which the user started. It starts the supervisor and forwards signals to
//! it. If the supervisor is killed, this process kills the ranks.

use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal};
use signal_hook::iterator::Signals;

use super::exit_reason::ExitReason;
use super::{children, signals};

pub fn main(mut supervisor: Command) -> Result<u8> {
    children::adopt_orphans()?;
    let mut caught = Signals::new(signals::caught()).context("cannot catch signals")?;
    let supervisor = supervisor
        .spawn()
        .with_context(|| format!("cannot start {:?}", supervisor.get_program()))?;
    let supervisor = Pid::from_child(&supervisor);

    let exit = loop {
        for signal in caught.wait().filter_map(signals::to_forward) {
            let _ = process::kill_process(supervisor, signal);
            if signal == Signal::TSTP {
                // The shell takes the terminal back only when we stop too.
                let _ = process::kill_process(process::getpid(), Signal::STOP);
            }
        }
        if let Some(exit) = exit_of(supervisor) {
            break exit;
        }
    };

    if let ExitReason::Killed(_) = exit {
        // Children in our own session are not the job's: a shell leaves us the `tee` of
        // `allfold run ... > >(tee log)`.
        let session = children::session_of(process::getpid());
        children::kill_all(|child| children::session_of(child) != session);
        crate::console::log(format_args!("the job's supervisor (pid {supervisor}) {exit}"));
    }
    Ok(exit.status())
}

fn exit_of(child: Pid) -> Option<ExitReason> {
    let mut found = None;
    children::reap(|pid, exit| {
        if pid == child {
            found = Some(exit);
        }
    });
    found
}
