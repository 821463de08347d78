//! How many calls to time, and which figure to report.

use std::time::Duration;

use anyhow::Result;

/// A batch is at least this long, so that its mean is not that of a few lucky calls.
const MIN_BATCH: Duration = Duration::from_millis(2);
const WARM_UP_BATCHES: usize = 2;
const MIN_BATCHES: usize = 5;
/// Calls this long outgrow the caches, so the checked call before them is warm-up enough.
const LONG_BATCH: Duration = Duration::from_millis(20);
const MIN_LONG_BATCHES: usize = 3;

/// The longest times that any rank took for a batch of calls.
#[derive(Clone, Copy)]
pub struct Batch {
    /// In the calls themselves.
    pub timed: Duration,
    /// In all, with the writing and reading of their data.
    pub elapsed: Duration,
}

pub struct Timing {
    /// The median over the batches of the time per call.
    pub median_us: f64,
    pub batches: usize,
    pub calls_per_batch: u64,
}

/// Runs batches for at least `duration`. Each has a multiple of `calls` calls.
///
/// `batch` makes a number of calls. All ranks see the same times, so they make the same decisions
/// here.
pub fn measure(
    duration: Duration,
    mut calls: u64,
    mut batch: impl FnMut(u64) -> Result<Batch>,
) -> Result<Timing> {
    let mut are_long = true;
    let mut batches = Vec::new();
    loop {
        let last = batch(calls)?;
        are_long &= last.elapsed >= LONG_BATCH;
        if last.elapsed < MIN_BATCH {
            // Any batch may show this, not just the first: one hiccup makes a short batch long.
            calls *= 2;
            batches.clear();
            continue;
        }
        batches.push(last);
        let (skipped, least) =
            if are_long { (0, MIN_LONG_BATCHES) } else { (WARM_UP_BATCHES, MIN_BATCHES) };
        let counted = batches.get_mut(skipped..).unwrap_or_default();
        let elapsed: Duration = counted.iter().map(|it| it.elapsed).sum();
        if counted.len() >= least && elapsed >= duration {
            counted.sort_by_key(|it| it.timed);
            let middle = [(counted.len() - 1) / 2, counted.len() / 2].map(|at| counted[at].timed);
            return Ok(Timing {
                median_us: ((middle[0] + middle[1]) / 2).as_secs_f64() * 1e6 / calls as f64,
                batches: counted.len(),
                calls_per_batch: calls,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hiccups_change_neither_the_batch_length_nor_the_figure() {
        let mut batches = 0;
        let timing = measure(Duration::from_millis(100), 1, |calls| {
            batches += 1;
            let hiccup_us = if batches % 5 == 1 { 10_000 } else { 0 };
            let timed = Duration::from_micros(3 * calls + hiccup_us);
            Ok(Batch { timed, elapsed: timed + Duration::from_micros(3 * calls) })
        })
        .unwrap();
        assert_eq!(timing.calls_per_batch, 512);
        assert!((timing.median_us - 3.0).abs() < 1e-9);
    }
}
