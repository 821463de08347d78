//! The loops of a [`trade`](crate::trade()), which each SIMD level compiles with its own
//! instructions.

use crate::copy_loops::{BLOCK_BYTES, CopyLong, LINE_BYTES, copy_block};
use crate::halves;

/// [`trade_blocks`], as compiled for one level.
pub(super) type TradeBlocks = unsafe fn(*mut u8, *mut u8, *const u8, usize);

/// The loops of one method at one level: the plain copy, and those that only take, only give, and
/// do both.
#[derive(Clone, Copy)]
pub(super) struct TradeLoops {
    pub copy_long: CopyLong,
    pub take: TradeBlocks,
    pub give: TradeBlocks,
    pub both: TradeBlocks,
    /// Like `both`, always in one pass. Bytes that come from memory then overlap with the others.
    pub both_uncached: TradeBlocks,
    /// Like `take`, with non-temporal stores.
    pub take_non_temporal: TradeBlocks,
}

/// A trade of whole blocks. It uses `out` only if it `TAKES`, and `next` only if it `GIVES`.
#[inline(always)]
pub(super) unsafe fn trade_blocks<const TAKES: bool, const GIVES: bool>(
    slot: *mut u8,
    out: *mut u8,
    next: *const u8,
    bytes: usize,
) {
    let half = halves::half(bytes, BLOCK_BYTES);
    // SAFETY: the halves, and the blocks after them, are within the ranges.
    unsafe {
        for at in (0..half).step_by(BLOCK_BYTES) {
            trade_block::<TAKES, GIVES>(slot, out, next, at);
            trade_block::<TAKES, GIVES>(slot, out, next, at + half);
        }
        for at in (2 * half..bytes).step_by(BLOCK_BYTES) {
            trade_block::<TAKES, GIVES>(slot, out, next, at);
        }
    }
}

/// Trades the block at `at`, which must be within the ranges.
#[inline(always)]
unsafe fn trade_block<const TAKES: bool, const GIVES: bool>(
    slot: *mut u8,
    out: *mut u8,
    next: *const u8,
    at: usize,
) {
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        let lines = [slot.add(at), slot.add(at + LINE_BYTES)];
        if TAKES {
            copy_block(slot, out, at);
        } else {
            lines[0].read_volatile();
            lines[1].read_volatile();
        }
        if GIVES {
            copy_block(next, slot, at);
        } else {
            lines[0].write_volatile(0);
            lines[1].write_volatile(0);
        }
    }
}

/// A [`TradeBlocks`] that makes a plain copy for each half of the trade, and hands nothing back.
pub(super) unsafe fn trade_by_copies<C: Copier, const TAKES: bool, const GIVES: bool>(
    slot: *mut u8,
    out: *mut u8,
    next: *const u8,
    bytes: usize,
) {
    // SAFETY: the caller vouches for the ranges that are used, which hold at least a block.
    unsafe {
        if TAKES && bytes > 0 {
            C::copy_long(slot, out, bytes);
        }
        if GIVES && bytes > 0 {
            C::copy_long(next, slot, bytes);
        }
    }
}

pub(super) trait Copier {
    /// A [`CopyLong`].
    unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize);
}
