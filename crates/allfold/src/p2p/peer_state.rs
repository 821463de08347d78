//! What a rank keeps for each peer: the transport, the eager budget, and the bytes of eager messages
//! that have arrived before their receives.

use super::matching::RESERVED_CALLS;
use super::protocol::{Announcement, Kind};
use super::stored::StoredMessages;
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
    pub stored: StoredMessages,
}

impl PeerState {
    /// For a peer on this host, it allocates all that blocking calls will need.
    pub fn new(transport: AnyTransport, is_local: bool) -> Self {
        Self {
            stored: StoredMessages::new(transport.eager_budget(), is_local),
            transport,
            running: 0,
            posted_sends: 0,
            unflushed: Vec::with_capacity(if is_local { RESERVED_CALLS } else { 0 }),
            requests_sent: 0,
            requests_received: 0,
            eager_bytes: 0,
            arriving: None,
        }
    }

    /// Whether a message of this length may be eager now. The budget bounds the memory that the
    /// receiver needs for messages that arrive before their receives.
    #[inline(always)]
    pub fn may_be_eager(&mut self, bytes: usize) -> bool {
        let least_delivered = || {
            let total = self.eager_bytes + footprint(bytes) as u64;
            total.saturating_sub(self.transport.eager_budget_for(bytes) as u64)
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
        if announcement.kind == Kind::Eager {
            announcement.number = self.stored.add(bytes)?;
        } else {
            announcement.number = (bytes == 0).then_some(self.requests_received).ok_or(BadRange)?;
            self.requests_received += 1;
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
        let Self { transport, arriving, stored, .. } = self;
        transport.poll_recv(move |id| match (id, arriving) {
            (ANNOUNCEMENT, Some(Announcement { kind: Kind::Eager, .. })) => stored.newest(),
            (ANNOUNCEMENT, _) => Ok(Span::EMPTY),
            _ => buffer(id),
        })
    }
}
