//! The process that the user started: it stands in for the keeper, and outlives it.

use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal};
use signal_hook::iterator::Signals;

use super::ending::Ending;
use super::{children, signals};

pub fn main(mut keeper: Command) -> Result<u8> {
    children::adopt_orphans()?;
    let mut caught = Signals::new(signals::caught()).context("cannot catch signals")?;
    let keeper =
        keeper.spawn().with_context(|| format!("cannot start {:?}", keeper.get_program()))?;
    let keeper = Pid::from_child(&keeper);

    let ending = loop {
        for signal in caught.wait().filter_map(signals::to_forward) {
            let _ = process::kill_process(keeper, signal);
            if signal == Signal::TSTP {
                // The shell takes the terminal back only when we stop too.
                let _ = process::kill_process(process::getpid(), Signal::STOP);
            }
        }
        if let Some(ending) = ending_of(keeper) {
            break ending;
        }
    };

    if let Ending::Killed(_) = ending {
        // Children in our own session are not the job's: a shell leaves us the `tee` of
        // `allfold run ... > >(tee log)`.
        let session = children::session_of(process::getpid());
        children::kill_all(|child| children::session_of(child) != session);
        crate::complain(format_args!("the job's keeper (pid {keeper}) {ending}"));
    }
    Ok(ending.status())
}

fn ending_of(child: Pid) -> Option<Ending> {
    let mut found = None;
    children::reap(|pid, ending| {
        if pid == child {
            found = Some(ending);
        }
    });
    found
}
