//! How a program names memory: an [`Area`], and a range of bytes in it.

use std::ops::Range;

/// The kinds of memory that a program can address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Input,
    Output,
    /// The slice's slot in this rank's staging pool, which the ranks of its host can read. In a
    /// call on a GPU, that is the device pool.
    Pool,
    /// The slice's private memory, which is always on the host.
    Scratch,
    /// The bytes that the program's n-th loan describes.
    Loan(u32),
    /// That description itself, as a message carries it.
    LoanWords(u32),
}

/// A range of bytes in an [`Area`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub area: Area,
    pub at: usize,
    pub len: usize,
}

impl Extent {
    pub const EMPTY: Self = Self { area: Area::Scratch, at: 0, len: 0 };

    pub fn new(area: Area, range: Range<usize>) -> Self {
        Self { area, at: range.start, len: range.len() }
    }

    pub fn part(self, range: Range<usize>) -> Self {
        Self { at: self.at + range.start, len: range.len(), ..self }
    }

    /// If `other` starts inside this extent: the part of this extent that the two share.
    pub(super) fn overlap_from_start_of(self, other: Self) -> Option<Range<usize>> {
        let start = other.at.checked_sub(self.at).filter(|_| self.area == other.area)?;
        (start < self.len).then(|| start..self.len.min(start + other.len))
    }
}
