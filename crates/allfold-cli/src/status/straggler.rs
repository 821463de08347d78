//! Finds the rank that the others keep waiting for.
//!
//! A rank's *lag* is how long another rank waited for it, minus how long it waited itself. So a
//! rank that only passes a delay on has no lag, and neither do two ranks that wait for the network
//! between them. A straggler lags in every quarter of a time window, which rules out a rank that
//! paused only once.

use std::collections::HashMap;
use std::ops::Range;

use allfold::observe::{PERIOD_NS, RecentWait, Record};
use serde::Serialize;

use super::responder::Responders;

/// The windows that are tried, shortest first. Each is given as the periods in a quarter of it.
const QUARTERS: [u64; 6] = [1, 2, 4, 8, 16, 32];

/// The lag that makes a rank a straggler, as a fraction of each quarter.
const LEAST_LAG: f64 = 0.05;

/// The window of [`shares`].
const RECENT_PERIODS: u64 = 20;

#[derive(Serialize)]
pub struct Straggler {
    pub rank: usize,
    /// Its lag, as a part of the window.
    pub share: f64,
    pub window_seconds: f64,
}

/// Periods are numbered from the Unix epoch.
fn period_of(record: &Record, wait: &RecentWait) -> u64 {
    record.unix_ns(wait.period_ns).saturating_add(PERIOD_NS / 2) / PERIOD_NS
}

fn now_unix_ns(responders: &Responders<'_>) -> u64 {
    responders.values().map(|it| it.record.unix_ns(it.record.taken_ns)).min().unwrap_or(0)
}

/// For each rank, the longest total time that any one responder waited for it, in nanoseconds.
fn waits_for(responders: &Responders<'_>, periods: &Range<u64>) -> HashMap<usize, f64> {
    let mut longest = HashMap::<usize, f64>::new();
    for responder in responders.values() {
        let mut sums = HashMap::<usize, f64>::new();
        for wait in &responder.group.recent_waits {
            if periods.contains(&period_of(responder.record, wait)) {
                *sums.entry(wait.rank).or_default() += wait.waited_ns as f64;
            }
        }
        for (rank, sum) in sums {
            longest.entry(rank).and_modify(|most| *most = most.max(sum)).or_insert(sum);
        }
    }
    longest
}

/// How long a rank waited itself. All its groups count: a wait in one makes it late in another.
fn own_waits(record: &Record, periods: &Range<u64>) -> f64 {
    let waits = record.groups.iter().flat_map(|group| &group.recent_waits);
    let within = waits.filter(|wait| periods.contains(&period_of(record, wait)));
    within.map(|wait| wait.waited_ns as f64).sum()
}

/// Finds the group's straggler among the responders. The waits of other ranks are not known here.
pub fn find(responders: &Responders<'_>) -> Option<Straggler> {
    let now = now_unix_ns(responders) / PERIOD_NS;
    QUARTERS.into_iter().find_map(|quarter| {
        let start = now.checked_sub(4 * quarter)?;
        let quarter_ns = (quarter * PERIOD_NS) as f64;
        let quarters = [0, 1, 2, 3].map(|index| {
            let periods = start + index * quarter..start + (index + 1) * quarter;
            (waits_for(responders, &periods), periods)
        });
        let steady = responders.iter().filter_map(|(&rank, responder)| {
            let lags = quarters.each_ref().map(|(waits, periods)| {
                (waits.get(&rank).unwrap_or(&0.0) - own_waits(responder.record, periods))
                    / quarter_ns
            });
            lags.iter().all(|&lag| lag >= LEAST_LAG).then(|| Straggler {
                rank,
                share: (lags.iter().sum::<f64>() / 4.0).min(1.0),
                window_seconds: 4.0 * quarter_ns / 1e9,
            })
        });
        steady.max_by(|a, b| a.share.total_cmp(&b.share))
    })
}

/// For each rank, the part of the last ten seconds that some responder spent waiting for it.
pub fn shares(responders: &Responders<'_>) -> HashMap<usize, f64> {
    let now_ns = now_unix_ns(responders);
    let started_ns = responders.values().map(|it| it.record.origin_unix_ns).min().unwrap_or(0);
    let start = (now_ns / PERIOD_NS).saturating_sub(RECENT_PERIODS);
    let window_ns = now_ns.saturating_sub(started_ns.max(start * PERIOD_NS)).max(1) as f64;
    let waits = waits_for(responders, &(start..u64::MAX)).into_iter();
    waits.map(|(rank, waited_ns)| (rank, (waited_ns / window_ns).min(1.0))).collect()
}
