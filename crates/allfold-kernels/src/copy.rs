//! A copy made of plain vector moves.
//!
//! libc's `memcpy` switches to `rep movsb` for long copies, which is about three times slower on
//! cache lines that a core on another die holds.

use std::sync::LazyLock;

use crate::copy_loops::{BLOCK_BYTES, CopyLong, copy_ends};
use crate::level::Level;

/// Copies `bytes` bytes.
///
/// # Safety
///
/// That many can be read at `from` and written at `to`, and the two ranges don't overlap.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    static COPY_LONG: LazyLock<CopyLong> = LazyLock::new(|| Level::best().copy_long);
    // SAFETY: the caller vouches for the ranges, each arm has a length that its callee takes, and
    // the CPU has the level.
    unsafe {
        match bytes {
            0 => {}
            1 => *to = *from,
            2..4 => copy_ends::<2>(from, to, bytes),
            4..8 => copy_ends::<4>(from, to, bytes),
            8..=16 => copy_ends::<8>(from, to, bytes),
            17..=32 => copy_ends::<16>(from, to, bytes),
            33..=64 => copy_ends::<32>(from, to, bytes),
            65..=BLOCK_BYTES => copy_ends::<64>(from, to, bytes),
            _ => COPY_LONG(from, to, bytes),
        }
    }
}
