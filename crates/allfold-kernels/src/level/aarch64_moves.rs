//! What stands in for x86-64's string moves and non-temporal stores on Arm.

use crate::trade_loops::trade_blocks;

/// Has the contract of [`copy`](crate::copy()).
pub unsafe fn move_string(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller has the same contract.
    unsafe { to.copy_from_nonoverlapping(from, bytes) }
}

/// A [`TradeBlocks`](crate::trade_loops::TradeBlocks) that only takes. Its stores are ordinary ones,
/// since Arm's cores stop caching a long run of stores by themselves.
pub unsafe fn take_non_temporal<const HANDS_BACK: bool>(
    slot: *mut u8,
    out: *mut u8,
    next: *const u8,
    bytes: usize,
) {
    // SAFETY: the caller has the same contract.
    unsafe {
        match HANDS_BACK {
            true => trade_blocks::<true, false>(slot, out, next, bytes),
            false => move_string(slot, out, bytes),
        }
    }
}
