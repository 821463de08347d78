//! Folds of spans: the checks between the engine and the kernels.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

use allfold_kernels::{Fold, Reduction, Stage, Stager};

use super::span::{BadRange, Span};

pub(crate) const FEW_SOURCES: usize = 64;

/// A fold of a few contiguous spans, put together on the stack. It takes no factors.
pub(crate) struct FewFolding<'a> {
    sources: [MaybeUninit<*const u8>; FEW_SOURCES],
    dests: [MaybeUninit<*mut u8>; FEW_SOURCES],
    /// How many of each are set.
    counts: [usize; 2],
    len: usize,
    memory: PhantomData<Span<'a>>,
}

impl<'a> FewFolding<'a> {
    #[inline(always)]
    pub fn new(len: usize) -> Self {
        let (sources, dests) =
            ([const { MaybeUninit::uninit() }; _], [const { MaybeUninit::uninit() }; _]);
        Self { sources, dests, counts: [0; 2], len, memory: PhantomData }
    }

    #[inline(always)]
    fn address(&self, span: Span<'a>) -> Result<*mut u8, BadRange> {
        span.address().filter(|_| span.len() == self.len).ok_or(BadRange)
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
        static ONES: [f64; FEW_SOURCES] = [1.0; FEW_SOURCES];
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
        if !span.is_writable() {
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
            _ if span.len() != len => Err(BadRange),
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

/// Room for the folds of a reduction across hosts.
#[derive(Default)]
pub(crate) struct StageFolder {
    stager: Stager,
    sources: Vec<*const u8>,
}

// SAFETY: the pointers are used only within `run`.
unsafe impl Send for StageFolder {}

impl StageFolder {
    /// The dest is either the same bytes as a source, or disjoint from all. It and one source may
    /// be strided, and then pass through small buffers on the stack.
    pub fn run<'a>(
        &mut self,
        (call, stage): (Reduction, Stage),
        host_sizes: &[usize],
        sources: impl Iterator<Item = Result<Span<'a>, BadRange>> + Clone,
        dest: Span<'_>,
    ) -> Result<(), BadRange> {
        // Of plain elements. No encoding takes more than twice as much.
        const CHUNK: usize = 2048;
        let mut space = MaybeUninit::<[u8; 4 * CHUNK]>::uninit();
        let space = space.as_mut_ptr().cast::<u8>();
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
                    source.copy_to(Span::flat(space, source.len(), true))?;
                }
                self.sources.push(source.address().unwrap_or(space));
            }
            let to = dest.part(stage.to.bytes_for(start), stage.to.bytes_for(len))?;
            let address = to.address().unwrap_or(space.wrapping_add(2 * CHUNK));
            // SAFETY: each source and the dest are as long as their encodings make `len`, in a live
            // span or in their half of `space`.
            unsafe { self.stager.run((call, stage), host_sizes, &self.sources, address, len) }
                .ok_or(BadRange)?;
            if !to.is_contiguous() {
                Span::flat(address, to.len(), false).copy_to(to)?;
            }
        }
        Ok(())
    }
}
