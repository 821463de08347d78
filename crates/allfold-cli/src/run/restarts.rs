//! `--restarts`: decides which failed ranks to replace, and detects when no member of the group is
//! left to let the replacements join.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// How often to check whether any rank is in the group, once all running ranks are replacements.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub struct Restarts {
    job: String,
    most: usize,
    used: usize,
    replaced: BTreeSet<usize>,
    /// The exit status of the first rank that was replaced.
    first_status: Option<u8>,
    /// Some rank has exited with status 0, so the job's work is done.
    has_finished: bool,
}

impl Restarts {
    pub fn new(job: String, most: usize) -> Self {
        let replaced = BTreeSet::new();
        Self { job, most, used: 0, replaced, first_status: None, has_finished: false }
    }

    /// Notes the end of a rank. Returns the number of the restart, if it is to be replaced.
    pub fn grant(&mut self, rank: usize, status: u8) -> Option<usize> {
        self.has_finished |= status == 0;
        if self.has_finished || self.used == self.most {
            return None;
        }
        self.used += 1;
        self.replaced.insert(rank);
        self.first_status.get_or_insert(status);
        Some(self.used)
    }

    /// When to call [`Self::are_all_waiting_to_join`] next. `None` while an original rank runs.
    pub fn next_check<'a>(&self, mut running: impl Iterator<Item = &'a usize>) -> Option<Instant> {
        running.all(|rank| self.replaced.contains(rank)).then(|| Instant::now() + CHECK_INTERVAL)
    }

    /// Whether all ranks that are running are waiting to be let into the group.
    pub fn are_all_waiting_to_join<'a>(
        &self,
        running: impl ExactSizeIterator<Item = &'a usize>,
    ) -> bool {
        let count = running.len();
        count > 0
            && self.next_check(running).is_some()
            && allfold::observe::joiners(&self.job).is_ok_and(|waiting| waiting >= count)
    }

    /// The job's exit status if it ends because all ranks are waiting to join.
    pub fn failure(&self) -> Option<u8> {
        self.first_status.filter(|_| !self.has_finished)
    }
}
