//! What the loops over one block have in common.

use crate::rule::Rule;

/// Room for a block, and never less than a cache line.
#[repr(C, align(64))]
pub(super) struct BlockBuffer<const BYTES: usize>([u8; BYTES]);

impl<const BYTES: usize> BlockBuffer<BYTES> {
    pub const fn lanes<R: Rule>() -> usize {
        let lanes = BYTES.div_ceil(size_of::<R::Lane>());
        assert!(lanes * size_of::<R::Lane>() <= size_of::<Self>());
        assert!(lanes * size_of::<R::Acc>() <= size_of::<[Self; 2]>());
        lanes
    }
}

/// Keeps the compiler from unrolling a loop that runs only a few times, at no cost at run time.
#[inline(always)]
pub(super) fn do_not_unroll() {
    // SAFETY: there are no instructions.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) }
}
