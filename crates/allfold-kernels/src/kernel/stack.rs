//! The tree for any number of sources, with its partial results on the stack.

use std::mem::{MaybeUninit, transmute_copy};

use super::args::{FoldArgs, MAX_SOURCES, source};
use super::block::{BlockBuffer, do_not_unroll};
use crate::rule::Rule;

/// Folds the block at `at` into `block`.
///
/// Pairs of sources are pushed on a stack of subtrees. Subtrees of equal size merge, as the digits
/// of a binary counter carry, and after the last pair all that remain merge from the right.
#[inline(always)]
pub(super) unsafe fn fold_on_stack<R: Rule, const BYTES: usize>(
    args: &FoldArgs,
    at: usize,
    block: *mut R::Lane,
) {
    const MAX_DEPTH: usize = MAX_SOURCES.next_power_of_two().ilog2() as usize;
    let lanes = const { BlockBuffer::<BYTES>::lanes::<R>() };
    let mut stack = MaybeUninit::<[[BlockBuffer<BYTES>; 2]; MAX_DEPTH]>::uninit();
    let stack = stack.as_mut_ptr().cast::<R::Acc>();
    let count = args.sources.len();
    let pairs = count.div_ceil(2);
    let mut depth = 0;
    // SAFETY: the caller vouches for the block, and indices stay below `count`. Before a push,
    // `depth` is the number of ones in `pair`, which is below `MAX_DEPTH`. Only pushed subtrees
    // are read.
    unsafe {
        for pair in 0..pairs {
            let top = Subtree::at(stack, depth, lanes);
            let left = source::<R>(args, 2 * pair);
            if 2 * pair + 1 < count {
                let right = source::<R>(args, 2 * pair + 1);
                for lane in 0..lanes {
                    top.set(
                        lane,
                        R::combine(
                            left.load::<R>(at, lane, count),
                            right.load::<R>(at, lane, count),
                        ),
                    );
                }
            } else {
                for lane in 0..lanes {
                    top.set(lane, left.load::<R>(at, lane, count));
                }
            }
            let merges = if pair + 1 == pairs { depth } else { pair.trailing_ones() as usize };
            for _ in 0..merges {
                do_not_unroll();
                depth -= 1;
                let left = Subtree::at(stack, depth, lanes);
                let right = Subtree::at(left.start, 1, lanes);
                for lane in 0..lanes {
                    left.set(lane, R::combine(left.get(lane), right.get(lane)));
                }
            }
            depth += 1;
        }
        let root = Subtree::at(stack, 0, lanes);
        for lane in 0..lanes {
            *block.wrapping_add(lane) = R::leave(root.get(lane), args.count);
        }
    }
}

/// A block of partial results on the stack.
///
/// If a partial result is a pair of floats, all first ones lie before all second ones, as they do
/// in vector registers. Interleaving them would take shuffles.
#[derive(Clone, Copy)]
struct Subtree<Acc> {
    start: *mut Acc,
    lanes: usize,
}

impl<Acc: Copy> Subtree<Acc> {
    const IS_PAIR: bool =
        size_of::<Acc>() == size_of::<[f32; 2]>() && align_of::<Acc>() == align_of::<f32>();

    #[inline(always)]
    fn at(stack: *mut Acc, depth: usize, lanes: usize) -> Self {
        Self { start: stack.wrapping_add(depth * lanes), lanes }
    }

    /// The subtree is within the stack, and `lane` has been set.
    #[inline(always)]
    unsafe fn get(self, lane: usize) -> Acc {
        // SAFETY: the caller vouches for the lane, and these are the bytes that `set` wrote.
        unsafe {
            if Self::IS_PAIR {
                let first = self.start.cast::<f32>().wrapping_add(lane);
                transmute_copy(&[*first, *first.wrapping_add(self.lanes)])
            } else {
                *self.start.wrapping_add(lane)
            }
        }
    }

    /// The subtree is within the stack, and `lane` is below `lanes`.
    #[inline(always)]
    unsafe fn set(self, lane: usize, acc: Acc) {
        // SAFETY: the caller vouches for the lane, and no partial result has padding.
        unsafe {
            if Self::IS_PAIR {
                let first = self.start.cast::<f32>().wrapping_add(lane);
                [*first, *first.wrapping_add(self.lanes)] = transmute_copy::<Acc, [f32; 2]>(&acc);
            } else {
                *self.start.wrapping_add(lane) = acc;
            }
        }
    }
}
