//! Frames to and from one rank, in order, whether it is on this host or on another.

use std::sync::Arc;

use super::shm::mailbox::{Mailbox, Track};
use super::shm::ring::{Frame, Reader, Ring, Writer};
use super::tcp::{ChannelId, DataConnection, MAX_BODY_BYTES, Waker};
use crate::memory::{BadRange, Span};

const FAR_EAGER_BYTES: usize = 16 << 10;

/// Twice the longest ring, since receipts from another host lag behind.
const FAR_BUDGET_BYTES: usize = 128 << 10;

/// Its methods take the mailboxes of this host's ranks, by seat.
pub(crate) enum Pipe {
    Near(Rings),
    RemotePeer(Arc<DataConnection>, ChannelId),
}

/// This rank's ends of the two rings between it and a rank on its host.
pub(crate) struct Rings {
    own_local_rank: usize,
    pub local_rank: usize,
    track: Track,
    pub writer: Writer,
    pub reader: Reader,
}

impl Rings {
    pub fn new(own_local_rank: usize, local_rank: usize, track: Track) -> Self {
        Self {
            own_local_rank,
            local_rank,
            track,
            writer: Writer::default(),
            reader: Reader::default(),
        }
    }

    #[inline(always)]
    pub fn outgoing<'a>(&self, mailboxes: &'a [Mailbox]) -> Ring<'a> {
        Ring::between(mailboxes, self.track, self.own_local_rank, self.local_rank)
    }

    #[inline(always)]
    pub fn incoming<'a>(&self, mailboxes: &'a [Mailbox]) -> Ring<'a> {
        Ring::between(mailboxes, self.track, self.local_rank, self.own_local_rank)
    }
}

impl Pipe {
    /// The seat whose bell must ring after anything has moved. A wire wakes its own users.
    #[inline]
    pub fn local_rank(&self) -> Option<usize> {
        match self {
            Self::Near(rings) => Some(rings.local_rank),
            Self::RemotePeer(..) => None,
        }
    }

    /// The longest body.
    #[inline]
    pub fn chunk_bytes(&self, mailboxes: &[Mailbox]) -> usize {
        match self {
            Self::Near(_) => mailboxes[0].ring_bytes() / 4,
            Self::RemotePeer(..) => MAX_BODY_BYTES,
        }
    }

    /// The longest eager message.
    #[inline]
    pub fn eager_bytes(&self, mailboxes: &[Mailbox]) -> usize {
        match self {
            Self::Near(_) => self.chunk_bytes(mailboxes),
            Self::RemotePeer(..) => FAR_EAGER_BYTES,
        }
    }

    /// The footprint of all eager messages that may be waiting for their receives.
    #[inline]
    pub fn budget_bytes(&self, mailboxes: &[Mailbox]) -> usize {
        match self {
            Self::Near(_) => mailboxes[0].ring_bytes(),
            Self::RemotePeer(..) => FAR_BUDGET_BYTES,
        }
    }

    /// Returns false if there is no room for now.
    #[inline(always)]
    pub fn write(
        &mut self,
        mailboxes: &[Mailbox],
        frame: Frame,
        body: Span<'_>,
    ) -> Result<bool, BadRange> {
        match self {
            Self::Near(rings) => rings.writer.write(rings.outgoing(mailboxes), frame, body),
            Self::RemotePeer(wire, id) => wire.write(*id, frame, body),
        }
    }

    /// The oldest frame. It stays until `read` has returned true.
    #[inline]
    pub fn peek(&mut self, mailboxes: &[Mailbox]) -> Result<Option<Frame>, BadRange> {
        match self {
            Self::Near(rings) => rings.reader.peek(rings.incoming(mailboxes)),
            Self::RemotePeer(wire, id) => Ok(wire.peek(*id)),
        }
    }

    /// Whether `read` would finish at once.
    #[inline]
    pub fn has_body(&self) -> bool {
        self.far().is_none_or(|(wire, id)| wire.has_body(id))
    }

    /// Takes the oldest frame's body. Returns false while some of it is missing, and must then be
    /// called again with the same place.
    #[inline]
    pub fn read(&mut self, mailboxes: &[Mailbox], to: Span<'_>) -> Result<bool, BadRange> {
        let rings = match self {
            Self::Near(rings) => rings,
            Self::RemotePeer(wire, id) => return wire.read_body(*id, to),
        };
        let ring = rings.incoming(mailboxes);
        let frame = rings.reader.peek(ring)?.ok_or(BadRange)?;
        rings.reader.take(ring, &frame, to).map(|()| true)
    }

    /// Tells the sender that an eager message has reached its receive.
    #[inline]
    pub fn add_receipt(&self, mailboxes: &[Mailbox], footprint: u64) {
        match self {
            Self::Near(rings) => {
                let delivered = mailboxes[rings.own_local_rank].delivered_from(rings.local_rank);
                delivered.raise(delivered.get() + footprint);
            }
            Self::RemotePeer(wire, id) => wire.add_receipt(*id, footprint),
        }
    }

    /// The footprint of our eager messages that have reached their receives on this host.
    #[inline]
    pub fn receipts_here(&self, mailboxes: &[Mailbox]) -> u64 {
        let Self::Near(rings) = self else { return 0 };
        mailboxes[rings.local_rank].delivered_from(rings.own_local_rank).get()
    }

    /// Gets ready to write a frame as long as this one.
    #[inline]
    pub fn expect_another(&mut self, mailboxes: &[Mailbox], frame: &Frame) {
        if let Self::Near(rings) = self {
            rings.writer.prepare(rings.outgoing(mailboxes), frame);
        }
    }

    /// Whether our eager messages that have reached their receives have at least this footprint.
    #[inline]
    pub fn has_receipts(&self, mailboxes: &[Mailbox], least: u64) -> bool {
        match self {
            _ if least == 0 => true,
            Self::Near(_) => self.receipts_here(mailboxes) >= least,
            Self::RemotePeer(wire, id) => wire.has_receipts(*id, least),
        }
    }

    #[inline]
    pub fn far(&self) -> Option<(&DataConnection, ChannelId)> {
        match self {
            Self::Near(_) => None,
            Self::RemotePeer(wire, id) => Some((wire, *id)),
        }
    }

    /// Whether what was written would arrive even if this process ended now.
    #[inline]
    pub fn is_sent(&self) -> bool {
        self.far().is_none_or(|(wire, id)| wire.is_sent(id))
    }

    /// Before sleeping: see [`DataConnection::listen`].
    pub fn listen(&self, waker: &Waker) -> bool {
        self.far().is_some_and(|(wire, id)| wire.listen(id, waker))
    }
}
