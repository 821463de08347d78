//! Bytes that the engine may copy and fold. Peers may change them at any time, so no reference to
//! them is ever formed.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;

use allfold_kernels as reduce;

use super::layout::Layout;
use crate::element::Element;
use crate::sys::memory::Segment;

/// A range was out of bounds, or not writable. Only a peer's bad bytes can cause it.
#[derive(Debug)]
pub(crate) struct BadRange;

/// A checked window on a slice, a borrow or a segment, indexed by logical byte.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    /// With a layout, the start of the storage; without, logical byte zero of the whole.
    base: *mut u8,
    layout: Option<&'a Layout>,
    start: usize,
    len: usize,
    is_writable: bool,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> Span<'a> {
    pub const EMPTY: Self = Self::flat(ptr::dangling_mut(), 0, true);

    #[inline]
    pub(super) const fn flat(base: *mut u8, len: usize, is_writable: bool) -> Self {
        Self { base, layout: None, start: 0, len, is_writable, memory: PhantomData }
    }

    #[inline]
    pub fn of<T: Element>(values: &'a [T]) -> Self {
        Self::flat(values.as_ptr().cast_mut().cast(), size_of_val(values), false)
    }

    /// Whoever writes foreign bytes over `bool`s must call [`Self::make_bools_valid`] afterwards.
    #[inline]
    pub fn of_mut<T: Element>(values: &'a mut [T]) -> Self {
        let len = size_of_val(values);
        Self::flat(values.as_mut_ptr().cast(), len, true)
    }

    #[inline]
    pub fn of_segment(segment: &'a Segment) -> Self {
        Self::flat(segment.start().as_ptr(), segment.len(), true)
    }

    /// # Safety
    /// For `'a`, the bytes that `layout` picks from `storage` must be valid, and no reference that
    /// conflicts with this access may be used.
    pub(super) unsafe fn of_layout(
        storage: *mut u8,
        layout: &'a Layout,
        is_writable: bool,
    ) -> Self {
        let mut span = Self::flat(storage, layout.bytes(), is_writable);
        match layout.is_contiguous() {
            true => span.base = span.base.wrapping_add(layout.offset()),
            false => span.layout = Some(layout),
        }
        span
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn part(self, start: usize, len: usize) -> Result<Self, BadRange> {
        if start > self.len || len > self.len - start {
            return Err(BadRange);
        }
        let start = self.start + start;
        Ok(Self { start, len, ..self })
    }

    #[inline]
    pub fn is_contiguous(self) -> bool {
        self.layout.is_none()
    }

    #[inline]
    pub(super) fn is_writable(self) -> bool {
        self.is_writable
    }

    /// Whether these are the same bytes, given that they are either that or disjoint.
    pub fn is_same_as(self, other: Span<'_>) -> bool {
        self.len == other.len && self.len > 0 && self.starts_with(other)
    }

    pub fn place_in_page(self) -> usize {
        self.base.addr().wrapping_add(self.start) % 4096
    }

    /// Starts to take these cache lines from other cores, ahead of writing them.
    #[inline(always)]
    pub fn claim(self) {
        let start = self.base.wrapping_add(self.start);
        for at in (0..self.len).step_by(64) {
            crate::sys::cpu::prefetch_for_writing(start.wrapping_add(at));
        }
    }

    /// Takes these cache lines from other cores by writing to them, which spoils the bytes.
    pub fn seize(self) {
        if let Some(start) = self.address().filter(|_| self.is_writable) {
            // SAFETY: each byte lies in this span, which may be written.
            (0..self.len).step_by(64).for_each(|at| unsafe { start.add(at).write_volatile(0) });
        }
    }

    /// Starts to fetch the first cache line, ahead of reading it.
    #[inline(always)]
    pub fn expect(self) {
        crate::sys::cpu::prefetch(self.base.wrapping_add(self.start));
    }

    /// Where the bytes start, if they are adjacent.
    #[inline]
    pub(super) fn address(self) -> Option<*mut u8> {
        let address = self.base.wrapping_add(self.start);
        self.layout.is_none().then_some(address)
    }

    fn for_each_run(self, mut visit: impl FnMut(*mut u8, usize, usize)) {
        match self.layout {
            None => visit(self.base.wrapping_add(self.start), 0, self.len),
            Some(layout) => layout.for_each_run(self.start, self.len, |offset, done, len| {
                visit(self.base.wrapping_add(offset), done, len);
            }),
        }
    }

    /// The spans must be equally long, and either the same bytes or disjoint.
    #[inline(always)]
    pub fn copy_to(self, to: Span<'_>) -> Result<(), BadRange> {
        if self.len != to.len {
            return Err(BadRange);
        }
        if !to.is_writable && to.len > 0 {
            return if self.starts_with(to) { Ok(()) } else { Err(BadRange) };
        }
        match (self.address(), to.address()) {
            (Some(from), Some(to)) if from == to => {}
            // SAFETY: both are valid for `len` bytes, and `to` may be written.
            (Some(from), Some(to)) => unsafe { reduce::copy(from, to, self.len) },
            _ => self.copy_runs_to(to)?,
        }
        Ok(())
    }

    /// Copies all but `hole` to the same offsets in `to`, which may be longer.
    #[inline(always)]
    pub fn copy_around(
        self,
        hole: Range<usize>,
        to: Span<'_>,
        trades: bool,
    ) -> Result<(), BadRange> {
        let rest = self.len.saturating_sub(hole.end);
        if hole.start > 0 {
            self.part(0, hole.start)?.give_to(to.part(0, hole.start)?, trades)?;
        }
        self.part(hole.end, rest)?.give_to(to.part(hole.end, rest)?, trades)
    }

    /// A copy into a slot: a [`trade`](Self::trade) if its reader `trades` too.
    #[inline(always)]
    pub fn give_to(self, slot: Span<'_>, trades: bool) -> Result<(), BadRange> {
        if trades { slot.trade(Span::EMPTY, self) } else { self.copy_to(slot) }
    }

    /// The same for a copy out of this slot.
    #[inline(always)]
    pub fn take_to(self, out: Span<'_>, trades: bool) -> Result<(), BadRange> {
        if trades { self.trade(out, Span::EMPTY) } else { self.copy_to(out) }
    }

    /// A [`trade`](Self::trade) that only takes, into part of an output of `whole_bytes`.
    pub fn deliver_to(self, out: Span<'_>, whole_bytes: usize) -> Result<(), BadRange> {
        let streams = whole_bytes >= reduce::STREAMED_BYTES && self.is_writable && out.is_writable;
        match (self.address(), out.address()) {
            (Some(slot), Some(to)) if streams && out.len <= self.len => {
                // SAFETY: both are valid for this length, and may be written.
                unsafe { reduce::stream(slot, (to, out.len)) };
                Ok(())
            }
            _ => self.trade(out, Span::EMPTY),
        }
    }

    /// For a slot that this rank and one other take turns to use: copies its start to `out`, and
    /// then `next` to its start. Either may be empty, and no two may overlap. It spoils what it took.
    pub fn trade(self, out: Span<'_>, next: Span<'_>) -> Result<(), BadRange> {
        let (taken, given) = (self.part(0, out.len)?, self.part(0, next.len)?);
        match (self.address(), out.address(), next.address()) {
            // SAFETY: all are valid for these lengths, and the two that are written may be.
            (Some(slot), Some(to), Some(from)) if self.is_writable && out.is_writable => unsafe {
                reduce::trade(slot, (to, out.len), (from, next.len))
            },
            _ => {
                taken.copy_to(out)?;
                next.copy_to(given)?;
            }
        }
        Ok(())
    }

    /// Whether the first byte of `other` is ours too. Between spans that are either the same bytes
    /// or disjoint, that tells which.
    #[cold]
    fn starts_with(self, other: Span<'_>) -> bool {
        self.first_byte() == other.first_byte()
    }

    pub(super) fn first_byte(self) -> *mut u8 {
        let mut address = ptr::null_mut();
        Span { len: 1, ..self }.for_each_run(|run, _, _| address = run);
        address
    }

    /// Unless the bytes are adjacent: the storage, its layout, and the logical byte that is our first.
    pub(super) fn strided(self) -> Option<(*mut u8, &'a Layout, usize)> {
        Some((self.base, self.layout?, self.start))
    }

    fn copy_runs_to(self, to: Span<'_>) -> Result<(), BadRange> {
        let mut outcome = Ok(());
        match (self.address(), to.address()) {
            // SAFETY: each run lies in `self`, and the runs' lengths add up to that of `to`.
            (_, Some(to)) => self.for_each_run(|run, done, len| unsafe {
                ptr::copy(run, to.add(done), len);
            }),
            // SAFETY: likewise, the other way round.
            (Some(from), _) => to.for_each_run(|run, done, len| unsafe {
                ptr::copy(from.add(done), run, len);
            }),
            (None, None) => self.for_each_run(|run, done, len| {
                let run = Span::flat(run, len, false);
                if let Err(bad) = to.part(done, len).and_then(|to| run.copy_runs_to(to)) {
                    outcome = Err(bad);
                }
            }),
        }
        outcome
    }

    /// Writes as much of `word` as fits, and zeroes after it.
    pub fn fill(self, word: u64) -> Result<(), BadRange> {
        if !self.is_writable {
            return Err(BadRange);
        }
        // SAFETY: each run lies in this span, which may be written.
        self.for_each_run(|run, _, len| unsafe { run.write_bytes(0, len) });
        let len = self.len.min(size_of_val(&word));
        Span::of(&[word]).part(0, len)?.copy_to(self.part(0, len)?)
    }

    /// Turns every byte above one into one, since any other is not a Rust `bool`.
    pub fn make_bools_valid(self) {
        if !self.is_writable {
            return;
        }
        // SAFETY: each run lies in this span, which may be written.
        self.for_each_run(|run, _, len| unsafe {
            if (0..len).fold(0, |all, index| all | run.add(index).read()) > 1 {
                (0..len).for_each(|index| run.add(index).write(run.add(index).read().min(1)));
            }
        });
    }
}
