//! The match queues, which pair messages with receives and probes in the order of their calls.
//!
//! Each is keyed by peer and tag, so no operation looks at a transfer that it does not concern. Only
//! a receive from any rank looks at the queues of all peers.

use rustc_hash::FxHashMap;

use super::envelope::{Envelope, Probe, Selector};
use super::protocol::Announcement;
use super::unexpected::Unexpected;
use crate::transport::MatchQueue;

/// The queues have room for this many blocking calls before they allocate.
pub(super) const RESERVED_CALLS: usize = 16;

/// Transfers are known by their ids, which grow with the order of their calls.
pub(super) struct Matching {
    size: usize,
    /// The receives and probes that have no message yet. Those from any rank have no peer.
    posted: MatchQueue<(Option<usize>, Selector), Posted>,
    pub unexpected: Unexpected,
    /// The messages that matched probes have taken, by sender and `arrival`.
    claimed: FxHashMap<(usize, u64), Announcement>,
    /// How many of the posted receives are from any rank.
    pub any_source_receives: usize,
    /// Where a receive from any rank looks first. It moves on, so that no sender starves.
    first_source: usize,
}

#[derive(Clone, Copy)]
struct Posted {
    id: u64,
    is_probe: bool,
}

impl Matching {
    pub fn new(size: usize, unexpected: Unexpected) -> Self {
        Self {
            size,
            posted: MatchQueue::with_capacity(RESERVED_CALLS),
            unexpected,
            claimed: FxHashMap::with_capacity_and_hasher(2 * RESERVED_CALLS, Default::default()),
            any_source_receives: 0,
            first_source: 0,
        }
    }

    /// All ranks, from the one whose turn it is.
    pub fn sources(&self) -> impl Iterator<Item = usize> + use<> {
        (self.first_source..self.size).chain(0..self.first_source)
    }

    /// Returns the sender and the message that a new receive or probe matches, or else keeps it.
    #[inline(always)]
    pub fn post(&mut self, recv: Envelope, id: u64) -> Option<(usize, Announcement)> {
        let found = self.find_message(recv);
        if found.is_none() {
            self.any_source_receives += usize::from(recv.peer.is_none());
            self.posted.push((recv.peer, recv.tag), Posted { id, is_probe: recv.probe.is_some() });
        }
        found
    }

    /// Finds the message for a receive or a probe. Only a plain probe leaves it to later calls.
    #[inline(always)]
    pub fn find_message(&mut self, recv: Envelope) -> Option<(usize, Announcement)> {
        if let (Some(from), Selector::Claimed(arrival)) = (recv.peer, recv.tag) {
            return Some((from, self.unclaim(from, arrival)?));
        }
        let first = |from| Some((from, self.unexpected.first(from, recv.tag.number())?));
        let (from, message) = match recv.peer {
            Some(peer) => first(peer),
            None => self.sources().find_map(first),
        }?;
        if self.note_match(recv.probe, from, message) {
            self.unexpected.remove(from, message);
        }
        Some((from, message))
    }

    /// Notes that a receive, or else a probe, has found a message. Returns whether that takes it.
    #[inline(always)]
    pub fn note_match(&mut self, probe: Option<Probe>, from: usize, message: Announcement) -> bool {
        if probe == Some(Probe::Matched) {
            self.claimed.insert((from, message.arrival), message);
        }
        // After a plain probe, a receive from any rank gets the message that the probe has seen.
        let is_taken = probe != Some(Probe::Plain);
        self.first_source = from + usize::from(is_taken);
        is_taken
    }

    pub fn claimed(&self, from: usize, arrival: u64) -> Option<Announcement> {
        self.claimed.get(&(from, arrival)).copied()
    }

    /// Takes a message that a matched probe has set aside, unless it has been received since.
    pub fn unclaim(&mut self, from: usize, arrival: u64) -> Option<Announcement> {
        self.claimed.remove(&(from, arrival))
    }

    /// Takes the oldest posted receive or probe that a message matches. A probe has no room for the
    /// bytes, so it is left unless the message `is_stored`.
    #[inline(always)]
    pub fn take_receive(&mut self, from: usize, tag: u64, is_stored: bool) -> Option<u64> {
        let (tag, any) = (Selector::Tag(tag), Selector::AnyTag);
        let keys = [(Some(from), tag), (None, tag), (Some(from), any), (None, any)];
        let first = |key| Some((self.posted.first(key)?, key));
        let oldest = keys.into_iter().filter_map(first).min_by_key(|(posted, _)| posted.id);
        let (posted, key) = oldest.filter(|(posted, _)| is_stored || !posted.is_probe)?;
        self.any_source_receives -= usize::from(key.0.is_none());
        self.first_source = from + 1;
        self.posted.pop(key);
        Some(posted.id)
    }

    /// Takes a posted receive back, unless an older one has the same envelope.
    pub fn withdraw(&mut self, Envelope { peer, tag, .. }: Envelope, id: u64) -> bool {
        let is_oldest = self.posted.first((peer, tag)).is_some_and(|posted| posted.id == id);
        if is_oldest {
            self.posted.pop((peer, tag));
            self.any_source_receives -= usize::from(peer.is_none());
        }
        is_oldest
    }
}
