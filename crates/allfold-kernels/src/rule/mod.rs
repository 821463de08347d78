//! What each op does to one element.
//!
//! Every method is `#[inline(always)]`, so that it is compiled with the instruction set of the
//! kernel that calls it.

pub mod float;
pub mod integer;
pub mod order;

/// One op on one type: `leave(combine(enter(a), enter(b)))` for two sources.
pub(super) trait Rule: 'static {
    /// An element as it lies in memory, or a few that are folded together. Any bits are valid.
    type Lane: Copy;
    /// A partial result.
    type Acc: Copy;
    /// The same rule for lanes of one element.
    type Single: Rule;

    /// Whether the result depends on the thread's floating-point mode.
    const ROUNDS: bool = false;
    /// Whether `enter` uses the factor.
    const HAS_FACTORS: bool = false;
    /// Whether the rule is common enough to pay for kernels of 3, 4 and 8 sources in code size.
    const IS_HOT: bool = false;

    /// Converts the lane of one of `count` sources.
    fn enter(lane: Self::Lane, factor: f64, count: usize) -> Self::Acc;
    /// Joins two subtrees. The left one holds the lower ranks.
    fn combine(left: Self::Acc, right: Self::Acc) -> Self::Acc;
    /// Converts the result of all `count` sources.
    fn leave(acc: Self::Acc, count: usize) -> Self::Lane;
}
