//! The loops of a copy, which each SIMD level compiles with its own instructions.
//!
//! All have the contract of [`copy`](crate::copy()).

use std::sync::atomic::{Ordering, compiler_fence};

use crate::halves;

pub(super) const LINE_BYTES: usize = 64;
pub(super) const BLOCK_BYTES: usize = 2 * LINE_BYTES;

/// [`copy_long`], as compiled for one level.
pub(super) type CopyLong = unsafe fn(*const u8, *mut u8, usize);

/// A copy of `N` to `2 * N` bytes: moves the first `N` and the last `N`.
#[inline(always)]
pub(super) unsafe fn copy_ends<const N: usize>(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: both ends lie within `bytes`.
    unsafe {
        copy_at::<N>(from, to, 0);
        copy_at::<N>(from, to, bytes - N);
    }
}

/// A copy of at least one block. The first and the last move may overlap the loop's.
#[inline(always)]
pub(super) unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize) {
    let last = bytes - BLOCK_BYTES;
    // Stores that straddle cache lines cost double, so the loop starts on a line.
    let mut at = to.addr().wrapping_neg() % LINE_BYTES;
    // SAFETY: no move starts after `last` or is longer than a block.
    unsafe {
        if at != 0 {
            copy_at::<LINE_BYTES>(from, to, 0);
        }
        let half = halves::half(bytes - at, BLOCK_BYTES);
        let end = at + half;
        while at < end {
            copy_block(from, to, at);
            copy_block(from, to, at + half);
            at += BLOCK_BYTES;
        }
        at += half;
        while at < last {
            copy_block(from, to, at);
            at += BLOCK_BYTES;
        }
        copy_at::<BLOCK_BYTES>(from, to, last);
    }
}

/// Moves the block at `at`, which must be within the ranges.
#[inline(always)]
pub(super) unsafe fn copy_block(from: *const u8, to: *mut u8, at: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        // A line at a time, because the compiler would store a whole block backwards.
        copy_at::<LINE_BYTES>(from, to, at);
        copy_at::<LINE_BYTES>(from, to, at + LINE_BYTES);
    }
    // Costs no instruction, and keeps the compiler from replacing a loop with `memcpy`.
    compiler_fence(Ordering::SeqCst);
}

/// Moves the `N` bytes at `at`, which must be within the ranges, through registers.
#[inline(always)]
unsafe fn copy_at<const N: usize>(from: *const u8, to: *mut u8, at: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe { to.add(at).copy_from_nonoverlapping(from.add(at), N) }
}
