//! A copy that is inlined for short ranges, and uses the selected
//! [`CopyMethod`](crate::CopyMethod) for long ones.

use crate::copy_loops::{BLOCK_BYTES, copy_ends};
use crate::level::selected_loops;

/// Copies `bytes` bytes.
///
/// # Safety
///
/// That many can be read at `from` and written at `to`, and the two ranges don't overlap.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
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
            _ => (selected_loops().copy_long)(from, to, bytes),
        }
    }
}
