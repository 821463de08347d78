//! The arguments of a fold, and how a kernel reads its sources.

use crate::rule::Rule;

/// The most sources that one fold takes.
pub const MAX_SOURCES: usize = 1024;

// An average of 8-bit integers divides by the count as an `i16`.
const _: () = assert!(MAX_SOURCES <= i16::MAX as usize);

/// The arguments of [`Fold::run`](crate::Fold::run), which states what makes them valid.
#[derive(Clone, Copy)]
pub(crate) struct FoldArgs<'a> {
    pub sources: &'a [*const u8],
    pub factors: &'a [f64],
    pub dests: &'a [*mut u8],
    pub bytes: usize,
    /// What an average divides by. It is the number of sources, unless those are partial sums.
    pub count: usize,
}

/// One source of a fold, with its factor.
#[derive(Clone, Copy)]
pub(super) struct FoldSource {
    pub start: *const u8,
    pub factor: f64,
}

/// `index` is below the number of sources.
#[inline(always)]
pub(super) unsafe fn source<R: Rule>(args: &FoldArgs, index: usize) -> FoldSource {
    // SAFETY: valid arguments have a factor for each source, if the rule uses them.
    unsafe {
        FoldSource {
            start: *args.sources.get_unchecked(index),
            factor: if R::HAS_FACTORS { *args.factors.get_unchecked(index) } else { 1.0 },
        }
    }
}

/// Reading through this is `read_unaligned` without its debug checks, which slow the build a lot.
#[repr(C, packed)]
struct Unaligned<T>(T);

impl FoldSource {
    /// Reads a lane of the block at `at`, which must be within `args.bytes`.
    #[inline(always)]
    pub unsafe fn load<R: Rule>(self, at: usize, lane: usize, count: usize) -> R::Acc {
        // SAFETY: the caller vouches for the address, and any bits are a valid lane.
        let lane = unsafe {
            (*self.start.wrapping_add(at).cast::<Unaligned<R::Lane>>().wrapping_add(lane)).0
        };
        R::enter(lane, self.factor, count)
    }
}
