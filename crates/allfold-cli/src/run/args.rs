//! The options of `allfold run`, and the command line that it starts.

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
    pub(super) ranks: usize,

    /// Once the job is ending, how long ranks get before SIGTERM, and again before SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = parse::seconds)]
    #[arg(allow_negative_numbers = true)]
    pub(super) grace: Duration,

    /// Replace up to K ranks that fail, and leave the others running
    #[arg(long, value_name = "K", default_value = "0", allow_negative_numbers = true)]
    pub(super) restarts: usize,

    /// Pin each rank to its own share of the cores, and set OMP_NUM_THREADS to fit
    #[arg(long)]
    pub(super) bind: bool,

    /// Let the ranks write straight to stdout and stderr
    #[arg(long)]
    pub(super) no_label: bool,

    /// Be the supervisor of the foreground process with this pid
    #[arg(long, hide = true)]
    pub(super) supervisor_of: Option<i32>,

    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
}

pub fn command_from(words: &[OsString]) -> Result<Command> {
    let (program, args) = words.split_first().context("the command line is empty")?;
    let mut command = Command::new(program);
    command.args(args);
    Ok(command)
}
