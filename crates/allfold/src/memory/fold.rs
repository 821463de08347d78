//! Runs folds on spans, after checking what the kernels need: lengths, counts and writability.
//!
//! A dest should be either the same bytes as a source, or disjoint from all. Any other overlap is
//! memory-safe, but gives an unspecified result.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

use allfold_kernels::{Fold, FoldStage, MAX_SOURCES, Reduction, StageRunner};
use allfold_proto::shm::tuning::LEAST_TREE_RANKS;

use super::span::{BadRange, Span};

const SMALL_FOLD_SOURCES: usize = LEAST_TREE_RANKS;

/// A fold of a few contiguous spans, put together on the stack. It takes no factors.
pub(crate) struct SmallFold<'a> {
    sources: [MaybeUninit<*const u8>; SMALL_FOLD_SOURCES],
    dests: [MaybeUninit<*mut u8>; SMALL_FOLD_SOURCES],
    /// How many of each are set.
    counts: [usize; 2],
    len: usize,
    memory: PhantomData<Span<'a>>,
}

impl<'a> SmallFold<'a> {
    #[inline(always)]
    pub fn new(len: usize) -> Self {
        let (sources, dests) =
            ([const { MaybeUninit::uninit() }; _], [const { MaybeUninit::uninit() }; _]);
        Self { sources, dests, counts: [0; 2], len, memory: PhantomData }
    }

    #[inline(always)]
    fn address(&self, span: Span<'a>) -> Result<*mut u8, BadRange> {
        span.narrowed().address().filter(|_| span.len() == self.len).ok_or(BadRange)
    }

    /// Adds the next rank's input.
    #[inline(always)]
    pub fn source(&mut self, span: Span<'a>) -> Result<(), BadRange> {
        let address = self.address(span)?;
        self.sources.get_mut(self.counts[0]).ok_or(BadRange)?.write(address);
        self.counts[0] += 1;
        Ok(())
    }

    /// A dest is either the same bytes as a source, or disjoint from all.
    #[inline(always)]
    pub fn dest(&mut self, span: Span<'a>) -> Result<(), BadRange> {
        let address = self.address(span)?;
        let place = self.dests.get_mut(self.counts[1]).filter(|_| span.is_writable());
        place.ok_or(BadRange)?.write(address);
        self.counts[1] += 1;
        Ok(())
    }

    #[inline(always)]
    pub fn run(&self, fold: Fold) -> Result<(), BadRange> {
        static ONES: [f64; SMALL_FOLD_SOURCES] = [1.0; SMALL_FOLD_SOURCES];
        let [sources, dests] = self.counts;
        let factors = ONES.get(..sources).filter(|_| sources > 0).ok_or(BadRange)?;
        // SAFETY: that many pointers are set. Each came from a live span of `len` bytes, which may
        // be written if it is a dest.
        unsafe {
            let sources = std::slice::from_raw_parts(self.sources.as_ptr().cast(), sources);
            let dests = std::slice::from_raw_parts(self.dests.as_ptr().cast(), dests);
            fold.run(sources, factors, dests, self.len);
        }
        Ok(())
    }
}

/// Holds the operand lists of one fold at a time, so that folding allocates nothing.
pub(crate) struct FoldScratch {
    sources: Vec<*const u8>,
    dests: Vec<*mut u8>,
    /// One for each rank. Read only by a pre-multiplied sum.
    pub factors: Vec<f64>,
}

// SAFETY: the pointers are used only while a `FoldBuilder` borrows the memory behind them.
unsafe impl Send for FoldScratch {}

impl FoldScratch {
    pub fn new(ranks: usize) -> Self {
        Self {
            sources: Vec::with_capacity(ranks),
            dests: Vec::with_capacity(ranks),
            factors: vec![1.0; ranks],
        }
    }

    /// Starts a fold of `len` bytes from each rank.
    #[inline]
    pub fn begin<'a>(&'a mut self, len: usize) -> FoldBuilder<'a> {
        self.sources.clear();
        self.dests.clear();
        FoldBuilder { fold_scratch: self, len, strided_source: None, strided_dest: None }
    }
}

/// Collects the operands of one fold, and runs it. One source and one dest may be strided: the
/// calling rank's own.
pub(crate) struct FoldBuilder<'a> {
    fold_scratch: &'a mut FoldScratch,
    len: usize,
    strided_source: Option<(usize, Span<'a>)>,
    strided_dest: Option<(usize, Span<'a>)>,
}

impl<'a> FoldBuilder<'a> {
    /// Adds the next rank's input.
    #[inline]
    pub fn source(&mut self, span: Span<'a>) -> Result<(), BadRange> {
        let index = self.fold_scratch.sources.len();
        let address = Self::admit(span, self.len, index, &mut self.strided_source)?;
        self.fold_scratch.sources.push(address);
        Ok(())
    }

    #[inline]
    pub fn dest(&mut self, span: Span<'a>) -> Result<(), BadRange> {
        if !span.is_writable() {
            return Err(BadRange);
        }
        let index = self.fold_scratch.dests.len();
        let address = Self::admit(span, self.len, index, &mut self.strided_dest)?;
        self.fold_scratch.dests.push(address);
        Ok(())
    }

    #[inline]
    fn admit(
        span: Span<'a>,
        len: usize,
        index: usize,
        strided: &mut Option<(usize, Span<'a>)>,
    ) -> Result<*mut u8, BadRange> {
        match span.narrowed().address() {
            _ if span.len() != len => Err(BadRange),
            Some(address) => Ok(address),
            None if strided.replace((index, span)).is_none() => Ok(ptr::null_mut()),
            None => Err(BadRange),
        }
    }

    #[inline]
    pub fn run(self, fold: Fold) -> Result<(), BadRange> {
        let fold_scratch = &*self.fold_scratch;
        let count = fold_scratch.sources.len();
        let is_complete = count == fold_scratch.factors.len() && !fold_scratch.dests.is_empty();
        if !is_complete || !(1..=MAX_SOURCES).contains(&count) {
            return Err(BadRange);
        }
        if self.strided_source.is_some() || self.strided_dest.is_some() {
            return self.run_in_chunks(fold);
        }
        // SAFETY: every pointer came from a live span of `len` bytes, writable if it is a dest.
        unsafe {
            fold.run(&fold_scratch.sources, &fold_scratch.factors, &fold_scratch.dests, self.len)
        };
        Ok(())
    }

    /// Passes the strided operands through a small buffer on the stack.
    #[inline(never)]
    fn run_in_chunks(self, fold: Fold) -> Result<(), BadRange> {
        const CHUNK: usize = 4096;
        let mut space = MaybeUninit::<[u8; CHUNK]>::uninit();
        let space = space.as_mut_ptr().cast::<u8>();
        let FoldScratch { sources, dests, factors } = self.fold_scratch;
        for start in (0..self.len).step_by(CHUNK) {
            let len = CHUNK.min(self.len - start);
            // SAFETY: `space` has room for a chunk, and is written before it is read.
            let bounce = unsafe { Span::flat(space, len, true) };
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

/// Runs the stages of a reduction across hosts, and keeps their scratch memory between calls.
#[derive(Default)]
pub(crate) struct StageScratch {
    runner: StageRunner,
    sources: Vec<*const u8>,
}

// SAFETY: the pointers are used only within `run`.
unsafe impl Send for StageScratch {}

impl StageScratch {
    /// It allocates nothing for a stage with up to this many sources.
    pub fn with_capacity(sources: usize) -> Self {
        Self { runner: StageRunner::with_capacity(sources), sources: Vec::with_capacity(sources) }
    }

    /// The dest is either the same bytes as a source, or disjoint from all. It and one source may
    /// be strided, and then pass through small buffers on the stack.
    pub fn run<'a>(
        &mut self,
        (call, stage): (Reduction, FoldStage),
        host_sizes: &[usize],
        sources: impl Iterator<Item = Result<Span<'a>, BadRange>> + Clone,
        dest: Span<'_>,
    ) -> Result<(), BadRange> {
        // In bytes of plain elements. No encoding takes more than twice as much.
        const CHUNK: usize = 2048;
        let mut space = MaybeUninit::<[u8; 4 * CHUNK]>::uninit();
        let space = space.as_mut_ptr().cast::<u8>();
        // SAFETY: these are the two halves of `space`, and each is written before it is read.
        let [source_bounce, dest_bounce] =
            [0, 2 * CHUNK].map(|at| unsafe { Span::flat(space.add(at), 2 * CHUNK, true) });
        let (sources, dest) = (sources.map(|it| it.map(Span::narrowed)), dest.narrowed());
        let bytes = stage.from.plain_bytes(sources.clone().next().ok_or(BadRange)??.len());
        let strided = sources.clone().flatten().filter(|span| !span.is_contiguous()).count();
        if strided > 1 || !dest.is_writable() || dest.len() != stage.to.bytes_for(bytes) {
            return Err(BadRange);
        }
        let step = if strided == 0 && dest.is_contiguous() { bytes.max(1) } else { CHUNK };
        for start in (0..bytes).step_by(step) {
            let len = step.min(bytes - start);
            self.sources.clear();
            for source in sources.clone() {
                let source =
                    source?.part(stage.from.bytes_for(start), stage.from.bytes_for(len))?;
                if !source.is_contiguous() {
                    source.copy_to(source_bounce.part(0, source.len())?)?;
                }
                self.sources.push(source.address().unwrap_or(space));
            }
            let to = dest.part(stage.to.bytes_for(start), stage.to.bytes_for(len))?;
            let result = if to.is_contiguous() { to } else { dest_bounce.part(0, to.len())? };
            let address = result.address().ok_or(BadRange)?;
            // SAFETY: each source and the dest are as long as their encodings make `len`, in a live
            // span or in their half of `space`.
            unsafe { self.runner.run((call, stage), host_sizes, &self.sources, address, len) }
                .ok_or(BadRange)?;
            if !to.is_contiguous() {
                result.copy_to(to)?;
            }
        }
        Ok(())
    }
}
