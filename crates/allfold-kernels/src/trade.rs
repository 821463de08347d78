//! Copies into and out of a slot that two cores take turns to use.
//!
//! A cache line moves cheaply from one core's cache to another's. What is slow is to share it, and
//! then have the sharer's copy struck out: that is two to three times slower between dies. So each
//! visit both reads and writes every line, even where it has nothing to take or nothing to give.
//! A CPU with fast string moves needs none of that.

use std::sync::LazyLock;

use crate::copy::{BLOCK_BYTES, LINE_BYTES, copy, copy_block};
use crate::level::Level;
use crate::streams;

/// An output of this size is beyond a core's share of any last-level cache, so its first bytes
/// would be gone from there before the last have come.
pub const STREAMED_BYTES: usize = 16 << 20;

/// [`trade_blocks`], as compiled for one level.
pub(super) type TradeBlocks = unsafe fn(*mut u8, *mut u8, *const u8, usize);

/// Those that only take, only give, and do both.
#[derive(Clone, Copy)]
pub(super) struct Traders {
    pub take: TradeBlocks,
    pub give: TradeBlocks,
    pub both: TradeBlocks,
    /// Like `take`, for an output that no cache will hold.
    pub stream: TradeBlocks,
    pub hands_back: bool,
}

static TRADERS: LazyLock<Traders> = LazyLock::new(|| Level::best().traders());

/// Whether the one reader of a slot should write to the lines that it has read.
#[inline]
pub fn hands_back() -> bool {
    TRADERS.hands_back
}

/// Copies `slot` to an output that no cache will hold, and spoils it.
///
/// # Safety
///
/// As for a [`trade`] that gives nothing.
pub unsafe fn stream(slot: *mut u8, out: (*mut u8, usize)) {
    // SAFETY: the caller vouches for the ranges, and the CPU has the level.
    unsafe { TRADERS.streaming().trade(slot, out, (std::ptr::dangling(), 0)) }
}

/// Copies the start of `slot` to `out`, and then `next` to the start of `slot`, in one pass. What
/// was taken and not replaced is spoilt.
///
/// # Safety
///
/// `out` can be written and `next` read for their lengths, `slot` can be both for the longer one,
/// and no two overlap.
pub unsafe fn trade(slot: *mut u8, out: (*mut u8, usize), next: (*const u8, usize)) {
    // SAFETY: the caller vouches for the ranges, and the CPU has the level.
    unsafe { TRADERS.trade(slot, out, next) }
}

impl Traders {
    pub fn streaming(self) -> Self {
        Self { take: self.stream, ..self }
    }

    /// See [`trade`]. The CPU must have their level.
    pub unsafe fn trade(
        &self,
        slot: *mut u8,
        (out, taken): (*mut u8, usize),
        (next, given): (*const u8, usize),
    ) {
        let whole = |bytes: usize| bytes - bytes % BLOCK_BYTES;
        let mut at = whole(taken.min(given));
        // SAFETY: each call stays within the lengths of the ranges that it uses.
        unsafe {
            (self.both)(slot, out, next, at);
            if taken.min(given) == at {
                let (alone, end) =
                    (if taken > at { self.take } else { self.give }, taken.max(given));
                alone(slot.add(at), out.wrapping_add(at), next.wrapping_add(at), whole(end) - at);
                at = whole(end);
            }
            copy(slot.add(at), out.wrapping_add(at), taken.saturating_sub(at));
            copy(next.wrapping_add(at), slot.add(at), given.saturating_sub(at));
        }
    }
}

/// [`trade`] for whole blocks. It uses `out` only if it `TAKES`, and `next` only if it `GIVES`.
#[inline(always)]
pub(super) unsafe fn trade_blocks<const TAKES: bool, const GIVES: bool>(
    slot: *mut u8,
    out: *mut u8,
    next: *const u8,
    bytes: usize,
) {
    let half = streams::half(bytes, BLOCK_BYTES);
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
