//! A reduction in several folds, one for each level of a tree over hosts.
//!
//! Half floats round once on the host and once across hosts. A partial result between those two
//! roundings is *wide*: it is kept as f32.

use std::mem::MaybeUninit;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::kernel::Job;
use super::{Fold, MAX_SOURCES, Op, float_mode};
use crate::element::DType;

/// What a type and an op need of their stages.
#[derive(Clone, Copy)]
pub(crate) struct Staging {
    widens: bool,
    has_factor: bool,
    is_average: bool,
}

/// What one fold does besides combining its sources.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stage {
    /// It first multiplies each source: by this rank's factor, or by the scale of an average.
    scales: bool,
    /// It ends an average.
    divides: bool,
    from_wide: bool,
    to_wide: bool,
}

impl Staging {
    pub fn new(dtype: DType, op: Op) -> Self {
        Self {
            widens: is_half(dtype) && !matches!(op, Op::Min | Op::Max),
            has_factor: matches!(op, Op::PremulSum(_)),
            is_average: op == Op::Avg,
        }
    }

    /// What each rank does to its input first, since only it knows its factor.
    pub fn alone(self) -> Option<Stage> {
        self.has_factor.then_some(Stage { scales: true, to_wide: self.widens, ..Stage::default() })
    }

    /// About how many times its input's length a rank holds, with its own product and its peers'.
    pub fn growth(self) -> usize {
        self.alone().map_or(1, |stage| 2 * stage.result_bytes(1))
    }

    /// Level 0 is the host's, and `top` is the last.
    pub fn at_level(self, level: usize, top: usize) -> Stage {
        Stage {
            scales: level == 0 && self.is_average && self.widens,
            divides: level == top && self.is_average,
            from_wide: self.widens && (level > 1 || level == 0 && self.has_factor),
            to_wide: self.widens && 0 < level && level < top,
        }
    }
}

impl Stage {
    pub fn result_bytes(self, source_bytes: usize) -> usize {
        source_bytes >> u8::from(self.from_wide) << u8::from(self.to_wide)
    }

    pub fn changes_a_lone_source(self) -> bool {
        self.scales || self.divides || self.from_wide != self.to_wide
    }
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// Runs the stages of one call, and has the room that they need.
#[derive(Default)]
pub(crate) struct Stager {
    factors: Vec<f64>,
    /// A few elements of each source as f32, and where each source's are.
    wide: Vec<f32>,
    sources: Vec<*const u8>,
}

// SAFETY: the pointers are used only within `run`.
unsafe impl Send for Stager {}

/// A reduction as one rank has called it.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    pub dtype: DType,
    pub op: Op,
    pub ranks: usize,
}

impl Reduction {
    /// What an average of half floats scales its inputs by.
    fn half_scale(self) -> f64 {
        1.0 / self.ranks.next_power_of_two() as f64
    }

    /// The op of the host's level, for a fold that takes each rank's input as it is.
    pub fn op_on_host(self) -> Op {
        match self.op {
            Op::Avg if is_half(self.dtype) => Op::PremulSum(self.half_scale()),
            Op::Avg => Op::Sum,
            op => op,
        }
    }

    /// What that fold multiplies an input by, given the factor in its rank's call.
    pub fn weight_on_host(self, factor: f64) -> f64 {
        if self.op == Op::Avg { self.half_scale() } else { factor }
    }
}

/// Elements that are converted at a time.
const RUN: usize = 512;

impl Stager {
    /// Folds `bytes` bytes of each source into `dest`, which gets [`Stage::result_bytes`].
    /// Returns `None` if the op has no meaning for the type.
    ///
    /// # Safety
    /// As for [`Fold::run`]. `dest` may be a source only if the two are equally wide.
    pub unsafe fn run(
        &mut self,
        call: Reduction,
        stage: Stage,
        sources: &[*const u8],
        dest: *mut u8,
        bytes: usize,
    ) -> Option<()> {
        let half_scale = call.half_scale();
        let op = match call.op {
            Op::Avg if stage.scales => Op::PremulSum(half_scale),
            Op::Avg if stage.divides && !is_half(call.dtype) => Op::Avg,
            Op::PremulSum(_) if stage.scales => call.op,
            Op::Avg | Op::PremulSum(_) => Op::Sum,
            op => op,
        };
        if !(1..=MAX_SOURCES).contains(&sources.len()) {
            return None;
        }
        if let Op::PremulSum(factor) = op {
            self.factors.clear();
            self.factors.resize(sources.len(), factor);
        }
        let divides_wide = stage.divides && is_half(call.dtype);
        if stage.from_wide == stage.to_wide && !divides_wide {
            let fold = Fold::new(if stage.from_wide { DType::F32 } else { call.dtype }, op).ok()?;
            let count = if op == Op::Avg { call.ranks } else { sources.len() };
            // SAFETY: the caller vouches for the memory, and there is a factor for each source.
            unsafe {
                fold.run_job(&Job { sources, factors: &self.factors, dests: &[dest], bytes, count })
            };
            return Some(());
        }

        let fold = Fold::new(DType::F32, op).ok()?;
        let divisor = divides_wide.then_some((call.ranks as f64 * half_scale) as f32);
        let elements = bytes / if stage.from_wide { 4 } else { 2 };
        self.wide.resize((sources.len() + 1) * RUN, 0.0);
        let wide = self.wide.as_mut_ptr();
        let mut convert_and_fold = |start: usize| {
            let len = RUN.min(elements - start);
            self.sources.clear();
            // SAFETY: each source and the dest have `len` elements from `start`, in their width.
            // `wide` has `RUN` elements for the result, and as many for each source.
            unsafe {
                for (index, &source) in sources.iter().enumerate() {
                    self.sources.push(match stage.from_wide {
                        true => source.add(4 * start),
                        false => widen(
                            call.dtype,
                            source.add(2 * start),
                            wide.add((index + 1) * RUN),
                            len,
                        ),
                    });
                }
                let sum = if stage.to_wide { dest.add(4 * start) } else { wide.cast() };
                fold.run(&self.sources, &self.factors, &[sum], 4 * len);
                if !stage.to_wide {
                    narrow(call.dtype, wide, divisor, dest.add(2 * start), len);
                }
            }
        };
        float_mode::in_default(&mut || (0..elements).step_by(RUN).for_each(&mut convert_and_fold));
        Some(())
    }
}

/// Converts up to `RUN` half floats, and returns `to`, which nothing else refers to.
unsafe fn widen(dtype: DType, from: *const u8, to: *mut f32, len: usize) -> *const u8 {
    let mut own = [MaybeUninit::<u16>::uninit(); RUN];
    // SAFETY: the caller vouches for both pointers, and the copy fills the first `len` of `own`.
    let (bits, wide) = unsafe {
        from.copy_to_nonoverlapping(own.as_mut_ptr().cast(), 2 * len);
        let bits = std::slice::from_raw_parts(own.as_ptr().cast::<u16>(), len);
        (bits, std::slice::from_raw_parts_mut(to, len))
    };
    match dtype {
        DType::F16 => bytemuck::cast_slice::<_, f16>(bits).convert_to_f32_slice(wide),
        _ => bytemuck::cast_slice::<_, bf16>(bits).convert_to_f32_slice(wide),
    }
    to.cast_const().cast()
}

/// The reverse of [`widen`], after a division.
unsafe fn narrow(dtype: DType, from: *mut f32, divisor: Option<f32>, to: *mut u8, len: usize) {
    let bits = &mut [0u16; RUN][..len];
    // SAFETY: the caller vouches for `from`.
    let wide = unsafe { std::slice::from_raw_parts_mut(from, len) };
    if let Some(divisor) = divisor {
        wide.iter_mut().for_each(|sum| *sum /= divisor);
    }
    match dtype {
        DType::F16 => bytemuck::cast_slice_mut::<_, f16>(bits).convert_from_f32_slice(wide),
        _ => bytemuck::cast_slice_mut::<_, bf16>(bits).convert_from_f32_slice(wide),
    }
    // SAFETY: the caller vouches for `to`.
    unsafe { to.copy_from_nonoverlapping(bits.as_ptr().cast(), 2 * len) };
}
