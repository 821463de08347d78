//! Has torch measure Gloo and NCCL, before our own ranks start.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::bench::args::Args;
use crate::bench::case::Case;
use crate::run;

const PROGRAM: &str = include_str!("rival.py");

#[derive(Serialize, Deserialize)]
pub struct Rivals {
    pub gloo: Column,
    pub nccl: Column,
}

#[derive(Serialize, Deserialize)]
pub struct Column {
    /// One for each case, up to the case at which the measurement stopped.
    figures: Vec<Figure>,
    why_no_more: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    MedianUs(f64),
    /// Holds the reason.
    Missing(String),
}

impl Rivals {
    pub fn none(why: &str) -> Self {
        Self { gloo: Column::empty(why), nccl: Column::empty(why) }
    }
}

impl Column {
    fn empty(why: impl Into<String>) -> Self {
        Self { figures: Vec::new(), why_no_more: why.into() }
    }

    pub fn figure(&self, case: usize) -> Figure {
        self.figures.get(case).cloned().unwrap_or_else(|| Figure::Missing(self.why_no_more.clone()))
    }
}

impl Figure {
    pub fn median_us(&self) -> Option<f64> {
        match self {
            Self::MedianUs(us) => Some(*us),
            Self::Missing(_) => None,
        }
    }
}

/// Whatever keeps a rival from being measured is a reason in its column, and not an error.
pub fn measure(args: &Args, cases: &[Case], gpus: usize, itself: &[OsString]) -> Rivals {
    if args.no_torch {
        return Rivals::none("--no-torch leaves it out");
    }
    let column = |backend| {
        measure_backend(backend, args, cases, itself)
            .unwrap_or_else(|error| Column::empty(format!("{error:#}")))
    };
    let gloo = column("gloo");
    let nccl = match args.ranks <= gpus {
        true => column("nccl"),
        false => Column::empty("it needs a GPU for each rank"),
    };
    Rivals { gloo, nccl }
}

fn measure_backend(
    backend: &str,
    args: &Args,
    cases: &[Case],
    itself: &[OsString],
) -> Result<Column> {
    let progress = ProgressBar::new_spinner()
        .with_message(format!("measuring {backend}"))
        .with_finish(ProgressFinish::AndClear);
    progress.enable_steady_tick(Duration::from_millis(100));

    let folder = tempfile::tempdir().context("cannot make a folder for torch's store")?;
    let cases = cases.iter().map(|case| (case.collective.to_string(), case.len));
    let spec = json!({
        "backend": backend,
        "store": folder.path().join("store").to_string_lossy(),
        "dtype": args.dtype.to_string(),
        "op": args.op.to_string(),
        "seconds": args.duration.as_secs_f64(),
        "cases": cases.collect::<Vec<_>>(),
    });
    let output = run::command_from(itself)?
        .args(["run", &format!("--ranks={}", args.ranks), "--"])
        .arg(&args.python)
        .args(["-W", "ignore", "-c", PROGRAM, &spec.to_string()])
        // With it, "gloo" would be allfold.
        .env_remove("ALLFOLD_REPLACE_GLOO")
        .envs([("GLOO_SOCKET_IFNAME", "lo"), ("NCCL_SOCKET_IFNAME", "lo")])
        .output()
        .context("cannot start the launcher")?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|out| String::from_utf8_lossy(out));
    let why_no_more = format!("with --python {}: {}", args.python.display(), cause(&stderr));
    Ok(Column { figures: figures(&stdout), why_no_more })
}

/// Picks rank 0's figures out of stdout, to which the libraries write too.
fn figures(stdout: &str) -> Vec<Figure> {
    let figure = |line: &str| serde_json::from_str(line.strip_prefix("[0] ")?).ok();
    stdout.lines().filter_map(figure).collect()
}

/// The last line that a rank wrote, which ends a traceback, or else the launcher's first.
fn cause(stderr: &str) -> &str {
    let of_ranks = stderr.lines().filter_map(|line| line.strip_prefix('[')?.split_once("] "));
    let last_line = of_ranks.map(|(_, words)| words.trim()).rfind(|words| !words.is_empty());
    last_line
        .or_else(|| stderr.lines().find_map(|line| line.strip_prefix("allfold: ")))
        .unwrap_or("it printed nothing")
}
