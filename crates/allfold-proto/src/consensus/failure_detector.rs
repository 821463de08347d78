//! Whom a member of a council still counts on. Only `dead` is proof; a wrong guess about the rest
//! costs time or a member, and never agreement.

use std::time::Duration;

/// How long a member that seems lost gets to answer, over a new connection if need be.
const LAST_CHANCE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
struct Entry {
    has_joined: bool,
    is_late: bool,
    is_doubted: bool,
    was_asked: bool,
    /// Since when an answer is owed.
    silent_since: Option<Duration>,
}

pub(super) struct FailureDetector {
    /// How long this member has been awake since it joined.
    pub now: Duration,
    pub patience: Duration,
    pub dead: Vec<bool>,
    silence_limit: Duration,
    entries: Vec<Entry>,
}

impl FailureDetector {
    pub fn new(size: usize, silence_limit: Duration) -> Self {
        let (dead, entries) = (vec![false; size], vec![Entry::default(); size]);
        Self { now: Duration::ZERO, patience: Duration::MAX, dead, silence_limit, entries }
    }

    pub fn size(&self) -> usize {
        self.dead.len()
    }

    pub fn doubt(&mut self, rank: usize) {
        self.entries[rank].is_doubted = true;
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
        (entry.is_doubted, entry.silent_since) = (false, None);
        entry.has_joined |= has_joined;
    }

    fn silence(&self, rank: usize) -> Duration {
        self.now - self.entries[rank].silent_since.unwrap_or(self.now)
    }

    pub fn counts_on(&self, rank: usize) -> bool {
        let entry = &self.entries[rank];
        let patience = if entry.is_late { LAST_CHANCE } else { self.patience };
        let limit = if entry.is_doubted { LAST_CHANCE } else { self.silence_limit };
        !self.dead[rank] && self.silence(rank) < limit && (entry.has_joined || self.now < patience)
    }

    /// The living ranks that have owed an answer for too long to be counted on, and for how long.
    pub fn unanswering(&self) -> impl Iterator<Item = (usize, Duration)> {
        let least = LAST_CHANCE.min(self.silence_limit);
        let ranks = (0..self.size()).filter(|&rank| !self.dead[rank] && !self.counts_on(rank));
        ranks.map(|rank| (rank, self.silence(rank))).filter(move |it| it.1 >= least)
    }

    /// The ranks below `own` that may be the leader. Each that is in doubt adds two more, so that
    /// the silences of a lost host's ranks run side by side, and not one after another.
    pub fn worth_calling(&self, own: usize) -> Vec<usize> {
        let (mut ranks, mut wanted) = (Vec::new(), 1);
        for rank in (0..own).filter(|&rank| !self.dead[rank]) {
            if ranks.len() == wanted {
                break;
            }
            ranks.push(rank);
            if self.entries[rank].is_doubted
                || self.silence(rank) >= LAST_CHANCE
                || !self.counts_on(rank)
            {
                wanted += 2;
            }
        }
        ranks
    }
}
