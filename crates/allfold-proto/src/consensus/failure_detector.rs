//! Decides which members a member still waits for during consensus.
//!
//! Only `dead` is based on proof. The rest is a guess from time-outs: a wrong guess costs time or
//! excludes a healthy member, but never breaks agreement.

use std::time::Duration;

/// How long a suspected member has to answer, over a new connection if need be.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
struct Entry {
    has_joined: bool,
    is_late: bool,
    is_suspected: bool,
    was_asked: bool,
    /// Since when an answer is owed.
    silent_since: Option<Duration>,
}

pub(super) struct FailureDetector {
    /// How long this member has been awake since it joined.
    pub now: Duration,
    pub join_timeout: Duration,
    pub dead: Vec<bool>,
    silence_limit: Duration,
    entries: Vec<Entry>,
}

impl FailureDetector {
    pub fn new(size: usize, silence_limit: Duration) -> Self {
        let (dead, entries) = (vec![false; size], vec![Entry::default(); size]);
        Self { now: Duration::ZERO, join_timeout: Duration::MAX, dead, silence_limit, entries }
    }

    pub fn size(&self) -> usize {
        self.dead.len()
    }

    pub fn suspect(&mut self, rank: usize) {
        self.entries[rank].is_suspected = true;
        self.entries[rank].silent_since.get_or_insert(self.now);
    }

    pub fn note_late(&mut self, rank: usize) {
        self.entries[rank].is_late = true;
    }

    pub fn note_asked(&mut self, rank: usize) {
        self.entries[rank].was_asked = true;
        self.entries[rank].silent_since.get_or_insert(self.now);
    }

    pub fn was_asked(&self, rank: usize) -> bool {
        self.entries[rank].was_asked
    }

    pub fn note_heard(&mut self, rank: usize, has_joined: bool) {
        let entry = &mut self.entries[rank];
        (entry.is_suspected, entry.silent_since) = (false, None);
        entry.has_joined |= has_joined;
    }

    fn silence(&self, rank: usize) -> Duration {
        self.now - self.entries[rank].silent_since.unwrap_or(self.now)
    }

    /// Whether the rank is still expected to take part.
    pub fn counts_on(&self, rank: usize) -> bool {
        let entry = &self.entries[rank];
        let join_timeout = if entry.is_late { GRACE } else { self.join_timeout };
        let limit = if entry.is_suspected { GRACE } else { self.silence_limit };
        !self.dead[rank]
            && self.silence(rank) < limit
            && (entry.has_joined || self.now < join_timeout)
    }

    /// The living ranks that have owed an answer for too long to be counted on, and for how long.
    pub fn unanswering(&self) -> impl Iterator<Item = (usize, Duration)> {
        let least = GRACE.min(self.silence_limit);
        let ranks = (0..self.size()).filter(|&rank| !self.dead[rank] && !self.counts_on(rank));
        ranks.map(|rank| (rank, self.silence(rank))).filter(move |it| it.1 >= least)
    }

    /// The ranks below `own` that may be the leader. Each suspected rank adds two more, so that the
    /// time-outs for a lost host's ranks run at the same time, and not one after another.
    pub fn ranks_to_ping(&self, own: usize) -> Vec<usize> {
        let (mut ranks, mut wanted) = (Vec::new(), 1);
        for rank in (0..own).filter(|&rank| !self.dead[rank]) {
            if ranks.len() == wanted {
                break;
            }
            ranks.push(rank);
            if self.entries[rank].is_suspected
                || self.silence(rank) >= GRACE
                || !self.counts_on(rank)
            {
                wanted += 2;
            }
        }
        ranks
    }
}
