//! Copies into and out of a shared-memory slot that two ranks take turns to use.
//!
//! A *trade* is one pass over a slot that *takes* the peer's data out of it and *gives* this rank's
//! next data in its place. Either half may be empty.
//!
//! A modified cache line moves cheaply from one core's cache to another's. It is two to three times
//! slower, between dies, to share the line and then invalidate the reader's copy. So a trade both
//! reads and writes every line, even where it has nothing to take or nothing to give. Writing to a
//! line only for that reason is called *handing it back*. Not every CPU gains from that, so only
//! one [`CopyMethod`] does it.
//!
//! Data in private memory goes through slots because `process_vm_readv`, which would copy it only
//! once, is slower from 512 KiB up.

use crate::copy::copy;
use crate::copy_loops::BLOCK_BYTES;
use crate::copy_method::CopyMethod;
use crate::level::selected_loops;
use crate::trade_loops::TradeLoops;

/// From this size, an output is written with non-temporal stores. It is beyond a core's share of
/// any last-level cache, so its first bytes would be evicted before the last have come.
///
/// Such stores make a send up to a third faster, and a broadcast only a little. Slots are never
/// written that way: it gains nothing there.
pub const NON_TEMPORAL_BYTES: usize = 16 << 20;

/// Whether the one reader of a slot should write to the lines that it has read.
#[inline]
pub fn hands_back() -> bool {
    CopyMethod::selected() == CopyMethod::HandBack
}

/// Copies `slot` to `out` with non-temporal stores. The contents of `slot` are then unspecified.
///
/// # Safety
///
/// As for a [`trade`] that gives nothing.
#[inline]
pub unsafe fn take_non_temporal(slot: *mut u8, out: (*mut u8, usize)) {
    // SAFETY: the caller vouches for the ranges, and the CPU has the level.
    unsafe { selected_loops().non_temporal().trade(slot, out, (std::ptr::dangling(), 0)) }
}

/// Copies the start of `slot` to `out`, and then `next` to the start of `slot`, in one pass. Bytes
/// of the slot that were taken and not replaced are then unspecified. `is_uncached` says that `out`
/// and `next` belong to an array of [`NON_TEMPORAL_BYTES`] or more.
///
/// # Safety
///
/// `out` can be written and `next` read for their lengths, `slot` can be both for the longer one,
/// and no two overlap.
#[inline]
pub unsafe fn trade(
    slot: *mut u8,
    out: (*mut u8, usize),
    next: (*const u8, usize),
    is_uncached: bool,
) {
    let loops = if is_uncached { &selected_loops().uncached() } else { selected_loops() };
    // SAFETY: the caller vouches for the ranges, and the CPU has the level.
    unsafe { loops.trade(slot, out, next) }
}

impl TradeLoops {
    pub fn uncached(self) -> Self {
        Self { both: self.both_uncached, ..self }
    }

    pub fn non_temporal(self) -> Self {
        Self { take: self.take_non_temporal, ..self }
    }

    /// # Safety
    ///
    /// As for [`trade`], and the CPU must have the level of these loops.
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
