//! The transfers that cannot start yet, because their streams have not reached them.
//!
//! Messages must meet receives in the order of the calls. So a held transfer also holds the later
//! ones that *compete* with it, which are those that could match the same message.

use std::collections::{BTreeSet, VecDeque};

use super::envelope::{Direction, Envelope, Selector};
use crate::transport::MatchQueue;

/// Transfers are known by their ids, which grow with the order of their calls.
pub(super) struct Held {
    size: usize,
    count: usize,
    by_envelope: MatchQueue<(Direction, Option<usize>, Selector), u64>,
    /// The receives by their peers alone, for the sake of a receive of any tag.
    receives: BTreeSet<(Option<usize>, u64)>,
}

impl Held {
    pub fn new(size: usize) -> Self {
        let by_envelope = MatchQueue::with_capacity(0);
        Self { size, count: 0, by_envelope, receives: BTreeSet::new() }
    }

    /// Whether a transfer has to wait for an older one.
    #[inline]
    pub fn holds_back(&self, envelope: Envelope, id: u64) -> bool {
        self.count > 0 && self.competitors(envelope).any(|other| other < id)
    }

    pub fn hold(&mut self, Envelope { direction, peer, tag, .. }: Envelope, id: u64) {
        self.count += 1;
        self.by_envelope.push((direction, peer, tag), id);
        if direction == Direction::Recv && !matches!(tag, Selector::Claimed(_)) {
            self.receives.insert((peer, id));
        }
    }

    /// Releases the oldest transfer with its envelope, and lists those that may be able to start now.
    pub fn release(&mut self, envelope: Envelope, id: u64, startable: &mut VecDeque<u64>) {
        let key = (envelope.direction, envelope.peer, envelope.tag);
        self.count -= 1;
        self.by_envelope.pop(key);
        self.receives.remove(&(envelope.peer, id));
        if envelope.tag != Selector::AnyTag {
            return startable.extend(self.competitors(envelope));
        }
        // The next one with this envelope holds all that come after it.
        let next = self.by_envelope.first(key).unwrap_or(u64::MAX);
        let between = |peer| self.receives.range((peer, id)..=(peer, next)).map(|it| it.1);
        startable.extend(self.competing_peers(envelope).flat_map(between));
    }

    fn competing_peers(&self, envelope: Envelope) -> impl Iterator<Item = Option<usize>> + use<> {
        envelope.peer.map_or(0..self.size, |peer| peer..peer + 1).map(Some).chain([None])
    }

    /// The oldest of each queue of transfers that compete with this one.
    fn competitors(&self, envelope: Envelope) -> impl Iterator<Item = u64> {
        let first = move |peer, tag| self.by_envelope.first((envelope.direction, peer, tag));
        let firsts = move |peer| match envelope.tag {
            tag @ Selector::Tag(_) => [first(peer, tag), first(peer, Selector::AnyTag)],
            Selector::AnyTag => {
                [self.receives.range((peer, 0)..=(peer, u64::MAX)).next().map(|it| it.1), None]
            }
            Selector::Claimed(_) => [None; 2],
        };
        self.competing_peers(envelope).flat_map(firsts).flatten()
    }
}
