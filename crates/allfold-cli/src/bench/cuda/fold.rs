//! `--fold`: the fold kernel's bandwidth on the first GPU, beside that of a copy.

use std::io::{self, Write};

use allfold::cuda::measure;
use anyhow::{Context, Result};
use serde::Serialize;

use super::gpu::{Gpu, median_us};
use crate::bench::args::Args;
use crate::bench::element::Sample;
use crate::bench::text::size_name;

/// One line of `--json`. Bandwidths count the bytes read and the bytes written.
#[derive(Serialize)]
struct FoldRow<'a> {
    gpu: &'a str,
    dtype: String,
    op: String,
    sources: usize,
    /// Of each source, and of the output.
    bytes: usize,
    median_us: f64,
    gb_per_s: f64,
    copy_gb_per_s: f64,
    share_of_copy: f64,
}

pub fn main<T: Sample>(args: &Args) -> Result<()> {
    let gpu = Gpu::of_rank(0)?;
    let mut has_heading = args.json;
    for &bytes in &args.sizes {
        let bytes = (bytes / size_of::<T>()).max(1) * size_of::<T>();
        let bandwidth = |buffers: usize, us: f64| buffers as f64 * bytes as f64 / us / 1e3;
        let copy_gb_per_s = bandwidth(2, gpu.copy_us(bytes, args.duration)?);
        for &sources in &args.fold {
            let op = args.op.for_ranks(sources);
            let mean = |repeats| measure::fold::<T>(&gpu.device, op, sources, bytes, repeats);
            let median_us = median_us(args.duration, mean)
                .with_context(|| format!("a fold of {sources} times {bytes} bytes"))?;
            let gb_per_s = bandwidth(sources + 1, median_us);
            let row = FoldRow {
                gpu: gpu.device.name(),
                dtype: args.dtype.to_string(),
                op: args.op.to_string(),
                sources,
                bytes,
                median_us,
                gb_per_s,
                copy_gb_per_s,
                share_of_copy: gb_per_s / copy_gb_per_s,
            };
            let heading = if has_heading { String::new() } else { heading(&row) };
            has_heading = true;
            let line = if args.json { serde_json::to_string(&row)? } else { table_line(&row) };
            match writeln!(io::stdout(), "{heading}{line}") {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                outcome => outcome.context("cannot write the results")?,
            }
        }
    }
    Ok(())
}

fn heading(FoldRow { gpu, dtype, op, .. }: &FoldRow) -> String {
    format!(
        "fold kernel, {op}, {dtype}, {gpu}\n{:>12}{:>10}{:>14}{:>14}{:>14}{:>10}\n",
        "size", "sources", "time (us)", "fold (GB/s)", "copy (GB/s)", "share"
    )
}

fn table_line(row: &FoldRow) -> String {
    format!(
        "{:>12}{:>10}{:>14.1}{:>14.1}{:>14.1}{:>9.1}%",
        size_name(row.bytes),
        row.sources,
        row.median_us,
        row.gb_per_s,
        row.copy_gb_per_s,
        row.share_of_copy * 100.0
    )
}
