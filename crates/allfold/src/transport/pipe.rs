//! Sends and receives frames in order, with one interface for ranks on this host and on others.
//!
//! An *eager* message is sent before its receive has been posted. To bound the memory that such
//! messages take, the receiver returns *receipts*: the total footprint of those it has delivered.

use std::sync::Arc;

use super::interface::Waker;
use super::shm::mailbox::{ChannelKind, Mailbox};
use super::shm::ring::{Frame, Reader, Ring, Writer};
use super::tcp::{ChannelId, DataConnection, MAX_BODY_BYTES};
use crate::memory::{BadRange, Span};

const REMOTE_EAGER_BYTES: usize = 16 << 10;

/// Twice the size of the largest ring, because receipts from another host arrive late.
const REMOTE_BUDGET_BYTES: usize = 128 << 10;

/// One channel to and from one rank. Its methods take the mailboxes of this host's ranks, indexed
/// by local rank.
pub(crate) enum Pipe {
    Local(Rings),
    Remote(Arc<DataConnection>, ChannelId),
}

/// This rank's ends of the two rings between it and a rank on its host.
pub(crate) struct Rings {
    own_local_rank: usize,
    pub local_rank: usize,
    channel_kind: ChannelKind,
    pub writer: Writer,
    pub reader: Reader,
}

impl Rings {
    pub fn new(own_local_rank: usize, local_rank: usize, channel_kind: ChannelKind) -> Self {
        Self {
            own_local_rank,
            local_rank,
            channel_kind,
            writer: Writer::default(),
            reader: Reader::default(),
        }
    }

    #[inline(always)]
    pub fn outgoing<'a>(&self, mailboxes: &'a [Mailbox]) -> Ring<'a> {
        Ring::between(mailboxes, self.channel_kind, self.own_local_rank, self.local_rank)
    }

    #[inline(always)]
    pub fn incoming<'a>(&self, mailboxes: &'a [Mailbox]) -> Ring<'a> {
        Ring::between(mailboxes, self.channel_kind, self.local_rank, self.own_local_rank)
    }
}

impl Pipe {
    /// The local rank to notify after a read or a write. `None` for another host, since a data
    /// connection wakes its own users.
    #[inline]
    pub fn local_rank(&self) -> Option<usize> {
        match self {
            Self::Local(rings) => Some(rings.local_rank),
            Self::Remote(..) => None,
        }
    }

    /// The longest body that a frame may have.
    #[inline]
    pub fn chunk_bytes(&self, mailboxes: &[Mailbox]) -> usize {
        match self {
            Self::Local(_) => mailboxes[0].ring_bytes() / 4,
            Self::Remote(..) => MAX_BODY_BYTES,
        }
    }

    /// The longest eager message.
    #[inline]
    pub fn eager_bytes(&self, mailboxes: &[Mailbox]) -> usize {
        match self {
            Self::Local(_) => self.chunk_bytes(mailboxes),
            Self::Remote(..) => REMOTE_EAGER_BYTES,
        }
    }

    /// The limit on the total footprint of eager messages that are waiting for their receives.
    #[inline]
    pub fn budget_bytes(&self, mailboxes: &[Mailbox]) -> usize {
        match self {
            Self::Local(_) => mailboxes[0].ring_bytes(),
            Self::Remote(..) => REMOTE_BUDGET_BYTES,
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
            Self::Local(rings) => rings.writer.write(rings.outgoing(mailboxes), frame, body),
            Self::Remote(connection, id) => connection.write(*id, frame, body),
        }
    }

    /// The oldest frame. It stays until `read` has returned true.
    #[inline]
    pub fn peek(&mut self, mailboxes: &[Mailbox]) -> Result<Option<Frame>, BadRange> {
        match self {
            Self::Local(rings) => rings.reader.peek(rings.incoming(mailboxes)),
            Self::Remote(connection, id) => Ok(connection.peek(*id)),
        }
    }

    /// Whether `read` would finish at once.
    #[inline]
    pub fn has_body(&self) -> bool {
        self.remote().is_none_or(|(connection, id)| connection.has_body(id))
    }

    /// Takes the oldest frame's body. Returns false while some of it is missing, and must then be
    /// called again with the same destination.
    #[inline]
    pub fn read(&mut self, mailboxes: &[Mailbox], to: Span<'_>) -> Result<bool, BadRange> {
        let rings = match self {
            Self::Local(rings) => rings,
            Self::Remote(connection, id) => return connection.read_body(*id, to),
        };
        let ring = rings.incoming(mailboxes);
        let frame = rings.reader.peek(ring)?.ok_or(BadRange)?;
        rings.reader.take(ring, &frame, to).map(|()| true)
    }

    /// Tells the sender that an eager message has reached its receive.
    #[inline]
    pub fn add_receipt(&self, mailboxes: &[Mailbox], footprint: u64) {
        match self {
            Self::Local(rings) => {
                let delivered = mailboxes[rings.own_local_rank].delivered_from(rings.local_rank);
                delivered.raise(delivered.get() + footprint);
            }
            Self::Remote(connection, id) => connection.add_receipt(*id, footprint),
        }
    }

    /// The total footprint of our eager messages that the peer has delivered. Zero if the peer is
    /// on another host.
    #[inline]
    pub fn receipts_here(&self, mailboxes: &[Mailbox]) -> u64 {
        let Self::Local(rings) = self else { return 0 };
        mailboxes[rings.local_rank].delivered_from(rings.own_local_rank).get()
    }

    /// Prefetches the ring's cache lines for a next frame as long as this one.
    #[inline]
    pub fn expect_another(&mut self, mailboxes: &[Mailbox], frame: &Frame) {
        if let Self::Local(rings) = self {
            rings.writer.prepare(rings.outgoing(mailboxes), frame);
        }
    }

    /// Whether our eager messages that have reached their receives have at least this footprint.
    #[inline]
    pub fn has_receipts(&self, mailboxes: &[Mailbox], least: u64) -> bool {
        match self {
            _ if least == 0 => true,
            Self::Local(_) => self.receipts_here(mailboxes) >= least,
            Self::Remote(connection, id) => connection.has_receipts(*id, least),
        }
    }

    #[inline]
    pub fn remote(&self) -> Option<(&DataConnection, ChannelId)> {
        match self {
            Self::Local(_) => None,
            Self::Remote(connection, id) => Some((connection, *id)),
        }
    }

    /// Whether what was written would arrive even if this process ended now.
    #[inline]
    pub fn is_sent(&self) -> bool {
        self.remote().is_none_or(|(connection, id)| connection.is_sent(id))
    }

    /// Call this before sleeping. See [`DataConnection::register_waker`].
    pub fn register_waker(&self, waker: &Waker) -> bool {
        self.remote().is_some_and(|(connection, id)| connection.register_waker(id, waker))
    }
}
