//! The loops that run a rule over memory.
//!
//! A kernel works in *blocks* of a few vectors. It folds one block of every source, and only then
//! stores it to every dest, which is what lets a dest be a source. Loops over the lanes of a block
//! have a constant length and write to a local, so the compiler turns them into vector code.
//!
//! All of this is inlined into a function that has a level's target features. A closure would be
//! compiled without them, so there are none. Addresses use `wrapping_add`, because the debug
//! checks of `add` would be repeated in each of several hundred kernels.

mod stack;

use std::mem::MaybeUninit;

use crate::level::InstructionSet;
use crate::rule::Rule;
use crate::streams;
use stack::fold_on_stack;

/// The arguments of [`Fold::run`](super::Fold::run), which states what makes them valid.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub sources: &'a [*const u8],
    pub factors: &'a [f64],
    pub dests: &'a [*mut u8],
    pub bytes: usize,
    /// What an average divides by. It is the number of sources, unless those are partial sums.
    pub count: usize,
}

/// Needs a valid job, with the number of sources and on a CPU that it was compiled for.
pub(super) type Kernel = unsafe fn(&Job);

/// In place of a number of sources: the kernel takes any number.
const ANY: usize = 0;

/// The block for what is left after the last full one.
const SHORT_BLOCK_BYTES: usize = 16;

/// The block for what is left after that: sizes round up to a whole lane.
const ONE_LANE: usize = 1;

/// The kernels of one rule at one level.
#[derive(Debug)]
pub(super) struct Kernels {
    by_sources: [Kernel; 9],
    /// Whether they depend on the thread's floating-point mode.
    pub rounds: bool,
}

impl Kernels {
    pub fn of<I: InstructionSet, R: Rule>() -> &'static Self {
        // At compile time, so that no code is generated for the kernels left out.
        &const {
            let mut by_sources: [Kernel; 9] = [I::fold::<R, ANY>; 9];
            by_sources[2] = I::fold::<R, 2>;
            if R::IS_HOT {
                by_sources[3] = I::fold::<R, 3>;
                by_sources[4] = I::fold::<R, 4>;
                by_sources[8] = I::fold::<R, 8>;
            }
            Self { by_sources, rounds: R::ROUNDS }
        }
    }

    #[inline]
    pub fn for_job(&self, job: &Job) -> Kernel {
        let fixed = self.by_sources.get(job.count).filter(|_| job.count == job.sources.len());
        *fixed.unwrap_or(&self.by_sources[ANY])
    }
}

/// The body of a [`Kernel`] for `N` sources, with blocks of `BYTES` bytes.
#[inline(always)]
pub(super) unsafe fn fold<R: Rule, const N: usize, const BYTES: usize>(job: &Job) {
    // Stores to the dests can't alias these copies, so they stay in registers.
    let mut job = *job;
    let mut sources = [std::ptr::null(); N];
    let mut factors = [1.0; N];
    // SAFETY: the job is valid and has `N` sources. The sweeps cover its bytes once, since each
    // starts where the last one stopped, and the lane of `R::Single` divides an element.
    unsafe {
        if N != ANY {
            for index in 0..N {
                Source { start: sources[index], factor: factors[index] } = source::<R>(&job, index);
            }
            job = Job { sources: &sources, factors: &factors, ..job };
        }
        let at = sweep::<R, N, BYTES>(&job, 0);
        let at = sweep::<R, N, SHORT_BLOCK_BYTES>(&job, at);
        sweep::<R::Single, N, ONE_LANE>(&job, at);
    }
}

/// Room for a block, and never less than a cache line.
#[repr(C, align(64))]
struct Block<const BYTES: usize>([u8; BYTES]);

impl<const BYTES: usize> Block<BYTES> {
    const fn lanes<R: Rule>() -> usize {
        let lanes = BYTES.div_ceil(size_of::<R::Lane>());
        assert!(lanes * size_of::<R::Lane>() <= size_of::<Self>());
        assert!(lanes * size_of::<R::Acc>() <= size_of::<[Self; 2]>());
        lanes
    }
}

/// Folds whole blocks, starting from `at`, and returns where too few bytes were left.
#[inline(always)]
unsafe fn sweep<R: Rule, const N: usize, const BYTES: usize>(job: &Job, mut at: usize) -> usize {
    let step = const { Block::<BYTES>::lanes::<R>() } * size_of::<R::Lane>();
    // More sources are several streams already.
    if N == 2 && BYTES > SHORT_BLOCK_BYTES {
        let half = streams::half(job.bytes - at, step);
        let end = at + half;
        while at < end {
            // SAFETY: both halves lie within the job's bytes.
            unsafe {
                fold_block::<R, N, BYTES>(job, at);
                fold_block::<R, N, BYTES>(job, at + half);
            }
            at += step;
        }
        at += half;
    }
    while job.bytes - at >= step {
        // SAFETY: the block lies within the job's bytes.
        unsafe { fold_block::<R, N, BYTES>(job, at) };
        at += step;
    }
    at
}

#[inline(always)]
unsafe fn fold_block<R: Rule, const N: usize, const BYTES: usize>(job: &Job, at: usize) {
    let lanes = const { Block::<BYTES>::lanes::<R>() };
    let mut block = MaybeUninit::<Block<BYTES>>::uninit();
    let block = block.as_mut_ptr().cast::<R::Lane>();
    // SAFETY: the caller vouches for the job's block at `at`, and `block` has room for it.
    unsafe {
        if N == ANY {
            fold_on_stack::<R, BYTES>(job, at, block);
        } else {
            for lane in 0..lanes {
                *block.wrapping_add(lane) = R::leave(fold_in_registers::<R, N>(job, at, lane), N);
            }
        }
        for dest in job.dests {
            do_not_unroll();
            let bytes = lanes * size_of::<R::Lane>();
            dest.wrapping_add(at).copy_from_nonoverlapping(block.cast(), bytes);
        }
    }
}

/// Folds one lane of the block at `at`, for a job of `N` sources.
#[inline(always)]
unsafe fn fold_in_registers<R: Rule, const N: usize>(job: &Job, at: usize, lane: usize) -> R::Acc {
    const { assert!(matches!(N, ANY | 2 | 3 | 4 | 8)) };
    macro_rules! tree {
        (($left:tt + $right:tt)) => {
            R::combine(tree!($left), tree!($right))
        };
        ($index:literal) => {
            source::<R>(job, $index).load::<R>(at, lane, N)
        };
    }
    // SAFETY: each arm reads sources below `N`, at a lane that the caller vouches for.
    unsafe {
        match N {
            2 => tree!((0 + 1)),
            3 => tree!(((0 + 1) + 2)),
            4 => tree!(((0 + 1) + (2 + 3))),
            _ => tree!((((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)))),
        }
    }
}

/// Keeps the compiler from unrolling a loop that runs only a few times, at no cost at run time.
#[inline(always)]
fn do_not_unroll() {
    // SAFETY: there are no instructions.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) }
}

#[derive(Clone, Copy)]
struct Source {
    start: *const u8,
    factor: f64,
}

/// `index` is below the number of sources.
#[inline(always)]
unsafe fn source<R: Rule>(job: &Job, index: usize) -> Source {
    // SAFETY: a valid job has a factor for each source, if its rule uses them.
    unsafe {
        Source {
            start: *job.sources.get_unchecked(index),
            factor: if R::HAS_FACTORS { *job.factors.get_unchecked(index) } else { 1.0 },
        }
    }
}

/// Reading through this is `read_unaligned` without its debug checks, which slow the build a lot.
#[repr(C, packed)]
struct Unaligned<T>(T);

impl Source {
    /// Reads a lane of the block at `at`, which must be within the job's bytes.
    #[inline(always)]
    unsafe fn load<R: Rule>(self, at: usize, lane: usize, count: usize) -> R::Acc {
        // SAFETY: the caller vouches for the address, and any bits are a valid lane.
        let lane = unsafe {
            (*self.start.wrapping_add(at).cast::<Unaligned<R::Lane>>().wrapping_add(lane)).0
        };
        R::enter(lane, self.factor, count)
    }
}
