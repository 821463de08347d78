//! Ways to copy that only x86-64 has: string moves (`rep movsb`), and non-temporal stores.

use std::arch::x86_64::*;

use crate::copy_loops::LINE_BYTES;

/// Has the contract of [`copy`](crate::copy()). Its stores come before any later store, as those of
/// a loop do.
pub unsafe fn move_string(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for the ranges, and Rust keeps the direction flag clear.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") bytes => _,
            options(nostack, preserves_flags),
        );
    }
}

/// A [`TradeBlocks`](crate::trade_loops::TradeBlocks) that only takes, with non-temporal stores.
pub unsafe fn take_non_temporal<const HANDS_BACK: bool>(
    slot: *mut u8,
    out: *mut u8,
    _: *const u8,
    bytes: usize,
) {
    // Such stores are slow unless they fill a line at a time.
    let mut at = (out.addr().wrapping_neg() % LINE_BYTES).min(bytes);
    // SAFETY: every access is below `bytes`, the streaming stores are aligned, and the fence puts
    // them before whatever follows.
    unsafe {
        out.copy_from_nonoverlapping(slot, at);
        while bytes - at >= LINE_BYTES {
            for part in (at..at + LINE_BYTES).step_by(size_of::<__m128i>()) {
                _mm_stream_si128(out.add(part).cast(), _mm_loadu_si128(slot.add(part).cast()));
            }
            if HANDS_BACK {
                slot.add(at).write_volatile(0);
            }
            at += LINE_BYTES;
        }
        _mm_sfence();
        out.add(at).copy_from_nonoverlapping(slot.add(at), bytes - at);
    }
}
