//! How long a group's calls have waited for each rank: in total, and in each recent period.

use std::collections::VecDeque;

use super::format::{PERIOD_NS, RecentWait, Wait};
use crate::transport::TrafficClass;

/// A minute's worth, if eight ranks are waited for in each period.
const MOST_RECENT: usize = 1024;

pub(super) struct Waits {
    /// By rank, and then by traffic class.
    totals: Vec<[u64; 2]>,
    recent: VecDeque<RecentWait>,
}

impl Waits {
    pub fn new(size: usize) -> Self {
        Self { totals: vec![[0; 2]; size], recent: VecDeque::with_capacity(MOST_RECENT) }
    }

    /// Counts a wait that has just ended. It allocates nothing.
    pub fn add(&mut self, class: TrafficClass, rank: usize, waited_ns: u64, now_ns: u64) {
        self.totals[rank][class as usize] += waited_ns;
        // A receive may be posted long before it is needed, so its wait shows no straggler.
        if class == TrafficClass::Transfers {
            return;
        }
        let period_ns = now_ns - now_ns % PERIOD_NS;
        let mut latest = self.recent.iter_mut().rev().take_while(|it| it.period_ns == period_ns);
        if let Some(wait) = latest.find(|wait| wait.rank == rank) {
            wait.waited_ns += waited_ns;
            return;
        }
        if self.recent.len() == MOST_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(RecentWait { period_ns, rank, waited_ns });
    }

    /// The totals of the ranks that were waited for, and the recent waits.
    pub fn read(&self) -> (Vec<Wait>, Vec<RecentWait>) {
        let waited = self.totals.iter().enumerate().filter(|(_, total)| **total != [0; 2]);
        let totals = waited.map(|(rank, &[collectives_ns, transfers_ns])| Wait {
            rank,
            collectives_ns,
            transfers_ns,
        });
        (totals.collect(), self.recent.iter().copied().collect())
    }
}
