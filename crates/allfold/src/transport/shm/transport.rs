//! [`ShmTransport`], the transport to a rank of this host, which may be this rank itself.
//!
//! Frames go through a ring in each direction. The frames of a long message hold only the place of
//! their bytes, which are in *slots* that the sender leases from its staging pool. If the pool has
//! no room, those bytes go through the ring too.

use std::collections::VecDeque;
use std::sync::Arc;

use allfold_proto::shm::tuning::{PAGE, overlapping_piece, stagger};

use super::flag::Notifier;
use super::mailbox::{ChannelKind, Mailbox};
use super::ring::{Reader, Ring, Writer, footprint};
use crate::memory::{BadRange, Span, StagingLease, StagingPool};
use crate::transport::framing::{
    Cursor, Frame, RecvQueue, SendQueue, first_frame, message_of, unmatched,
};
use crate::transport::interface::{Operation, Polled, Tag, Transport, Waker};

/// Up to sixteen slots are no faster, and nor are shorter, longer or growing ones.
const SLOTS: usize = 4;
const SLOT_BYTES: usize = 64 << 10;

/// With room for this many operations from the start, a blocking call allocates nothing.
const RESERVED_OPERATIONS: usize = 4;

/// Set in a frame's last word if its body is the offset and the length of bytes in a slot.
const IN_SLOT: u64 = 1 << 63;

/// What the transport needs of a member on this host, besides its mailbox.
pub(crate) trait LocalPeer: Send + Sync {
    /// The segment that holds its staging pool.
    fn memory(&self) -> Span<'_>;
    fn wake_progress_thread(&self);
}

/// One end of a [`ShmTransport`]: a member, and its index among the ranks of the host.
pub(crate) struct LocalMember {
    pub peer: Arc<dyn LocalPeer>,
    pub local_rank: usize,
}

pub(crate) struct ShmTransport {
    rings: Rings,
    writer: Writer,
    reader: Reader,
    sends: SendQueue,
    recvs: RecvQueue,
    pool: Arc<StagingPool>,
    /// Present while a send uses slots.
    slots: Option<Slots>,
    /// The sends that complete once the reader has passed a position in the ring. They wait for
    /// that so that the lease is back in the pool when the last of them completes.
    unread: VecDeque<(u64, u64)>,
    /// The peer's count of receipts when we last looked. Looking costs a cache miss.
    receipts: u64,
    /// How much of the incoming ring has been freed without notifying the peer.
    freed_bytes: usize,
}

/// The shared memory of the two rings, and the means to wake the other end.
struct Rings {
    mailboxes: Arc<[Mailbox]>,
    channel_kind: ChannelKind,
    own: LocalMember,
    other: LocalMember,
}

impl Rings {
    #[inline(always)]
    fn outgoing(&self) -> Ring<'_> {
        Ring::between(
            &self.mailboxes,
            self.channel_kind,
            self.own.local_rank,
            self.other.local_rank,
        )
    }

    #[inline(always)]
    fn incoming(&self) -> Ring<'_> {
        Ring::between(
            &self.mailboxes,
            self.channel_kind,
            self.other.local_rank,
            self.own.local_rank,
        )
    }

    #[inline(always)]
    fn bytes(&self) -> usize {
        self.mailboxes[0].ring_bytes()
    }

    /// Adds to this rank's count of receipts for the other end.
    #[inline(always)]
    fn add_receipt(&self, footprint: u64) {
        let receipts = self.mailboxes[self.own.local_rank].delivered_from(self.other.local_rank);
        receipts.raise(receipts.get() + footprint);
    }

    #[inline(always)]
    fn notifier(&self) -> &Notifier {
        self.mailboxes[self.other.local_rank].notifier(self.channel_kind.class())
    }

    #[inline(always)]
    fn notify(&self) {
        Notifier::notify_all([(self.notifier(), ())], |()| self.other.peer.wake_progress_thread());
    }
}

struct Slots {
    lease: StagingLease,
    /// The slot to fill next. They are used in turn.
    next: usize,
    /// For each slot, the position in the ring that the reader must pass before it is free.
    busy_until: [u64; SLOTS],
}

impl ShmTransport {
    pub fn new(
        mailboxes: Arc<[Mailbox]>,
        channel_kind: ChannelKind,
        [own, other]: [LocalMember; 2],
        pool: Arc<StagingPool>,
    ) -> Self {
        Self {
            rings: Rings { mailboxes, channel_kind, own, other },
            writer: Writer::default(),
            reader: Reader::default(),
            sends: SendQueue::with_capacity(RESERVED_OPERATIONS),
            recvs: RecvQueue::with_capacity(RESERVED_OPERATIONS),
            pool,
            slots: None,
            unread: VecDeque::with_capacity(RESERVED_OPERATIONS),
            receipts: 0,
            freed_bytes: 0,
        }
    }

    /// The longest body of a frame.
    #[inline]
    pub fn frame_bytes(&self) -> usize {
        self.rings.bytes() / 4
    }

    #[inline]
    pub fn ring_bytes(&self) -> usize {
        self.rings.bytes()
    }

    pub fn add_receipt(&self, footprint: u64) {
        self.rings.add_receipt(footprint);
        self.rings.notify();
    }

    #[inline]
    pub fn has_receipts(&mut self, least: u64) -> bool {
        let Rings { mailboxes, own, other, .. } = &self.rings;
        if self.receipts < least {
            self.receipts = mailboxes[other.local_rank].delivered_from(own.local_rank).get();
        }
        self.receipts >= least
    }

    /// Notifying needs a fence, which would delay the reply to a short message. A writer waits for
    /// room only once half the ring is full, so it loses little by hearing of that late.
    #[inline(always)]
    fn note_freed(&mut self, frame: &Frame, is_urgent: bool) {
        self.freed_bytes += frame.footprint();
        if is_urgent || self.freed_bytes >= self.rings.bytes() / 8 {
            self.freed_bytes = 0;
            self.rings.notify();
        }
    }

    /// Completes the oldest send whose slots the reader is done with.
    #[inline(always)]
    fn complete_read_send(&mut self) -> Option<u64> {
        let (ring, writer) = (self.rings.outgoing(), &mut self.writer);
        let &(id, _) = self.unread.front().filter(|send| writer.is_read(ring, send.1))?;
        self.unread.pop_front();
        // Frames are read in order, so this fails only while a later send has bytes in a slot.
        self.slots.take_if(|slots| slots.busy_until.iter().all(|&end| writer.is_read(ring, end)));
        Some(id)
    }

    /// Writes a frame that holds the next bytes of a send. Returns how many, or `None` if the ring
    /// has no room.
    #[inline(always)]
    fn write_to_ring(&mut self, cursor: Cursor, data: Span<'_>) -> Result<Option<usize>, BadRange> {
        let body = data.part(cursor.moved, cursor.left().min(self.frame_bytes()))?;
        Ok(self.writer.write(self.rings.outgoing(), cursor.frame(), body)?.then_some(body.len()))
    }

    /// Like `write_to_ring`, but the bytes go to the next slot.
    fn write_to_slot(&mut self, cursor: Cursor, data: Span<'_>) -> Result<Option<usize>, BadRange> {
        let (ring, slots) = (self.rings.outgoing(), self.slots.as_mut().ok_or(BadRange)?);
        let mut frame = Frame { body_bytes: size_of::<[u64; 2]>() as u32, ..cursor.frame() };
        frame.words[2] |= IN_SLOT;
        if !self.writer.is_read(ring, slots.busy_until[slots.next])
            || !self.writer.has_room(ring, &frame)
        {
            return Ok(None);
        }
        let stride = slots.lease.bytes() / SLOTS / 64 * 64;
        let most = (stride - PAGE).min(SLOT_BYTES).min(overlapping_piece(cursor.operation.bytes));
        let piece = data.part(cursor.moved, cursor.left().min(most))?;
        let start = slots.lease.offset() + slots.next * stride;
        let offset = start + stagger(start, piece.offset_in_page());
        self.rings.own.peer.memory().part(offset, piece.len())?.trade(Span::EMPTY, piece)?;
        self.writer.write(ring, frame, Span::of(&[offset as u64, piece.len() as u64]))?;
        slots.busy_until[slots.next] = self.writer.position();
        slots.next = (slots.next + 1) % SLOTS;
        Ok(Some(piece.len()))
    }
}

/// The short cut for a message that fits in one frame, while nothing is posted.
impl ShmTransport {
    #[inline(always)]
    pub fn send_frame(&mut self, tag: Tag, data: Span<'_>) -> Option<()> {
        let frame = first_frame(tag, data.len());
        let ring = self.rings.outgoing();
        self.writer.write(ring, frame, data).ok()?.then(|| self.rings.notify())?;
        // The next message is likely to have the same length.
        self.writer.prepare(ring, &Frame { body_bytes: data.len() as u32, ..frame });
        Some(())
    }

    /// Spins for the next message. If that has this tag and length, takes it and adds its receipt.
    #[inline(always)]
    pub fn receive_frame(&mut self, tag: Tag, to: Span<'_>, mut spins: u32) -> Option<()> {
        let ring = (to.len() <= self.frame_bytes()).then(|| self.rings.incoming())?;
        let frame = loop {
            if let Some(frame) = self.reader.peek(ring).ok()? {
                break frame;
            }
            spins = spins.checked_sub(1)?;
            std::hint::spin_loop();
        };
        let is_ours =
            message_of(&frame) == (tag, to.len()) && frame.body_bytes as usize == to.len();
        is_ours.then(|| self.reader.take(ring, &frame, to))?.ok()?;
        self.rings.add_receipt(footprint(to.len()) as u64);
        // Only a shutdown waits for receipts, and a sleep that misses this one lasts 20 ms.
        self.note_freed(&frame, self.rings.notifier().seems_armed());
        Some(())
    }
}

impl Transport for ShmTransport {
    #[inline(always)]
    fn post_send(&mut self, send: Operation) {
        self.sends.post(send);
    }

    #[inline(always)]
    fn post_recv(&mut self, recv: Operation) {
        self.recvs.post(recv);
    }

    fn poll_send<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange> {
        if let Some(id) = self.complete_read_send() {
            return Ok(Polled::Completed(id));
        }
        let Some(cursor) = self.sends.next() else { return Ok(Polled::Blocked) };
        let half_a_ring = self.rings.bytes() / 2;
        let is_long = cursor.operation.bytes > half_a_ring;
        if is_long && self.slots.is_none() {
            let lease = self.pool.lease(SLOTS * (SLOT_BYTES + PAGE), half_a_ring + SLOTS * PAGE);
            self.slots = lease.map(|lease| Slots { lease, next: 0, busy_until: [0; SLOTS] });
        }
        let (data, uses_slots) = (buffer(cursor.operation.id)?, is_long && self.slots.is_some());
        let written = match uses_slots {
            true => self.write_to_slot(cursor, data)?,
            false => self.write_to_ring(cursor, data)?,
        };
        let Some(len) = written else { return Ok(Polled::Blocked) };
        self.rings.notify();
        Ok(match self.sends.advance(cursor, len)? {
            Polled::Completed(id) if uses_slots => {
                self.unread.push_back((id, self.writer.position()));
                Polled::Moved
            }
            polled => polled,
        })
    }

    fn poll_recv<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange> {
        let ring = self.rings.incoming();
        let Some(mut frame) = self.reader.peek(ring)? else { return Ok(Polled::Blocked) };
        let is_in_slot = frame.words[2] & IN_SLOT != 0;
        frame.words[2] &= !IN_SLOT;
        let Some(cursor) = self.recvs.find(&frame)? else { return Ok(unmatched(&frame)) };
        let rest = buffer(cursor.operation.id)?.part(cursor.moved, cursor.left())?;
        let len = if is_in_slot {
            let mut place = [0u64; 2];
            self.reader.copy_body(ring, &frame, Span::of_mut(&mut place))?;
            let [offset, len] = place.map(|word| word as usize);
            let slot = self.rings.other.peer.memory().part(offset, len)?;
            slot.copy_slot_to_output(rest.part(0, len)?, cursor.operation.bytes)?;
            len
        } else {
            self.reader.copy_body(ring, &frame, rest.part(0, frame.body_bytes as usize)?)?;
            frame.body_bytes as usize
        };
        self.reader.release(ring, &frame);
        self.note_freed(&frame, is_in_slot);
        self.recvs.advance(cursor, len)
    }

    /// The peer has mapped this rank's memory, so that outlives this process.
    #[inline(always)]
    fn is_flushed(&mut self) -> bool {
        true
    }

    /// The peer signals this rank's notifier, on which the thread sleeps.
    fn register_waker(&self, _: &Waker) -> bool {
        false
    }

    fn cancel(&mut self) -> Vec<StagingLease> {
        (self.sends, self.recvs) = (SendQueue::with_capacity(0), RecvQueue::with_capacity(0));
        self.unread.clear();
        self.slots.take().map(|slots| slots.lease).into_iter().collect()
    }
}
