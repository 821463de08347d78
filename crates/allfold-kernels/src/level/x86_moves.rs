//! Ways to copy that only x86-64 has: string moves (`rep movsb`), and non-temporal stores.

use std::arch::x86_64::*;

use crate::copy_loops::LINE_BYTES;
use crate::instruction_set::InstructionSet;
use crate::trade_loops::TradeLoops;

/// Up to this, a loop of vector moves has finished before a string move has got going.
const SHORT_BYTES: usize = 4 << 10;

/// Whether `rep movsb` beats vector moves on cache lines that another core holds. On Zen 5 it does
/// by a fifth, even against a trade. On older Zens it is three times slower between dies.
pub fn has_fast_strings() -> bool {
    const ZEN_5: u32 = 0x1a;
    #[allow(unused_unsafe)]
    // SAFETY: every x86-64 CPU has these two leaves.
    let (vendor, model) = unsafe { (__cpuid(0), __cpuid(1)) };
    let family = (model.eax >> 8 & 0xf) + (model.eax >> 20 & 0xff);
    vendor.ebx.to_le_bytes() == *b"Auth" && family >= ZEN_5
}

/// A string move writes whole lines without fetching them, so nobody has to hand them back.
pub const STRING_TRADE_LOOPS: TradeLoops = TradeLoops {
    take: trade_strings::<true, false>,
    give: trade_strings::<false, true>,
    both: trade_strings::<true, true>,
    take_non_temporal: take_blocks_non_temporal::<false>,
    hands_back: false,
};

/// A [`CopyLong`](crate::copy_loops::CopyLong).
pub unsafe fn copy_string<I: InstructionSet>(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller has the same contract.
    unsafe {
        if bytes > SHORT_BYTES {
            move_string(from, to, bytes)
        } else {
            I::copy_long(from, to, bytes)
        }
    }
}

/// A [`TradeBlocks`](crate::trade_loops::TradeBlocks).
unsafe fn trade_strings<const TAKES: bool, const GIVES: bool>(
    slot: *mut u8,
    out: *mut u8,
    next: *const u8,
    bytes: usize,
) {
    // SAFETY: the caller vouches for the ranges that are used.
    unsafe {
        if TAKES && bytes > 0 {
            move_string(slot, out, bytes);
        }
        if GIVES && bytes > 0 {
            move_string(next, slot, bytes);
        }
    }
}

/// Has the contract of [`copy`](crate::copy()). Its stores come before any later store, as those of
/// a loop do.
#[inline(always)]
unsafe fn move_string(from: *const u8, to: *mut u8, bytes: usize) {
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
pub unsafe fn take_blocks_non_temporal<const HANDS_BACK: bool>(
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
