//! Frames to and from one rank, in order, whether it is on this host or on another.

use std::sync::Arc;

use super::mailbox::{Mailbox, Track};
use super::ring::{Frame, Reader, Ring, Writer};
use super::wire::{ChannelId, MAX_BODY_BYTES, Waker, Wire};
use crate::buffer::{BadRange, Span};

const FAR_EAGER_BYTES: usize = 16 << 10;

/// Twice the longest ring, since receipts from another host lag behind.
const FAR_BUDGET_BYTES: usize = 128 << 10;

/// Its methods take the mailboxes of this host's ranks, by seat.
pub(crate) enum Pipe {
    Near(Rings),
    Far(Arc<Wire>, ChannelId),
}

/// This rank's ends of the two rings between it and a rank on its host.
pub(crate) struct Rings {
    own_seat: usize,
    pub seat: usize,
    track: Track,
    pub writer: Writer,
    pub reader: Reader,
}

impl Rings {
    pub fn new(own_seat: usize, seat: usize, track: Track) -> Self {
        Self { own_seat, seat, track, writer: Writer::default(), reader: Reader::default() }
    }

    #[inline(always)]
    pub fn outgoing<'a>(&self, mailboxes: &'a [Mailbox]) -> Ring<'a> {
        Ring::between(mailboxes, self.track, self.own_seat, self.seat)
    }

    #[inline(always)]
    pub fn incoming<'a>(&self, mailboxes: &'a [Mailbox]) -> Ring<'a> {
        Ring::between(mailboxes, self.track, self.seat, self.own_seat)
    }
}

impl Pipe {
    /// The seat whose bell must ring after anything has moved. A wire wakes its own users.
    #[inline]
    pub fn seat(&self) -> Option<usize> {
        match self {
            Self::Near(rings) => Some(rings.seat),
            Self::Far(..) => None,
        }
    }

    /// The longest body.
    #[inline]
    pub fn chunk_bytes(&self, mailboxes: &[Mailbox]) -> usize {
        match self {
            Self::Near(_) => mailboxes[0].ring_bytes() / 4,
            Self::Far(..) => MAX_BODY_BYTES,
        }
    }

    /// The longest eager message.
    #[inline]
    pub fn eager_bytes(&self, mailboxes: &[Mailbox]) -> usize {
        match self {
            Self::Near(_) => self.chunk_bytes(mailboxes),
            Self::Far(..) => FAR_EAGER_BYTES,
        }
    }

    /// The footprint of all eager messages that may be waiting for their receives.
    #[inline]
    pub fn budget_bytes(&self, mailboxes: &[Mailbox]) -> usize {
        match self {
            Self::Near(_) => mailboxes[0].ring_bytes(),
            Self::Far(..) => FAR_BUDGET_BYTES,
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
            Self::Far(wire, id) => wire.write(*id, frame, body),
        }
    }

    /// The oldest frame. It stays until `read` has returned true.
    #[inline]
    pub fn peek(&mut self, mailboxes: &[Mailbox]) -> Result<Option<Frame>, BadRange> {
        match self {
            Self::Near(rings) => rings.reader.peek(rings.incoming(mailboxes)),
            Self::Far(wire, id) => Ok(wire.peek(*id)),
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
            Self::Far(wire, id) => return wire.read_body(*id, to),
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
                let delivered = mailboxes[rings.own_seat].delivered_from(rings.seat);
                delivered.raise(delivered.get() + footprint);
            }
            Self::Far(wire, id) => wire.add_receipt(*id, footprint),
        }
    }

    /// The footprint of our eager messages that have reached their receives on this host.
    #[inline]
    pub fn receipts_here(&self, mailboxes: &[Mailbox]) -> u64 {
        let Self::Near(rings) = self else { return 0 };
        mailboxes[rings.seat].delivered_from(rings.own_seat).get()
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
            Self::Far(wire, id) => wire.has_receipts(*id, least),
        }
    }

    #[inline]
    pub fn far(&self) -> Option<(&Wire, ChannelId)> {
        match self {
            Self::Near(_) => None,
            Self::Far(wire, id) => Some((wire, *id)),
        }
    }

    /// Whether what was written would arrive even if this process ended now.
    #[inline]
    pub fn is_sent(&self) -> bool {
        self.far().is_none_or(|(wire, id)| wire.is_sent(id))
    }

    /// Before sleeping: see [`Wire::listen`].
    pub fn listen(&self, waker: &Waker) -> bool {
        self.far().is_some_and(|(wire, id)| wire.listen(id, waker))
    }
}
