//! `allfold run`: starts the ranks of a job on this machine, and sees them all gone.
//!
//! A process cannot clean up after its own SIGKILL, so the launcher is two processes:
//!
//! ```text
//! front ── keeper ─┬─ rank 0 ── whatever it starts
//!                  └─ rank 1
//! ```
//!
//! The *front* is the one that the user started; it only passes signals on. The *keeper* does
//! the work, in a session of its own. Both adopt orphaned descendants, and whichever outlives
//! the other kills the job.

mod children;
mod ending;
mod front;
mod keeper;
mod output;
mod ranks;
mod restarts;
mod signals;
mod sink;

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::parse;

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse::ranks)]
    #[arg(allow_negative_numbers = true)]
    ranks: usize,

    /// Once the job is ending, how long ranks get before SIGTERM, and again before SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = parse::seconds)]
    #[arg(allow_negative_numbers = true)]
    grace: Duration,

    /// Replace up to K ranks that fail, and leave the others running
    #[arg(long, value_name = "K", default_value = "0", allow_negative_numbers = true)]
    restarts: usize,

    /// Let the ranks write straight to stdout and stderr
    #[arg(long)]
    no_label: bool,

    /// Be the keeper of the front with this pid
    #[arg(long, hide = true)]
    keeper_of: Option<i32>,

    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: &Args, itself: &[OsString]) -> Result<u8> {
    match args.keeper_of {
        Some(front) => keeper::main(args, front),
        None => front::main(keeper_command(args, itself)?),
    }
}

/// Runs `command` on each of `ranks` ranks, which write straight to our stdout and stderr.
pub fn unlabelled(ranks: usize, command: Vec<OsString>, itself: &[OsString]) -> Result<u8> {
    let grace = Duration::from_secs(3);
    let args = Args { ranks, grace, restarts: 0, no_label: true, keeper_of: None, command };
    main(&args, itself)
}

fn keeper_command(args: &Args, itself: &[OsString]) -> Result<Command> {
    let mut keeper = command_from(itself)?;
    keeper
        .arg("run")
        .arg(format!("--keeper-of={}", std::process::id()))
        .arg(format!("--ranks={}", args.ranks))
        .arg(format!("--grace={}", args.grace.as_secs_f64()))
        .arg(format!("--restarts={}", args.restarts))
        .args(args.no_label.then_some("--no-label"))
        .arg("--")
        .args(&args.command);
    Ok(keeper)
}

pub fn command_from(words: &[OsString]) -> Result<Command> {
    let (program, args) = words.split_first().context("the command line is empty")?;
    let mut command = Command::new(program);
    command.args(args);
    Ok(command)
}
