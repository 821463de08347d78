//! Prints the results as a table or as JSON lines, and shows progress on a terminal.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::args::{Args, Collective};
use super::case::Case;
use super::timing::Timing;

/// One line of `--json`.
#[derive(Serialize)]
struct Row {
    collective: String,
    ranks: usize,
    dtype: String,
    op: Option<String>,
    memory: String,
    in_place: bool,
    pinned: bool,
    bytes: usize,
    median_us: f64,
    algbw_gb_per_s: f64,
    busbw_gb_per_s: f64,
    batches: usize,
    calls_per_batch: u64,
}

pub struct Report<'a> {
    args: &'a Args,
    pinned: bool,
    /// Draws on stderr, and only if that is a terminal.
    progress: ProgressBar,
    has_heading: bool,
}

impl<'a> Report<'a> {
    pub fn new(args: &'a Args, pinned: bool) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} measuring {msg}")
            .expect("the template is valid");
        let progress = ProgressBar::new(args.sizes().len() as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Self { args, pinned, progress, has_heading: false }
    }

    pub fn begin(&self, bytes: usize) {
        self.progress.set_message(size_name(bytes));
    }

    pub fn row(&mut self, case: &Case, bytes: usize, timing: &Timing) -> io::Result<()> {
        let algbw = bytes as f64 / timing.median_us / 1e3;
        let row = Row {
            collective: case.collective.to_string(),
            ranks: case.ranks,
            dtype: self.args.dtype.to_string(),
            op: case.op.map(|op| op.to_string()),
            memory: self.args.memory.to_string(),
            in_place: case.in_place,
            pinned: self.pinned,
            bytes,
            median_us: timing.median_us,
            algbw_gb_per_s: algbw,
            busbw_gb_per_s: algbw * case.bus_factor(),
            batches: timing.batches,
            calls_per_batch: timing.calls_per_batch,
        };
        let text = if self.args.json {
            serde_json::to_string(&row)?
        } else if self.has_heading {
            table_line(&row)
        } else {
            format!("{}\n{}", heading(case, &row), table_line(&row))
        };
        self.has_heading = true;
        self.progress.inc(1);
        self.progress.suspend(|| writeln!(io::stdout(), "{text}"))
    }
}

fn heading(case: &Case, row: &Row) -> String {
    let mut facts = vec![row.collective.clone()];
    if case.collective != Collective::Barrier {
        facts.extend(row.op.clone());
        facts.push(row.dtype.clone());
        facts.push(if row.in_place { "in place" } else { "out of place" }.into());
        facts.push(format!("{} memory", row.memory));
    }
    facts.push(format!("{} rank{}", row.ranks, if row.ranks == 1 { "" } else { "s" }));
    facts.push(if row.pinned { "pinned" } else { "not pinned" }.into());
    format!(
        "{}\n{:>12}{:>16}{:>16}{:>16}",
        facts.join(", "),
        "size",
        "latency (us)",
        "algbw (GB/s)",
        "busbw (GB/s)"
    )
}

fn table_line(row: &Row) -> String {
    format!(
        "{:>12}{:>16.3}{:>16.3}{:>16.3}",
        size_name(row.bytes),
        row.median_us,
        row.algbw_gb_per_s,
        row.busbw_gb_per_s
    )
}

/// `bytes` in the largest unit that divides it.
fn size_name(bytes: usize) -> String {
    let (unit, name) = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")]
        .into_iter()
        .find(|&(unit, _)| bytes >= unit && bytes.is_multiple_of(unit))
        .unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}
