//! What a rank keeps for each peer: the transport, the eager budget, and the bytes of eager messages
//! that have arrived before their receives.

use super::protocol::{Announcement, Kind};
use crate::memory::{BadRange, Span};
use crate::transport::{AnyTransport, Operation, Polled, Tag, Transport, footprint};

/// The id of the operation that reads an announcement for which no transfer has room.
pub(super) const ANNOUNCEMENT: u64 = 0;

pub(super) struct PeerState {
    pub transport: AnyTransport,
    /// How many transfers with this peer have started and not ended.
    pub running: usize,
    /// How many messages the transport has yet to send.
    pub posted_sends: usize,
    /// The sends that end once the transport is flushed.
    pub unflushed: Vec<u64>,
    pub requests_sent: u64,
    requests_received: u64,
    /// The footprint of all eager messages that were sent.
    pub eager_bytes: u64,
    /// The announcement that is being read.
    pub arriving: Option<Announcement>,
    /// The key and the length of each stored eager message, and all their bytes in that order. The
    /// eager budget bounds both.
    stored: Vec<(u64, usize)>,
    stored_bytes: Vec<u8>,
    next_key: u64,
}

impl PeerState {
    /// For a peer on this host, it allocates all that blocking calls will need. Pages that are never
    /// used take no memory.
    pub fn new(transport: AnyTransport, is_local: bool) -> Self {
        let budget = if is_local { transport.eager_budget() } else { 0 };
        Self {
            transport,
            running: 0,
            posted_sends: 0,
            unflushed: Vec::with_capacity(budget.min(16)),
            requests_sent: 0,
            requests_received: 0,
            eager_bytes: 0,
            arriving: None,
            stored: Vec::with_capacity(budget / footprint(0)),
            stored_bytes: Vec::with_capacity(budget),
            next_key: 0,
        }
    }

    /// Whether a message of this length may be eager now. The budget bounds the memory that the
    /// receiver needs for messages that arrive before their receives.
    #[inline]
    pub fn may_be_eager(&mut self, bytes: usize) -> bool {
        let least_delivered = || {
            let total = self.eager_bytes + footprint(bytes) as u64;
            total.saturating_sub(self.transport.eager_budget() as u64)
        };
        bytes <= self.transport.most_eager_bytes() && self.transport.has_receipts(least_delivered())
    }

    /// Posts the receive that reads an announcement, and stores the bytes of an eager one.
    pub fn read(
        &mut self,
        mut announcement: Announcement,
        tag: Tag,
        bytes: usize,
    ) -> Result<(), BadRange> {
        let (is_eager, budget) = (announcement.kind == Kind::Eager, self.transport.eager_budget());
        let room = if is_eager { budget - self.stored_bytes.len() } else { 0 };
        if bytes > room || is_eager && self.stored.len() >= budget / footprint(0) {
            return Err(BadRange);
        }
        let count = if is_eager { &mut self.next_key } else { &mut self.requests_received };
        announcement.number = std::mem::replace(count, *count + 1);
        if is_eager {
            self.stored.push((announcement.number, bytes));
            self.stored_bytes.resize(self.stored_bytes.len() + bytes, 0);
        }
        self.arriving = Some(announcement);
        self.transport.post_recv(Operation { id: ANNOUNCEMENT, tag, bytes });
        Ok(())
    }

    /// Polls for the next message. `buffer` finds the memory of a transfer's operation.
    pub fn poll_recv<'a>(
        &'a mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange> {
        let Self { transport, arriving, stored_bytes, .. } = self;
        transport.poll_recv(move |id| match (id, arriving) {
            (ANNOUNCEMENT, Some(Announcement { kind: Kind::Eager, bytes, .. })) => {
                let start = stored_bytes.len() - *bytes as usize;
                Ok(Span::of_mut(&mut stored_bytes[start..]))
            }
            (ANNOUNCEMENT, _) => Ok(Span::EMPTY),
            _ => buffer(id),
        })
    }

    /// Moves a stored eager message to its receive.
    pub fn take_stored(&mut self, key: u64, to: Span<'_>) -> Result<(), BadRange> {
        let index = self.stored.iter().position(|entry| entry.0 == key).ok_or(BadRange)?;
        let start: usize = self.stored[..index].iter().map(|entry| entry.1).sum();
        let bytes = self.stored_bytes.drain(start..start + self.stored.remove(index).1);
        Span::of(bytes.as_slice()).copy_to(to)
    }
}
