//! A queue of frames from one rank to another, in the sender's mailbox.

use bytemuck::{Pod, Zeroable};

use super::flag::Flag;
use super::mailbox::{Mailbox, Track};
use crate::buffer::{BadRange, Span};

/// Frames start on a cache line, so a header never wraps, and shares it with a short body.
const LINE: usize = 64;
const HEADER: usize = size_of::<Frame>();

/// The header of a frame. All but `body_bytes` is up to the user of the ring.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Frame {
    pub kind: u16,
    pub dtype: u16,
    pub body_bytes: u32,
    pub words: [u64; 3],
}

impl crate::element::Opaque for Frame {}

impl Frame {
    /// The room that the frame takes in a ring.
    pub fn footprint(&self) -> usize {
        (HEADER + self.body_bytes as usize).next_multiple_of(LINE)
    }
}

/// A frame's body, which may wrap around the end of the ring.
#[derive(Clone, Copy)]
pub(crate) struct Body<'a>([Span<'a>; 2]);

impl<'a> Body<'a> {
    fn of(ring: Span<'a>, frame_at: usize, len: usize) -> Result<Self, BadRange> {
        let first = len.min(ring.len() - frame_at - HEADER);
        Ok(Self([ring.part(frame_at + HEADER, first)?, ring.part(0, len - first)?]))
    }

    pub fn copy_to(self, to: Span<'_>) -> Result<(), BadRange> {
        let [first, second] = self.0;
        first.copy_to(to.part(0, first.len())?)?;
        second.copy_to(to.part(first.len(), to.len() - first.len())?)
    }

    fn copy_from(self, from: Span<'_>) -> Result<(), BadRange> {
        let [first, second] = self.0;
        from.part(0, first.len())?.copy_to(first)?;
        from.part(first.len(), second.len())?.copy_to(second)
    }
}

/// Both ends' counts of bytes, and the memory between them.
#[derive(Clone, Copy)]
pub(crate) struct Ring<'a> {
    pub(super) bytes: Span<'a>,
    pub(super) written: &'a Flag,
    pub(super) read: &'a Flag,
}

impl<'a> Ring<'a> {
    #[inline]
    pub fn between(mailboxes: &'a [Mailbox], track: Track, from: usize, to: usize) -> Self {
        let (bytes, written) = mailboxes[from].ring_to(track, to);
        let read = mailboxes[to].read_from(track, from);
        Self { bytes, written, read }
    }

    /// Where the byte with this count lies. The length of a ring is a power of two.
    fn offset(self, count: u64) -> usize {
        count as usize & (self.bytes.len() - 1)
    }
}

#[derive(Default)]
pub(crate) struct Writer {
    written: u64,
    /// The reader's count when we last looked. Looking costs a cache miss.
    read: u64,
}

impl Writer {
    /// The count of bytes written so far.
    pub fn position(&self) -> u64 {
        self.written
    }

    /// Whether the reader is done with all frames before `position`.
    pub fn is_read(&mut self, ring: Ring<'_>, position: u64) -> bool {
        if self.read < position {
            self.read = ring.read.get();
        }
        self.read >= position
    }

    pub fn has_room(&mut self, ring: Ring<'_>, frame: &Frame) -> bool {
        let end = self.written + frame.footprint() as u64;
        self.is_read(ring, end.saturating_sub(ring.bytes.len() as u64))
    }

    /// Returns false if there is no room for now.
    pub fn write(
        &mut self,
        ring: Ring<'_>,
        mut frame: Frame,
        body: Span<'_>,
    ) -> Result<bool, BadRange> {
        frame.body_bytes = u32::try_from(body.len()).map_err(|_| BadRange)?;
        if !self.has_room(ring, &frame) {
            return Ok(false);
        }
        let at = ring.offset(self.written);
        Span::of(&[frame]).copy_to(ring.bytes.part(at, HEADER)?)?;
        Body::of(ring.bytes, at, body.len())?.copy_from(body)?;
        self.written += frame.footprint() as u64;
        ring.written.raise(self.written);
        Ok(true)
    }
}

#[derive(Default)]
pub(crate) struct Reader {
    read: u64,
}

impl Reader {
    /// The oldest frame. It stays in the ring until `release`.
    pub fn peek<'a>(&self, ring: Ring<'a>) -> Result<Option<(Frame, Body<'a>)>, BadRange> {
        let unread = ring.written.get().saturating_sub(self.read);
        if unread == 0 {
            return Ok(None);
        }
        let (at, mut frame) = (ring.offset(self.read), [Frame::default()]);
        ring.bytes.part(at, HEADER)?.copy_to(Span::of_mut(&mut frame))?;
        let [frame] = frame;
        if frame.footprint() as u64 > unread.min(ring.bytes.len() as u64) {
            return Err(BadRange);
        }
        let body = Body::of(ring.bytes, at, frame.body_bytes as usize)?;
        Ok(Some((frame, body)))
    }

    pub fn release(&mut self, ring: Ring<'_>, frame: &Frame) {
        self.read += frame.footprint() as u64;
        ring.read.raise(self.read);
    }
}
