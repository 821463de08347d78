//! How users divide a buffer between ranks.

/// How a buffer divides into one block for each rank, in rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split<'a> {
    /// Blocks of equal length.
    Even,
    /// The number of elements in each block.
    Counts(&'a [usize]),
}

impl<'a> Split<'a> {
    #[inline(always)]
    pub(super) fn counts(self) -> Option<&'a [usize]> {
        match self {
            Self::Even => None,
            Self::Counts(counts) => Some(counts),
        }
    }
}
