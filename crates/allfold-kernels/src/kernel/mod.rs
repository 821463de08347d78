//! The loops that run a rule over memory.
//!
//! A kernel works in *blocks* of a few vectors. It folds one block of every source, and only then
//! stores it to every dest, which is what lets a dest be a source. Loops over the lanes of a block
//! have a constant length and write to a local, so the compiler turns them into vector code.
//!
//! All of this is inlined into a function that has a level's target features. A closure would be
//! compiled without them, so there are none. Addresses use `wrapping_add`, because the debug
//! checks of `add` would be repeated in each of several hundred kernels.

mod args;
mod block;
mod stack;

use std::mem::MaybeUninit;

use crate::halves;
use crate::rule::Rule;
pub(crate) use args::FoldArgs;
pub use args::MAX_SOURCES;
use args::{FoldSource, source};
use block::{BlockBuffer, do_not_unroll};
use stack::fold_on_stack;

/// A compiled fold. It needs valid arguments, with the number of sources that it was compiled for,
/// and a CPU that has its level.
pub(super) type Kernel = unsafe fn(&FoldArgs);

/// In place of a number of sources: the kernel takes any number.
pub(super) const ANY: usize = 0;

/// The block for what is left after the last full one.
const SHORT_BLOCK_BYTES: usize = 16;

/// The block for what is left after that: sizes round up to a whole lane.
const ONE_LANE: usize = 1;

/// The body of a [`Kernel`] for `N` sources, with blocks of `BYTES` bytes.
#[inline(always)]
pub(super) unsafe fn fold<R: Rule, const N: usize, const BYTES: usize>(args: &FoldArgs) {
    // Stores to the dests can't alias these copies, so they stay in registers.
    let mut args = *args;
    let mut sources = [std::ptr::null(); N];
    let mut factors = [1.0; N];
    // SAFETY: the arguments are valid and have `N` sources. The sweeps stay within their bytes, and
    // cover each once, since each sweep starts where the last one stopped.
    unsafe {
        if N != ANY {
            for index in 0..N {
                FoldSource { start: sources[index], factor: factors[index] } =
                    source::<R>(&args, index);
            }
            args = FoldArgs { sources: &sources, factors: &factors, ..args };
        }
        let at = sweep::<R, N, BYTES>(&args, 0);
        let at = sweep::<R, N, SHORT_BLOCK_BYTES>(&args, at);
        sweep::<R::Single, N, ONE_LANE>(&args, at);
    }
}

/// Folds whole blocks, starting from `at`, and returns where too few bytes were left.
#[inline(always)]
unsafe fn sweep<R: Rule, const N: usize, const BYTES: usize>(
    args: &FoldArgs,
    mut at: usize,
) -> usize {
    let step = const { BlockBuffer::<BYTES>::lanes::<R>() } * size_of::<R::Lane>();
    // More sources are several streams already.
    if N == 2 && BYTES > SHORT_BLOCK_BYTES {
        let half = halves::half(args.bytes - at, step);
        let end = at + half;
        while at < end {
            // SAFETY: both halves lie within `args.bytes`.
            unsafe {
                fold_block::<R, N, BYTES>(args, at);
                fold_block::<R, N, BYTES>(args, at + half);
            }
            at += step;
        }
        at += half;
    }
    while args.bytes - at >= step {
        // SAFETY: the block lies within `args.bytes`.
        unsafe { fold_block::<R, N, BYTES>(args, at) };
        at += step;
    }
    at
}

#[inline(always)]
unsafe fn fold_block<R: Rule, const N: usize, const BYTES: usize>(args: &FoldArgs, at: usize) {
    let lanes = const { BlockBuffer::<BYTES>::lanes::<R>() };
    let mut block = MaybeUninit::<BlockBuffer<BYTES>>::uninit();
    let block = block.as_mut_ptr().cast::<R::Lane>();
    // SAFETY: the caller vouches for the block at `at`, and `block` has room for it.
    unsafe {
        if N == ANY {
            fold_on_stack::<R, BYTES>(args, at, block);
        } else {
            for lane in 0..lanes {
                *block.wrapping_add(lane) = R::leave(fold_in_registers::<R, N>(args, at, lane), N);
            }
        }
        for dest in args.dests {
            do_not_unroll();
            let bytes = lanes * size_of::<R::Lane>();
            dest.wrapping_add(at).copy_from_nonoverlapping(block.cast(), bytes);
        }
    }
}

/// Folds one lane of the block at `at`, for a fold of `N` sources.
#[inline(always)]
unsafe fn fold_in_registers<R: Rule, const N: usize>(
    args: &FoldArgs,
    at: usize,
    lane: usize,
) -> R::Acc {
    const { assert!(matches!(N, ANY | 2 | 3 | 4 | 8)) };
    macro_rules! tree {
        (($left:tt + $right:tt)) => {
            R::combine(tree!($left), tree!($right))
        };
        ($index:literal) => {
            source::<R>(args, $index).load::<R>(at, lane, N)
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
