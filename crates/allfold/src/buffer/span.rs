//! Bytes that the engine may copy and fold. Peers may change them at any time, so no reference to
//! them is ever formed.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

use super::layout::Layout;
use crate::element::Element;
use crate::reduce::{self, Fold};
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

    const fn flat(base: *mut u8, len: usize, is_writable: bool) -> Self {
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

    /// Copies this span to `out`, and then `next`, which may be shorter, to its start. No two of
    /// them may overlap.
    pub fn refill(self, out: Span<'_>, next: Span<'_>) -> Result<(), BadRange> {
        let is_fit =
            self.is_writable && out.is_writable && self.len == out.len && self.len == next.len;
        match (self.address(), out.address(), next.address()) {
            // SAFETY: all are valid for `len` bytes, and the two that are written may be.
            (Some(slot), Some(out), Some(next)) if is_fit => unsafe {
                reduce::refill(slot, out, next, self.len)
            },
            _ => {
                self.copy_to(out)?;
                next.copy_to(self.part(0, next.len)?)?;
            }
        }
        Ok(())
    }

    /// Whether the first byte of `other` is ours too. Between spans that are either the same bytes
    /// or disjoint, that tells which.
    #[cold]
    fn starts_with(self, other: Span<'_>) -> bool {
        let first_byte = |span: Span<'_>| {
            let mut address = ptr::null_mut();
            Span { len: 1, ..span }.for_each_run(|run, _, _| address = run);
            address
        };
        first_byte(self) == first_byte(other)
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

pub(crate) const FEW_SOURCES: usize = 64;

/// A fold of contiguous spans that needs no [`Folder`], and takes no factors.
#[inline(always)]
pub(crate) fn fold_few<'a>(
    fold: Fold,
    count: usize,
    source: impl Fn(usize) -> Result<Span<'a>, BadRange>,
    dest: Span<'_>,
) -> Result<(), BadRange> {
    static ONES: [f64; FEW_SOURCES] = [1.0; FEW_SOURCES];
    let address = |span: Span<'_>| span.address().filter(|_| span.len == dest.len).ok_or(BadRange);
    if !dest.is_writable || !(1..=FEW_SOURCES).contains(&count) {
        return Err(BadRange);
    }
    let mut sources = [MaybeUninit::<*const u8>::uninit(); FEW_SOURCES];
    for (index, place) in sources[..count].iter_mut().enumerate() {
        place.write(address(source(index)?)?);
    }
    // SAFETY: the first `count` pointers were just written. Each came from a live span as long as
    // `dest`, which may be written.
    unsafe {
        let sources = std::slice::from_raw_parts(sources.as_ptr().cast(), count);
        fold.run(sources, &ONES[..count], &[address(dest)?], dest.len);
    }
    Ok(())
}

/// Room for the operands of one fold, so that folding allocates nothing.
pub(crate) struct Folder {
    sources: Vec<*const u8>,
    dests: Vec<*mut u8>,
    /// One for each rank. Read only by a pre-multiplied sum.
    pub factors: Vec<f64>,
}

// SAFETY: the pointers are used only while a `Folding` borrows the memory behind them.
unsafe impl Send for Folder {}

impl Folder {
    pub fn new(ranks: usize) -> Self {
        Self {
            sources: Vec::with_capacity(ranks),
            dests: Vec::with_capacity(ranks),
            factors: vec![1.0; ranks],
        }
    }

    /// Starts a fold of `len` bytes from each rank.
    #[inline]
    pub fn begin<'a>(&'a mut self, len: usize) -> Folding<'a> {
        self.sources.clear();
        self.dests.clear();
        Folding { folder: self, len, strided_source: None, strided_dest: None }
    }
}

/// One fold being put together. A dest is either the same bytes as a source, or disjoint from all.
/// One source and one dest may be strided: the calling rank's own.
pub(crate) struct Folding<'a> {
    folder: &'a mut Folder,
    len: usize,
    strided_source: Option<(usize, Span<'a>)>,
    strided_dest: Option<(usize, Span<'a>)>,
}

impl<'a> Folding<'a> {
    /// Adds the next rank's input.
    #[inline]
    pub fn source(&mut self, span: Span<'a>) -> Result<(), BadRange> {
        let index = self.folder.sources.len();
        let address = Self::admit(span, self.len, index, &mut self.strided_source)?;
        self.folder.sources.push(address);
        Ok(())
    }

    #[inline]
    pub fn dest(&mut self, span: Span<'a>) -> Result<(), BadRange> {
        if !span.is_writable {
            return Err(BadRange);
        }
        let index = self.folder.dests.len();
        let address = Self::admit(span, self.len, index, &mut self.strided_dest)?;
        self.folder.dests.push(address);
        Ok(())
    }

    #[inline]
    fn admit(
        span: Span<'a>,
        len: usize,
        index: usize,
        strided: &mut Option<(usize, Span<'a>)>,
    ) -> Result<*mut u8, BadRange> {
        match span.address() {
            _ if span.len != len => Err(BadRange),
            Some(address) => Ok(address),
            None if strided.replace((index, span)).is_none() => Ok(ptr::null_mut()),
            None => Err(BadRange),
        }
    }

    #[inline]
    pub fn run(self, fold: Fold) -> Result<(), BadRange> {
        let folder = &*self.folder;
        if folder.sources.len() != folder.factors.len() || folder.dests.is_empty() {
            return Err(BadRange);
        }
        if self.strided_source.is_some() || self.strided_dest.is_some() {
            return self.run_in_chunks(fold);
        }
        // SAFETY: every pointer came from a live span of `len` bytes, writable if it is a dest.
        unsafe { fold.run(&folder.sources, &folder.factors, &folder.dests, self.len) };
        Ok(())
    }

    /// Passes the strided operands through a small buffer on the stack.
    #[inline(never)]
    fn run_in_chunks(self, fold: Fold) -> Result<(), BadRange> {
        const CHUNK: usize = 4096;
        let mut space = MaybeUninit::<[u8; CHUNK]>::uninit();
        let space = space.as_mut_ptr().cast::<u8>();
        let Folder { sources, dests, factors } = self.folder;
        for start in (0..self.len).step_by(CHUNK) {
            let len = CHUNK.min(self.len - start);
            let bounce = Span::flat(space, len, true);
            if let Some((index, span)) = self.strided_source {
                span.part(start, len)?.copy_to(bounce)?;
                sources[index] = space;
            }
            if let Some((index, _)) = self.strided_dest {
                dests[index] = space;
            }
            // SAFETY: each pointer is `space`, or `start` bytes into a live span of `self.len`.
            unsafe { fold.run(sources, factors, dests, len) };
            if let Some((_, span)) = self.strided_dest {
                bounce.copy_to(span.part(start, len)?)?;
            }
            sources.iter_mut().for_each(|p| *p = p.wrapping_add(len));
            dests.iter_mut().for_each(|p| *p = p.wrapping_add(len));
        }
        Ok(())
    }
}
