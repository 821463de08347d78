//! `allfold trace`: merges the ranks' flight records into one timeline.

mod estimate;
mod events;
mod files;
mod timeline;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use allfold::observe::{self, Record};
use anyhow::{Context, Result, ensure};

use crate::{console, live, parse};

#[derive(clap::Args)]
pub struct Args {
    /// Records, or folders whose latest job is taken [default: the folder that records go to]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// Fetch the records of a live job, given a rank or its launcher
    #[arg(long = "pid", value_name = "PID")]
    pids: Vec<u32>,

    /// Where to write the timeline
    #[arg(short, long, value_name = "FILE", default_value = "allfold-trace.json")]
    output: PathBuf,

    /// How long a live rank may take to answer
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse::seconds)]
    timeout: Duration,
}

pub fn main(args: &Args) -> Result<u8> {
    let records = gather(args)?;
    let timeline = timeline::merge(&records);
    let write = || {
        let mut file = BufWriter::new(File::create(&args.output)?);
        serde_json::to_writer(&mut file, &timeline)?;
        file.flush()
    };
    write().with_context(|| format!("cannot write {:?}", args.output))?;
    console::log(format_args!(
        "merged {} of the ranks' records into {:?}, which https://ui.perfetto.dev opens",
        records.len(),
        args.output
    ));
    Ok(0)
}

fn gather(args: &Args) -> Result<Vec<Record>> {
    if args.paths.is_empty() && args.pids.is_empty() {
        let folder = observe::folder().context("records are off; name some files, or --pid")?;
        ensure!(
            folder.exists(),
            "no record has been written to {folder:?}; a live job takes --pid"
        );
        return files::read(&folder);
    }
    let mut records = Vec::new();
    for path in &args.paths {
        records.extend(files::read(path)?);
    }
    if !args.pids.is_empty() {
        let responses = live::query(&args.pids, args.timeout)?;
        responses
            .unresponsive
            .iter()
            .for_each(|unresponsive| console::log(unresponsive.describe()));
        records.extend(responses.reports.into_iter().map(|report| report.record));
    }
    ensure!(!records.is_empty(), "no rank has answered");
    Ok(records)
}
