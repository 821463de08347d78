//! Prints the results as a table or as JSON lines, and shows progress on a terminal.

use std::fs;
use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::args::{Args, Collective};
use super::case::Case;
use super::cuda::Baseline;
use super::cuda::rivals::{Figure, Rivals};
use super::text::{count, size_name};
use super::timing::Timing;

/// One line of `--json`.
#[derive(Serialize)]
struct Row {
    /// Fields may be added within a version.
    version: u32,
    collective: String,
    ranks: usize,
    dtype: String,
    op: Option<String>,
    memory: String,
    in_place: bool,
    rotates_root: bool,
    pinned: bool,
    bytes: usize,
    median_us: f64,
    algbw_gb_per_s: f64,
    busbw_gb_per_s: f64,
    batches: usize,
    calls_per_batch: u64,
    peak_resident_bytes: Option<u64>,
    #[serde(flatten)]
    cuda: Option<CudaRow>,
}

#[derive(Serialize)]
struct CudaRow {
    #[serde(flatten)]
    baseline: Baseline,
    gloo: Figure,
    nccl: Figure,
}

pub struct ResultPrinter<'a> {
    args: &'a Args,
    pinned: bool,
    rivals: Rivals,
    /// Draws on stderr, and only if that is a terminal.
    progress: ProgressBar,
    cases: usize,
    rows: usize,
    last_heading: Option<String>,
    /// Why cells are empty. They follow the last row.
    notes: Vec<String>,
}

impl<'a> ResultPrinter<'a> {
    pub fn new(args: &'a Args, cases: usize, pinned: bool) -> Result<Self> {
        let rivals = args.rivals.as_deref().map(serde_json::from_str).transpose()?;
        let rivals = rivals.unwrap_or_else(|| Rivals::none("--join leaves it out"));
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} measuring {msg}")?;
        let progress =
            ProgressBar::new(cases as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let (last_heading, notes) = Default::default();
        Ok(Self { args, pinned, rivals, progress, cases, rows: 0, last_heading, notes })
    }

    pub fn begin(&self, bytes: usize) {
        self.progress.set_message(size_name(bytes));
    }

    /// Prints the next case. On CUDA, there is a `baseline`.
    pub fn row(
        &mut self,
        case: &Case,
        bytes: usize,
        timing: &Timing,
        baseline: Option<Baseline>,
    ) -> io::Result<()> {
        let algbw = bytes as f64 / timing.median_us / 1e3;
        let row = Row {
            version: 1,
            collective: case.collective.to_string(),
            ranks: case.ranks,
            dtype: self.args.dtype.to_string(),
            op: case.op.map(|op| op.to_string()),
            memory: match baseline {
                Some(_) => "cuda".into(),
                None => self.args.memory.unwrap_or_default().to_string(),
            },
            in_place: case.in_place,
            rotates_root: case.rotates_root,
            pinned: self.pinned,
            bytes,
            median_us: timing.median_us,
            algbw_gb_per_s: algbw,
            busbw_gb_per_s: algbw * case.bus_factor(),
            batches: timing.batches,
            calls_per_batch: timing.calls_per_batch,
            peak_resident_bytes: peak_resident_bytes(),
            cuda: baseline.map(|baseline| CudaRow {
                baseline,
                gloo: self.rivals.gloo.figure(self.rows),
                nccl: self.rivals.nccl.figure(self.rows),
            }),
        };
        self.rows += 1;
        let text =
            if self.args.json { serde_json::to_string(&row)? } else { self.as_text(case, &row) };
        self.progress.inc(1);
        self.progress.suspend(|| writeln!(io::stdout(), "{text}"))
    }

    /// The row's line of the table, with the heading before it and the notes after it when due.
    fn as_text(&mut self, case: &Case, row: &Row) -> String {
        let mut lines = Vec::new();
        let heading = heading(case, row);
        if self.last_heading.as_ref() != Some(&heading) {
            lines.extend(self.last_heading.replace(heading.clone()).map(|_| String::new()));
            lines.push(heading);
        }
        lines.push(table_line(row));
        for (name, figure) in row.cuda.iter().flat_map(CudaRow::rivals) {
            if let Figure::Missing(why) = figure {
                let note = format!("No figure for {name}: {why}");
                if !self.notes.contains(&note) {
                    self.notes.push(note);
                }
            }
        }
        if self.rows == self.cases {
            lines.append(&mut self.notes);
        }
        lines.join("\n")
    }
}

impl CudaRow {
    fn rivals(&self) -> [(&'static str, &Figure); 2] {
        [("Gloo", &self.gloo), ("NCCL", &self.nccl)]
    }
}

/// The most memory that this rank has had so far, its buffers included.
fn peak_resident_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? << 10)
}

fn heading(case: &Case, row: &Row) -> String {
    let mut details = vec![row.collective.clone()];
    if case.collective != Collective::Barrier {
        details.extend(row.op.clone());
        details.push(row.dtype.clone());
        details.push(if row.in_place { "in place" } else { "out of place" }.into());
        details.push(format!("{} memory", row.memory));
    }
    details.extend(row.rotates_root.then(|| "rotating root".into()));
    details.push(count(row.ranks, "rank"));
    let mut columns = format!("{:>12}", "size");
    columns.extend(["latency (us)", "algbw (GB/s)", "busbw (GB/s)"].map(|n| format!("{n:>16}")));
    match &row.cuda {
        Some(CudaRow { baseline, .. }) => {
            details.push(format!("{} x {}", baseline.gpus.min(row.ranks), baseline.gpu));
            columns.extend(["copy (us)", "Gloo (us)", "NCCL (us)"].map(|n| format!("{n:>13}")));
        }
        None => details.push(if row.pinned { "pinned" } else { "not pinned" }.into()),
    }
    format!("{}\n{columns}", details.join(", "))
}

fn table_line(row: &Row) -> String {
    let mut line = format!(
        "{:>12}{:>16.3}{:>16.3}{:>16.3}",
        size_name(row.bytes),
        row.median_us,
        row.algbw_gb_per_s,
        row.busbw_gb_per_s
    );
    if let Some(CudaRow { baseline, gloo, nccl }) = &row.cuda {
        line.extend([baseline.copy_us, gloo.median_us(), nccl.median_us()].map(|us| match us {
            Some(us) => format!("{us:>13.1}"),
            None => format!("{:>13}", "-"),
        }));
    }
    line
}
