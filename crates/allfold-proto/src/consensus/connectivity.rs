//! Tracks which members receive each other's heartbeats, so that a leader can tell a lost rank from
//! a silent connection.
//!
//! When a network outage ends, each connection stays silent until TCP's next retransmission, which
//! can take as long again as the outage. To the host that was cut off, the ranks behind those
//! connections look frozen. But other members do hear those ranks, and report that with their
//! promises. So the leader waits for such a connection, and excludes one of its ends only once the
//! connection is overdue.
//!
//! Like the [failure detector](super::failure_detector), this affects which members are kept, but
//! not whether the members agree.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::membership::NOTABLE_SILENCE;

/// Linux doubles the time between retransmissions up to this.
const LONGEST_BACKOFF: Duration = Duration::from_secs(120);

/// For TCP's first time-out, the next heartbeat, and the report of that to reach the leader.
const MARGIN: Duration = Duration::from_secs(2);

/// How long a connection may stay silent in all, if an outage has taken up this much of it.
fn longest_silence(outage: Duration) -> Duration {
    outage.saturating_add(outage.min(LONGEST_BACKOFF)).saturating_add(MARGIN)
}

/// The longest that a leader waits for one connection.
pub fn longest_recovery(silence_limit: Duration) -> Duration {
    silence_limit.saturating_add(LONGEST_BACKOFF + MARGIN)
}

/// Whose heartbeats one member receives. In a large group it exchanges none with most members, so
/// those are in neither list.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct HeartbeatReport {
    heard: BTreeSet<usize>,
    /// The ranks that have been silent for the limit or longer, and for how long.
    silent: BTreeMap<usize, Duration>,
}

impl HeartbeatReport {
    pub fn fits(&self, size: usize) -> bool {
        self.heard.iter().chain(self.silent.keys()).all(|&rank| rank < size)
    }

    pub fn silent_ranks(&self) -> Vec<usize> {
        self.silent.keys().copied().collect()
    }
}

/// A connection that is silent, though both of its ends are alive.
pub(super) struct SilentConnection {
    pub ends: [usize; 2],
    silence: Duration,
}

pub(super) struct Connectivity {
    rank: usize,
    silence_limit: Duration,
    pub own: HeartbeatReport,
    /// The latest report of each member that has sent this one a promise.
    reports: BTreeMap<usize, HeartbeatReport>,
    /// For how long this member has known of silent connections. Any outage had ended by then.
    waited: Option<Duration>,
}

impl Connectivity {
    pub fn new(rank: usize, silence_limit: Duration) -> Self {
        Self {
            rank,
            silence_limit,
            own: HeartbeatReport::default(),
            reports: BTreeMap::new(),
            waited: None,
        }
    }

    pub fn note_silence(&mut self, rank: usize, silence: Duration) {
        if silence < NOTABLE_SILENCE.min(self.silence_limit / 2) {
            self.own.heard.insert(rank);
            self.own.silent.remove(&rank);
            return;
        }
        self.own.heard.remove(&rank);
        if silence >= self.silence_limit {
            let longest = self.own.silent.entry(rank).or_default();
            *longest = silence.max(*longest);
        }
    }

    pub fn note_disconnected(&mut self, rank: usize) {
        self.note_silence(rank, self.silence_limit);
    }

    pub fn note_report(&mut self, from: usize, report: HeartbeatReport) {
        self.reports.insert(from, report);
    }

    pub fn advance(&mut self, awake: Duration) {
        for time in self.own.silent.values_mut().chain(&mut self.waited) {
            *time = time.saturating_add(awake);
        }
    }

    /// The silent connections between two members that are `present`, and those from the leader to
    /// each `unanswering` rank that some present member hears.
    pub fn silent_connections(
        &self,
        present: &[bool],
        unanswering: impl Iterator<Item = (usize, Duration)>,
    ) -> Vec<SilentConnection> {
        let others = self.reports.iter().filter(|(rank, _)| present[**rank]);
        let reports = others.chain([(&self.rank, &self.own)]);
        let is_heard = |rank| reports.clone().any(|(_, report)| report.heard.contains(&rank));
        let from_leader = unanswering.filter(|it| is_heard(it.0)).map(|(rank, silence)| {
            let silence = silence.max(self.own.silent.get(&rank).copied().unwrap_or_default());
            SilentConnection { ends: [self.rank, rank], silence }
        });
        let among_present = reports.clone().flat_map(|(&observer, report)| {
            let silent = report.silent.iter().filter(move |it| present[*it.0] && *it.0 != observer);
            silent
                .map(move |(&rank, &silence)| SilentConnection { ends: [observer, rank], silence })
        });
        from_leader.chain(among_present).collect()
    }

    /// The ends of those connections that may still recover, in order.
    pub fn awaited_ends(&mut self, connections: &[SilentConnection]) -> Vec<usize> {
        let waited = self.waited.unwrap_or_default();
        self.waited = (!connections.is_empty()).then_some(waited);
        let may_recover = |connection: &&SilentConnection| {
            let outage = connection.silence.saturating_sub(waited).max(self.silence_limit);
            connection.silence < longest_silence(outage)
        };
        let ends = connections.iter().filter(may_recover).flat_map(|connection| connection.ends);
        ends.filter(|&rank| rank != self.rank).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// The members that are `present`, less one end of each connection between two of them. The rank
/// with the most such connections goes first, and of two with as many, the higher.
pub(super) fn connected_members(present: &[bool], connections: &[SilentConnection]) -> Vec<usize> {
    let mut is_kept = present.to_vec();
    let in_order = |&SilentConnection { ends: [a, b], .. }| [a.min(b), a.max(b)];
    let mut pairs: BTreeSet<_> = connections.iter().map(in_order).collect();
    loop {
        pairs.retain(|ends| ends.iter().all(|&rank| is_kept[rank]));
        let mut counts = BTreeMap::<usize, usize>::new();
        pairs.iter().flatten().for_each(|&rank| *counts.entry(rank).or_default() += 1);
        match counts.into_iter().max_by_key(|&(rank, count)| (count, rank)) {
            Some((rank, _)) => is_kept[rank] = false,
            None => return (0..is_kept.len()).filter(|&rank| is_kept[rank]).collect(),
        }
    }
}
