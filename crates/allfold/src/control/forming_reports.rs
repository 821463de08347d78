//! What the watch thread has learnt for the threads that are forming groups.

use std::collections::{HashMap, VecDeque};

use allfold_proto::membership::{Epoch, MemberId, Verdict};

use crate::error::Error;

/// How many failed groups are remembered. A report can arrive before this rank starts to form that
/// group, and this rank may never do so.
const REMEMBERED_FAILURES: usize = 64;

#[derive(Default)]
pub(crate) struct FormingReports {
    /// Why this process could not accept a member's greeting.
    pub greeting_errors: HashMap<MemberId, Error>,
    /// How often the watch thread has polled its Unix sockets.
    pub polls: u64,
    /// Groups that some member could not form, newest first.
    failures: VecDeque<(Epoch, Verdict)>,
}

impl FormingReports {
    /// Only the first verdict on a group counts.
    pub fn note_failure(&mut self, epoch: Epoch, verdict: Verdict) {
        if self.failure(epoch).is_none() {
            self.failures.truncate(REMEMBERED_FAILURES - 1);
            self.failures.push_front((epoch, verdict));
        }
    }

    /// Drops the report on an epoch that has ended, so that it cannot push out one that matters.
    pub fn forget(&mut self, epoch: Epoch) {
        self.failures.retain(|failure| failure.0 != epoch);
    }

    pub fn failure(&self, epoch: Epoch) -> Option<&Verdict> {
        self.failures.iter().find(|failure| failure.0 == epoch).map(|failure| &failure.1)
    }
}
