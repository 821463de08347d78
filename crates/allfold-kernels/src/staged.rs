//! Splits a reduction across hosts into *stages*: one fold for each level of a tree over the hosts.
//!
//! Half floats round twice: each host's result to the type's precision, in an [`Encoding`] that
//! keeps its range, and the final result to the type. Between the two they are f32.
//!
//! For an average, a host's result is the mean of its ranks, and the next level weighs each mean by
//! its host's size. Equal values then stay as they are, which a rounded sum of three would not.

use std::ops::Range;
use std::sync::LazyLock;

use half::bf16;

use crate::encoding::{AreBelow, Codec, Encoding, read_unscaled, write_unscaled};
use crate::fold::Fold;
use crate::kernel::{FoldArgs, MAX_SOURCES};
use crate::level::Level;
use crate::rule::float::scale_for;
use crate::{DType, Op, float_mode};

/// Says which stages a type and an op need, and how the partial results between them are encoded.
#[derive(Clone, Copy)]
pub struct StagedReduction {
    /// The encoding of a host's result.
    of_host: Encoding,
    /// The encoding of every other partial result.
    unrounded: Encoding,
    has_factor: bool,
    is_average: bool,
}

/// One stage: how its fold decodes and weighs the sources, and how it encodes the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FoldStage {
    pub from: Encoding,
    pub to: Encoding,
    weights: Weights,
    /// Whether this is the last stage of an average.
    divides: bool,
}

/// What a fold multiplies its sources by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Weights {
    #[default]
    None,
    /// The factor in this rank's call.
    Factor,
    /// The result is the mean of the sources.
    Mean,
    /// The sources are the means of the hosts from this one on.
    HostSizes { first_host: usize },
}

impl StagedReduction {
    /// `widest_host` is the most ranks that any host has.
    pub fn new(dtype: DType, op: Op, widest_host: usize) -> Self {
        let of_host = match (dtype, op) {
            (DType::F16, Op::PremulSum(_)) => Encoding::RoundedF32,
            (DType::BF16, Op::PremulSum(_)) => Encoding::ScaledUp,
            // Each host's result is its one rank's input.
            _ if widest_host == 1 => Encoding::Plain,
            (DType::F16, Op::Sum) => Encoding::ScaledDown,
            (DType::F16, Op::Product) => Encoding::RoundedF32,
            (DType::F16, Op::Avg) | (DType::BF16, Op::Avg | Op::Product) => Encoding::ScaledUp,
            // A sum of bf16 is exact where it is subnormal, so it needs no scaling.
            (DType::BF16, Op::Sum) => Encoding::Extended,
            _ => Encoding::Plain,
        };
        let widens = is_half(dtype) && !matches!(op, Op::Min | Op::Max);
        Self {
            of_host,
            unrounded: if widens { Encoding::F32 } else { Encoding::Plain },
            has_factor: matches!(op, Op::PremulSum(_)),
            is_average: op == Op::Avg,
        }
    }

    /// For a pre-multiplied sum, the stage in which each rank multiplies its own input. It comes
    /// first, since only that rank knows its factor.
    pub fn alone(self) -> Option<FoldStage> {
        let stage =
            FoldStage { to: self.unrounded, weights: Weights::Factor, ..FoldStage::default() };
        self.has_factor.then_some(stage)
    }

    /// What the CPU does to a host's result that a device has left as f32. `None` if the device
    /// rounds it to plain elements itself.
    pub fn after_device(self) -> Option<FoldStage> {
        let stage = FoldStage { from: Encoding::F32, to: self.of_host, ..FoldStage::default() };
        (self.of_host != Encoding::Plain).then_some(stage)
    }

    /// The scratch memory that a rank needs, roughly, in multiples of its input's length. It holds
    /// the rank's pre-multiplied input, its host's result unless that can replace a source, and its
    /// peers' results.
    pub fn growth(self) -> usize {
        let product = if self.has_factor { self.unrounded.bytes_for(1) } else { 0 };
        product
            + match self.of_host {
                Encoding::Plain | Encoding::Extended => 1,
                Encoding::ScaledDown | Encoding::ScaledUp => 2,
                Encoding::RoundedF32 | Encoding::F32 => 4,
            }
    }

    /// The stage at one `level` of the tree. Level 0 folds within a host, and `top` is the last.
    /// The fold covers the hosts from `first_host` on.
    pub fn at_level(self, level: usize, top: usize, first_host: usize) -> FoldStage {
        let from = match level {
            0 => self.alone().map_or(Encoding::Plain, |stage| stage.to),
            1 => self.of_host,
            _ => self.unrounded,
        };
        let to = match level {
            _ if level == top => Encoding::Plain,
            0 => self.of_host,
            _ => self.unrounded,
        };
        // A fold from plain elements to plain elements is the ordinary sum or average.
        let weights = match level {
            _ if !self.is_average || from == to => Weights::None,
            0 => Weights::Mean,
            1 => Weights::HostSizes { first_host },
            _ => Weights::None,
        };
        FoldStage { from, to, weights, divides: level == top && self.is_average }
    }
}

impl FoldStage {
    /// The stage of one node of a tree within a host. Its partial results are not rounded, so the root
    /// has the bits of a single fold. `None` for the ops that weigh their sources.
    pub fn unrounded(dtype: DType, op: Op, is_leaf: bool, is_root: bool) -> Option<Self> {
        let StagedReduction { unrounded, has_factor, is_average, .. } =
            StagedReduction::new(dtype, op, 1);
        let [from, to] = [is_leaf, is_root].map(|it| if it { Encoding::Plain } else { unrounded });
        let stage = Self { from, to, weights: Weights::None, divides: is_root && is_average };
        (!(has_factor || is_average && is_half(dtype))).then_some(stage)
    }

    pub fn result_bytes(self, source_bytes: usize) -> usize {
        self.to.bytes_for(self.from.plain_bytes(source_bytes))
    }

    pub fn changes_a_lone_source(self) -> bool {
        self.weights != Weights::None || self.divides || self.from != self.to
    }
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// A reduction as one rank has called it.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub dtype: DType,
    pub op: Op,
    pub ranks: usize,
}

impl Reduction {
    /// The op for a fold of the inputs of `count` ranks of one host, each as it is.
    pub fn op_among(self, count: usize) -> Op {
        let divides_later = self.op == Op::Avg && !is_half(self.dtype) && count < self.ranks;
        if divides_later { Op::Sum } else { self.op }
    }
}

/// Elements that are converted at a time. They fill whole cache lines.
const RUN: usize = 512;

/// Elements that a bf16 sum folds at a time, and then checks while they are in the cache.
const STEP: usize = 8 * RUN;

/// Runs the stages of one call, and owns the scratch memory that they need.
#[derive(Default)]
pub struct StageRunner {
    factors: Vec<f64>,
    /// A private copy of a few encoded elements, which peers cannot change.
    words: Vec<u16>,
    /// A few elements of the result and of each source as f32, and where each source's are.
    wide: Vec<f32>,
    sources: Vec<*const u8>,
}

// SAFETY: the pointers are used only within `run`.
unsafe impl Send for StageRunner {}

impl StageRunner {
    /// It allocates nothing for a stage with up to this many sources.
    pub fn with_capacity(sources: usize) -> Self {
        Self {
            factors: Vec::with_capacity(sources),
            words: Vec::with_capacity(STEP),
            wide: Vec::with_capacity((sources + 1) * RUN),
            sources: Vec::with_capacity(sources),
        }
    }

    /// Runs one stage from `sources` into `dest`, over as many elements as take `plain_bytes` when
    /// they are not encoded. `host_sizes` has the number of ranks on each host. Returns `None` if
    /// the op has no meaning for the type.
    ///
    /// The result is unspecified if `dest` overlaps a source, unless the two are the same bytes.
    ///
    /// # Safety
    ///
    /// Each source can be read, and `dest` written, for the length that its encoding gives.
    pub unsafe fn run(
        &mut self,
        (call, stage): (Reduction, FoldStage),
        host_sizes: &[usize],
        sources: &[*const u8],
        dest: *mut u8,
        plain_bytes: usize,
    ) -> Option<()> {
        if !(1..=MAX_SOURCES).contains(&sources.len()) {
            return None;
        }
        self.set_factors(call, stage.weights, host_sizes, sources.len())?;
        let op = match call.op {
            _ if stage.weights != Weights::None => Op::PremulSum(1.0),
            Op::Avg if stage.divides && stage.from == stage.to => Op::Avg,
            Op::Avg | Op::PremulSum(_) => Op::Sum,
            op => op,
        };
        if stage.from == stage.to {
            let fold =
                Fold::new(if stage.from.is_f32() { DType::F32 } else { call.dtype }, op).ok()?;
            let count = if op == Op::Avg { call.ranks } else { sources.len() };
            let (factors, bytes) = (&self.factors[..], stage.from.bytes_for(plain_bytes));
            // SAFETY: the caller vouches for the memory, and there is a factor for each source.
            unsafe { fold.run_with(&FoldArgs { sources, factors, dests: &[dest], bytes, count }) };
            return Some(());
        }

        static CODEC: LazyLock<Codec> = LazyLock::new(|| Level::best().codec);
        let (fold, Codec { decode, encode, are_below }) = (Fold::new(DType::F32, op).ok()?, *CODEC);
        let averaged = match stage.weights {
            Weights::Mean => Some(sources.len()),
            _ => stage.divides.then_some(call.ranks),
        };
        let divisor = averaged.map(|count| (count as f64 * scale_for(count)) as f32);
        self.words.resize(STEP, 0);
        self.wide.resize((sources.len() + 1) * RUN, 0.0);
        let is_f16_sum = (call.dtype, call.op) == (DType::F16, Op::Sum);
        let convert_and_fold = |this: &mut Self, start: usize| {
            let bytes = (2 * RUN).min(plain_bytes - start);
            let may_skip_scaling = is_f16_sum && bytes == 2 * RUN;
            // SAFETY: the caller vouches for the memory, and a whole run is left of it.
            if may_skip_scaling && unsafe { this.sum_unscaled(stage, sources, dest, start) } {
                return;
            }
            let (result, rooms) = this.wide.split_at_mut(RUN);
            let result = &mut result[..bytes / 2];
            this.sources.clear();
            for (&source, room) in sources.iter().zip(rooms.chunks_mut(RUN)) {
                let source = source.wrapping_add(stage.from.bytes_for(start));
                if stage.from.is_f32() {
                    this.sources.push(source);
                    continue;
                }
                let words = &mut this.words[..stage.from.bytes_for(bytes) / 2];
                // SAFETY: the source has these elements, which take as many bytes as `words`. The
                // CPU has the codec's level.
                unsafe {
                    source.copy_to_nonoverlapping(words.as_mut_ptr().cast(), 2 * words.len());
                    decode(stage.from, call.dtype, words, &mut room[..bytes / 2]);
                }
                this.sources.push(room.as_ptr().cast());
            }
            // SAFETY: each source is as long as `result`, and has a factor if the op needs one.
            unsafe {
                fold.run(&this.sources, &this.factors, &[result.as_mut_ptr().cast()], 2 * bytes)
            };
            if let Some(divisor) = divisor.filter(|&divisor| divisor != 1.0) {
                result.iter_mut().for_each(|sum| *sum /= divisor);
            }
            let words = &mut this.words[..stage.to.bytes_for(bytes) / 2];
            let dest = dest.wrapping_add(stage.to.bytes_for(start));
            // SAFETY: as for a source.
            unsafe {
                encode(stage.to, call.dtype, result, words);
                dest.copy_from_nonoverlapping(words.as_ptr().cast(), 2 * words.len());
            }
        };
        let is_bf16_sum = matches!(
            (stage.from, stage.to),
            (Encoding::Plain, Encoding::Extended) | (Encoding::Extended, Encoding::Plain)
        );
        float_mode::in_default(&mut || {
            for start in (0..plain_bytes).step_by(2 * STEP) {
                let step = start..plain_bytes.min(start + 2 * STEP);
                // SAFETY: the caller vouches for the memory, and the CPU has the codec's level.
                if !(is_bf16_sum && unsafe { self.sum_finite(sources, dest, &step, are_below) }) {
                    step.step_by(2 * RUN).for_each(|start| convert_and_fold(self, start));
                }
            }
        });
        Some(())
    }

    /// A short cut for one step of a bf16 sum. A finite result of the ordinary bf16 fold has the
    /// right bits, since the one number that [`Encoding::Extended`] adds is a NaN to that fold.
    /// Returns false, with the sources untouched, for any other result.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), with the bytes `step` of at most [`STEP`] elements.
    unsafe fn sum_finite(
        &mut self,
        sources: &[*const u8],
        dest: *mut u8,
        step: &Range<usize>,
        are_below: AreBelow,
    ) -> bool {
        let Ok(fold) = Fold::new(DType::BF16, Op::Sum) else { return false };
        let is_in_place = sources.contains(&dest.cast_const());
        let dest = dest.wrapping_add(step.start);
        let sum = if is_in_place { self.words.as_mut_ptr().cast() } else { dest };
        self.sources.clear();
        self.sources.extend(sources.iter().map(|it| it.wrapping_add(step.start)));
        // SAFETY: each source, `dest` and `words` has room for the step.
        unsafe {
            fold.run(&self.sources, &[], &[sum], step.len());
            let is_finite = are_below(bf16::INFINITY.to_bits(), sum.cast(), step.len() / 2);
            if is_finite && is_in_place {
                dest.copy_from_nonoverlapping(sum, step.len());
            }
            is_finite
        }
    }

    /// A short cut for one run of an f16 sum. Most sums need no scaling, and then the ordinary f16
    /// fold gives the same bits in one pass. Returns false, with `dest` untouched, for any other.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), with [`RUN`] elements from the plain offset `start`.
    unsafe fn sum_unscaled(
        &mut self,
        stage: FoldStage,
        sources: &[*const u8],
        dest: *mut u8,
        start: usize,
    ) -> bool {
        let Ok(fold) = Fold::new(DType::F16, Op::Sum) else { return false };
        let sources = sources.iter().map(|it| it.wrapping_add(stage.from.bytes_for(start)));
        let dest = dest.wrapping_add(stage.to.bytes_for(start));
        let rooms = bytemuck::cast_slice_mut::<_, u16>(&mut self.wide).as_chunks_mut::<RUN>().0;
        self.sources.clear();
        // SAFETY: each source and `dest` has `RUN` elements in its encoding, as each room has.
        unsafe {
            match (stage.from, stage.to) {
                (Encoding::Plain, Encoding::ScaledDown) => {
                    self.sources.extend(sources);
                    fold.run(&self.sources, &[], &[rooms[0].as_mut_ptr().cast()], 2 * RUN);
                    write_unscaled(&rooms[0], dest)
                }
                (Encoding::ScaledDown, Encoding::Plain) => {
                    for (source, room) in sources.zip(rooms) {
                        if !read_unscaled(source, room) {
                            return false;
                        }
                        self.sources.push(room.as_ptr().cast());
                    }
                    fold.run(&self.sources, &[], &[dest], 2 * RUN);
                    true
                }
                _ => false,
            }
        }
    }

    fn set_factors(
        &mut self,
        call: Reduction,
        weights: Weights,
        host_sizes: &[usize],
        count: usize,
    ) -> Option<()> {
        self.factors.clear();
        match (weights, call.op) {
            (Weights::None, _) => {}
            (Weights::Factor, Op::PremulSum(factor)) => self.factors.resize(count, factor),
            (Weights::Factor, _) => return None,
            (Weights::Mean, _) => self.factors.resize(count, scale_for(count)),
            (Weights::HostSizes { first_host }, _) => {
                let sizes = host_sizes.get(first_host..first_host + count)?;
                self.factors.extend(sizes.iter().map(|&size| size as f64 * scale_for(call.ranks)));
            }
        }
        Some(())
    }
}
