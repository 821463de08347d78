//! How many calls to time, and which figure to report.

use std::time::Duration;

use anyhow::Result;

/// Against a batch this long, the clock and the ranks' skew after a barrier don't matter.
const MIN_BATCH: Duration = Duration::from_millis(2);
const WARM_UP_BATCHES: usize = 2;
const MIN_BATCHES: usize = 5;
/// Calls this long outgrow the caches, so the checked call before them is warm-up enough.
const LONG_BATCH: Duration = Duration::from_millis(20);
const MIN_LONG_BATCHES: usize = 3;

pub struct Timing {
    /// The median over the batches of the time per call.
    pub median_us: f64,
    pub batches: usize,
    pub calls_per_batch: u64,
}

/// Runs batches for at least `duration`. Each has a multiple of `calls` calls.
///
/// `batch` makes a number of calls and returns the slowest rank's time. All ranks see the same
/// times, so they make the same decisions here.
pub fn measure(
    duration: Duration,
    mut calls: u64,
    mut batch: impl FnMut(u64) -> Result<Duration>,
) -> Result<Timing> {
    let mut are_long = true;
    let mut times = Vec::new();
    loop {
        let time = batch(calls)?;
        are_long &= time >= LONG_BATCH;
        if time < MIN_BATCH {
            // Any batch may show this, not just the first: one hiccup makes a short batch long.
            calls *= 2;
            times.clear();
            continue;
        }
        times.push(time);
        let (skipped, least) =
            if are_long { (0, MIN_LONG_BATCHES) } else { (WARM_UP_BATCHES, MIN_BATCHES) };
        let counted = times.get_mut(skipped..).unwrap_or_default();
        if counted.len() >= least && counted.iter().sum::<Duration>() >= duration {
            counted.sort();
            let median = (counted[(counted.len() - 1) / 2] + counted[counted.len() / 2]) / 2;
            return Ok(Timing {
                median_us: median.as_secs_f64() * 1e6 / calls as f64,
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
            Ok(Duration::from_micros(3 * calls + hiccup_us))
        })
        .unwrap();
        assert_eq!(timing.calls_per_batch, 1024);
        assert!((timing.median_us - 3.0).abs() < 1e-9);
    }
}
