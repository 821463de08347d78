//! The match queues, which pair messages with receives in the order of their calls.
//!
//! Each is keyed by peer and tag, so no operation looks at a transfer that it does not concern. Only
//! a receive from any rank looks at the queues of all peers.

use super::envelope::{Direction, Envelope};
use super::protocol::Announcement;
use crate::transport::MatchQueue;

/// The queues have room for this many blocking calls before they allocate.
pub(super) const RESERVED_CALLS: usize = 16;

/// Transfers are known by their ids, which grow with the order of their calls.
pub(super) struct Matching {
    size: usize,
    /// The transfers that cannot start yet. Later ones that compete with them must wait too.
    held: MatchQueue<(Direction, Option<usize>, u64), u64>,
    /// The receives that have no message yet. Those from any rank have no peer.
    posted: MatchQueue<(Option<usize>, u64), u64>,
    /// The messages that have no receive yet.
    unexpected: MatchQueue<(usize, u64), Announcement>,
    /// How many of the posted receives are from any rank.
    pub any_source_receives: usize,
    /// Where a receive from any rank looks first. It moves on, so that no sender starves.
    first_source: usize,
}

impl Matching {
    pub fn new(size: usize, most_eager_messages: usize) -> Self {
        Self {
            size,
            held: MatchQueue::with_capacity(RESERVED_CALLS),
            posted: MatchQueue::with_capacity(RESERVED_CALLS),
            unexpected: MatchQueue::with_capacity(most_eager_messages),
            any_source_receives: 0,
            first_source: 0,
        }
    }

    /// All ranks, from the one whose turn it is.
    pub fn sources(&self) -> impl Iterator<Item = usize> + use<> {
        (self.first_source..self.size).chain(0..self.first_source)
    }

    /// The first of each queue of held transfers that could match the same message as this one.
    pub fn competitors(&self, envelope: Envelope) -> impl Iterator<Item = u64> {
        let peers = envelope.peer.map_or(0..self.size, |peer| peer..peer + 1).map(Some);
        let first = move |peer| self.held.first((envelope.direction, peer, envelope.tag));
        peers.chain([None]).filter_map(first)
    }

    pub fn hold(&mut self, Envelope { direction, peer, tag, .. }: Envelope, id: u64) {
        self.held.push((direction, peer, tag), id);
    }

    /// Releases the oldest held transfer with this envelope.
    pub fn release(&mut self, Envelope { direction, peer, tag, .. }: Envelope) {
        self.held.pop((direction, peer, tag));
    }

    #[inline]
    pub fn has_unexpected(&self, from: usize, tag: u64) -> bool {
        self.unexpected.first((from, tag)).is_some()
    }

    /// Returns the sender and the message that a new receive matches, or else keeps the receive.
    #[inline(always)]
    pub fn post(&mut self, recv: Envelope, id: u64) -> Option<(usize, Announcement)> {
        let has_message = |&from: &usize| self.has_unexpected(from, recv.tag);
        let from = match recv.peer {
            Some(peer) => Some(peer).filter(has_message),
            None => self.sources().find(has_message),
        };
        let Some(from) = from else {
            self.any_source_receives += usize::from(recv.peer.is_none());
            self.posted.push((recv.peer, recv.tag), id);
            return None;
        };
        self.first_source = from + 1;
        Some((from, self.unexpected.pop((from, recv.tag))?))
    }

    /// Takes the oldest posted receive that a message matches.
    #[inline(always)]
    pub fn take_receive(&mut self, from: usize, tag: u64) -> Option<u64> {
        let first = |peer| Some((self.posted.first((peer, tag))?, peer));
        let (_, peer) = [Some(from), None].into_iter().filter_map(first).min()?;
        self.any_source_receives -= usize::from(peer.is_none());
        self.first_source = from + 1;
        self.posted.pop((peer, tag))
    }

    /// Takes a posted receive back, unless an older one has the same envelope.
    pub fn withdraw(&mut self, Envelope { peer, tag, .. }: Envelope, id: u64) -> bool {
        let is_oldest = self.posted.first((peer, tag)) == Some(id);
        if is_oldest {
            self.posted.pop((peer, tag));
            self.any_source_receives -= usize::from(peer.is_none());
        }
        is_oldest
    }

    pub fn keep_unexpected(&mut self, from: usize, announcement: Announcement) {
        self.unexpected.push((from, announcement.tag), announcement);
    }
}
