//! Finds out how far each rank has got with one collective, in a group that spans hosts. A rank
//! cannot see that for itself, so one that is stuck asks all the others by gossip.

use std::time::Duration;

use allfold_proto::call::{Posted, Side, Signature};
use allfold_proto::membership::{CallStatus, Gossip, Update, Verdict};

use super::GroupState;
use super::multi_host::MultiHost;
use crate::sync::{MutexGuard, Ordering};

/// Every rank's answer goes to every rank, so a larger group waits longer before it asks.
const DELAY_PER_RANK: Duration = Duration::from_millis(2);

/// The longest that a rank takes to correct its answer, if it enters the call after answering.
const MOST_ANSWER_LAG: Duration = Duration::from_millis(300);

pub(crate) struct StatusQuery<'a> {
    group: &'a GroupState,
    multi_host: &'a MultiHost,
    gossip: MutexGuard<'a, Gossip>,
    seq: u64,
}

impl<'a> StatusQuery<'a> {
    /// `None` on one host.
    pub fn of(group: &'a GroupState, seq: u64) -> Option<Self> {
        let multi_host = group.multi_host.as_ref()?;
        Some(Self { group, multi_host, gossip: multi_host.gossip.lock(), seq })
    }

    pub fn ask(&mut self) {
        if self.gossip.post(self.group.rank, Update::Ask { seq: self.seq }) {
            self.group.context.watch_notifier.notify();
        }
    }

    /// Asks in time for the warning and the deadline of a call that has waited for `age`.
    pub fn ask_if_due(&mut self, age: Duration) {
        let (group, delay) = (self.group, DELAY_PER_RANK * self.group.size() as u32);
        let is_due =
            age >= delay.min(group.timeout() / 2).min(group.context.settings.warn_after / 2);
        if is_due || self.lost_rank().is_some() {
            self.ask();
        }
    }

    pub fn call_status(&self, rank: usize) -> Option<&CallStatus> {
        self.gossip.call_status(rank).filter(|call_status| call_status.asked >= self.seq)
    }

    pub fn is_known_to_be_out(&self, rank: usize) -> bool {
        self.call_status(rank).is_some_and(|call_status| call_status.entered < self.seq)
    }

    /// The ranks that hold the call up, as far as the answers tell.
    pub fn awaited_ranks(&self) -> Vec<usize> {
        let mut ranks: Vec<_> =
            self.group.others().filter(|&rank| self.is_known_to_be_out(rank)).collect();
        if ranks.is_empty() {
            ranks = self.gossip.silent_for(Duration::ZERO);
        }
        if ranks.is_empty() {
            ranks.clone_from(&self.group.awaited.lock());
        }
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    fn lost_rank(&self) -> Option<usize> {
        let mut lost = self.gossip.departures().filter(|(_, departure)| !departure.has_left());
        let silent = || {
            self.gossip.silent_for(self.group.context.settings.heartbeat_timeout).first().copied()
        };
        lost.next().map(|(rank, _)| rank).or_else(silent)
    }

    /// A rank that is lost, and cannot have finished the call since another has not entered it. The
    /// ranks that need its messages would say so themselves, but they may be the ones that are
    /// late.
    pub fn needed_absent_rank(&self) -> Option<usize> {
        let is_gone = |rank, least| self.gossip.has_been_gone_for(rank, least);
        let is_settled =
            |&rank: &usize| is_gone(rank, MOST_ANSWER_LAG) || !is_gone(rank, Duration::ZERO);
        // A rank that has gone cannot correct its answer.
        let is_out = |rank| self.is_known_to_be_out(rank) && !is_gone(rank, Duration::ZERO);
        self.lost_rank().filter(is_settled).filter(|_| self.group.others().any(is_out))
    }

    pub fn have_all_entered(&self) -> bool {
        (0..self.size()).all(|rank| self.signature(rank).is_some())
    }

    /// The verdict, if the calls in the answers differ.
    pub fn mismatch(&self) -> Option<Verdict> {
        let lacks_tables = |rank| {
            self.call(rank).is_some_and(|(call, tables)| !call.is_even() && tables.is_empty())
        };
        match (0..self.size()).any(lacks_tables) {
            true => None,
            false => self.group.mismatch(self.seq, self),
        }
    }

    /// The verdict on a message that does not fit the call, if the answers do not explain it.
    pub fn unexplained_mismatch(&self) -> Option<Verdict> {
        let Self { group, seq, .. } = *self;
        let call = self
            .multi_host
            .signature(seq)
            .filter(|_| self.multi_host.mismatch_seq.load(Ordering::Relaxed) == seq)?;
        let listing = format!(
            "\n  rank {}  {call}\n  and the messages that it got do not fit that",
            group.rank
        );
        Some(group.mismatch_among(seq, &[group.rank], &listing))
    }

    fn call(&self, rank: usize) -> Option<(Signature, &[u64])> {
        let call_status =
            self.call_status(rank).filter(|call_status| call_status.entered == self.seq)?;
        call_status
            .call
            .as_ref()
            .map(|(words, tables)| (Signature::from_words(*words), &tables[..]))
    }
}

impl Posted for StatusQuery<'_> {
    fn size(&self) -> usize {
        self.group.size()
    }

    fn signature(&self, rank: usize) -> Option<Signature> {
        self.call(rank).map(|call| call.0)
    }

    fn table(&self, rank: usize, side: Side, peer: usize) -> u64 {
        let entry = side as usize * self.size() + peer;
        self.call(rank).and_then(|call| call.1.get(entry).copied()).unwrap_or(0)
    }
}
