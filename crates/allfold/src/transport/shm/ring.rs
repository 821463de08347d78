//! A ring buffer of frames from one rank to another, in the sender's mailbox.
//!
//! A frame starts on a cache line. Its first word is the *mark*, which the writer sets last, to the
//! frame's position plus one. The reader polls the mark, so a short frame costs it one cache miss.

use allfold_proto::shm::tuning::{PAGE, is_worth_trading};

use super::flag::Flag;
use super::mailbox::{ChannelKind, Mailbox};
use crate::memory::{BadRange, Span};
use crate::transport::framing::Frame;

const LINE: usize = 64;
const MARK: usize = size_of::<u64>();
const HEADER: usize = size_of::<Frame>();
/// A body up to this size shares the header's cache line. A longer one starts on the next.
pub(crate) const SHORT_BODY: usize = LINE - MARK - HEADER;

impl Frame {
    /// The room that the frame takes in a ring.
    #[inline(always)]
    pub fn footprint(&self) -> usize {
        if self.body_at() < LINE {
            return LINE;
        }
        // Reading a long body triggers the CPU's prefetchers. The gap keeps them from taking the
        // next frame's cache lines away from the writer.
        let body = self.body_bytes as usize;
        let gap = if is_worth_trading(body) { (body / 2).min(PAGE) } else { 0 };
        self.bytes() + gap.next_multiple_of(LINE)
    }

    #[inline(always)]
    fn bytes(&self) -> usize {
        (self.body_at() + self.body_bytes as usize).next_multiple_of(LINE)
    }

    #[inline(always)]
    fn body_at(&self) -> usize {
        if self.body_bytes as usize <= SHORT_BODY { MARK + HEADER } else { LINE }
    }
}

/// What an eager message counts against its budget: the room that its frame takes in a ring.
#[inline(always)]
pub(crate) fn footprint(bytes: usize) -> usize {
    Frame { body_bytes: bytes as u32, ..Frame::default() }.footprint()
}

/// A frame's body, which may wrap around the end of the ring.
#[derive(Clone, Copy)]
struct Body<'a>([Span<'a>; 2]);

impl<'a> Body<'a> {
    #[inline(always)]
    fn of(ring: Ring<'a>, position: u64, frame: &Frame) -> Result<Self, BadRange> {
        let (at, len) = (ring.offset(position + frame.body_at() as u64), frame.body_bytes as usize);
        if frame.body_at() < LINE {
            return Ok(Self([ring.bytes.part(at, len)?, Span::EMPTY]));
        }
        let first = len.min(ring.bytes.len() - at);
        Ok(Self([ring.bytes.part(at, first)?, ring.bytes.part(0, len - first)?]))
    }

    /// Copies the body out, and may overwrite it in the ring.
    #[inline(always)]
    fn copy_to(self, to: Span<'_>) -> Result<(), BadRange> {
        let ([first, second], trades) = (self.0, is_worth_trading(to.len()));
        if second.len() == 0 && !trades {
            return first.copy_to(to);
        }
        if to.len() != first.len() + second.len() {
            return Err(BadRange);
        }
        first.copy_out_of_slot(to.part(0, first.len())?, trades)?;
        second.copy_out_of_slot(to.part(first.len(), second.len())?, trades)
    }

    #[inline(always)]
    fn copy_from(self, from: Span<'_>) -> Result<(), BadRange> {
        let ([first, second], trades) = (self.0, is_worth_trading(from.len()));
        if second.len() == 0 && !trades {
            return from.copy_to(first);
        }
        from.part(0, first.len())?.copy_into_slot(first, trades)?;
        from.part(first.len(), second.len())?.copy_into_slot(second, trades)
    }
}

/// A view of one ring's shared memory, and of the reader's count of bytes read.
#[derive(Clone, Copy)]
pub(crate) struct Ring<'a> {
    pub(crate) bytes: Span<'a>,
    /// The same memory, for the marks.
    pub(crate) words: &'a [Flag],
    pub(crate) read: &'a Flag,
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn between(
        mailboxes: &'a [Mailbox],
        channel_kind: ChannelKind,
        from: usize,
        to: usize,
    ) -> Self {
        let (bytes, words) = mailboxes[from].ring_to(channel_kind, to);
        let read = mailboxes[to].read_from(channel_kind, from);
        Self { bytes, words, read }
    }

    /// Where the byte with this count lies. The length of a ring is a power of two.
    #[inline(always)]
    fn offset(self, count: u64) -> usize {
        count as usize & (self.bytes.len() - 1)
    }

    #[inline(always)]
    fn mark(self, position: u64) -> &'a Flag {
        &self.words[self.offset(position) / MARK]
    }

    #[inline(always)]
    fn is_marked(self, position: u64) -> bool {
        self.mark(position).get() == position + 1
    }

    #[inline(always)]
    fn header(self, position: u64) -> Result<Span<'a>, BadRange> {
        self.bytes.part(self.offset(position) + MARK, HEADER)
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
    #[inline(always)]
    pub fn is_read(&mut self, ring: Ring<'_>, position: u64) -> bool {
        if self.read < position {
            self.read = ring.read.get();
        }
        self.read >= position
    }

    #[inline(always)]
    pub fn has_room(&mut self, ring: Ring<'_>, frame: &Frame) -> bool {
        let end = self.written + frame.footprint() as u64;
        self.is_read(ring, end.saturating_sub(ring.bytes.len() as u64))
    }

    /// Prefetches the next frame's cache lines for writing, except the one that the reader polls.
    #[inline(always)]
    pub fn prepare(&mut self, ring: Ring<'_>, frame: &Frame) {
        if !self.has_room(ring, frame) {
            return;
        }
        let end = ring.offset(self.written + frame.footprint() as u64);
        ring.bytes.part(end, MARK).into_iter().for_each(Span::prefetch);
        if let (LINE, Ok(Body(parts))) = (frame.body_at(), Body::of(ring, self.written, frame)) {
            let trades = is_worth_trading(frame.body_bytes as usize);
            parts.into_iter().for_each(if trades {
                Span::take_cache_lines
            } else {
                Span::prefetch_for_writing
            });
        }
    }

    /// Returns false if there is no room for now.
    #[inline(always)]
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
        let (start, end) = (self.written, self.written + frame.footprint() as u64);
        // Bytes left from an older body could look like the next frame's mark.
        if ring.is_marked(end) {
            ring.mark(end).raise(0);
        }
        Body::of(ring, start, &frame)?.copy_from(body)?;
        Span::of(&[frame]).copy_to(ring.header(start)?)?;
        ring.mark(start).raise(start + 1);
        self.written = end;
        Ok(true)
    }
}

#[derive(Default)]
pub(crate) struct Reader {
    read: u64,
}

impl Reader {
    /// The oldest frame. It keeps its room until `take`.
    #[inline(always)]
    pub fn peek(&self, ring: Ring<'_>) -> Result<Option<Frame>, BadRange> {
        if !ring.is_marked(self.read) {
            return Ok(None);
        }
        let mut frame = [Frame::default()];
        ring.header(self.read)?.copy_to(Span::of_mut(&mut frame))?;
        let [frame] = frame;
        (frame.footprint() <= ring.bytes.len()).then_some(Some(frame)).ok_or(BadRange)
    }

    /// Takes the body of the frame that `peek` has shown, and frees its room.
    #[inline(always)]
    pub fn take(&mut self, ring: Ring<'_>, frame: &Frame, to: Span<'_>) -> Result<(), BadRange> {
        self.copy_body(ring, frame, to).map(|()| self.release(ring, frame))
    }

    /// The first half of `take`. A body can be copied only once.
    #[inline(always)]
    pub fn copy_body(&self, ring: Ring<'_>, frame: &Frame, to: Span<'_>) -> Result<(), BadRange> {
        Body::of(ring, self.read, frame)?.copy_to(to)
    }

    /// The second half of `take`.
    #[inline(always)]
    pub fn release(&mut self, ring: Ring<'_>, frame: &Frame) {
        self.read += frame.footprint() as u64;
        ring.read.raise(self.read);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::sys::memory::Segment;

    const RING_BYTES: usize = 16 << 10;

    /// Each word is the mark that a frame would have in its place, one lap later.
    fn forged_body(position: u64, words: usize) -> Vec<u64> {
        let frame = Frame { body_bytes: (words * MARK) as u32, ..Frame::default() };
        let start = position + (RING_BYTES + frame.body_at()) as u64;
        (start..).step_by(MARK).map(|place| place + 1).take(words).collect()
    }

    #[test]
    fn an_old_body_is_never_taken_for_a_frame() {
        let (memory, read) = (Segment::create("test", RING_BYTES).unwrap().0, Flag::default());
        let (bytes, words) = (Span::of_segment(&memory), memory.get_many(0, RING_BYTES / MARK));
        let ring = Ring { bytes, words, read: &read };
        let (mut writer, mut reader) = (Writer::default(), Reader::default());
        let (random, mut unread) = (&mut fastrand::Rng::with_seed(1), VecDeque::new());
        for _ in 0..20_000 {
            if random.bool() {
                let body = forged_body(writer.position(), random.usize(..512) >> random.u32(..9));
                if writer.write(ring, Frame::default(), Span::of(&body)).unwrap() {
                    unread.push_back(body);
                }
            } else if let Some(frame) = reader.peek(ring).unwrap() {
                let mut body = vec![0u64; frame.body_bytes as usize / MARK];
                reader.take(ring, &frame, Span::of_mut(&mut body)).unwrap();
                assert_eq!(Some(body), unread.pop_front());
            } else {
                assert!(unread.is_empty());
            }
        }
    }
}
