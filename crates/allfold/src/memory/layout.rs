//! Describes where the bytes of a view lie: in one array, or in a list of arrays that a call treats
//! as one operand. It is pure arithmetic, and touches no memory.

use std::sync::Arc;

use super::strided::{Strided, find_overlap};
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Array(Strided),
    List(Arc<List>),
}

/// Two or more arrays, none of them empty, whose bytes count one array after another.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct List {
    arrays: Vec<Strided>,
    /// For each array, the logical byte after its last.
    ends: Vec<usize>,
    may_repeat_bytes: bool,
}

impl Layout {
    pub fn contiguous(offset: usize, bytes: usize) -> Self {
        Self::Array(Strided::contiguous(offset, bytes))
    }

    /// The bytes of these arrays, in order. Adjacent ones merge, so the chunks of one array give
    /// that array again. `None` if the length is out of range.
    pub fn join(mut arrays: Vec<Strided>) -> Option<Self> {
        arrays.retain(|array| array.bytes() > 0);
        arrays.dedup_by(|next, last| last.absorb(next));
        if arrays.len() < 2 {
            return Some(arrays.pop().map_or(Self::contiguous(0, 0), Self::Array));
        }
        let (mut ends, mut end) = (Vec::with_capacity(arrays.len()), 0isize);
        for array in &arrays {
            end = end.checked_add_unsigned(array.bytes())?;
            ends.push(end as usize);
        }
        let may_repeat_bytes = arrays.iter().any(Strided::may_repeat_bytes)
            || find_overlap(arrays.iter().map(|array| (array, ())), |(), ()| true).is_some();
        Some(Self::List(Arc::new(List { arrays, ends, may_repeat_bytes })))
    }

    #[inline]
    pub fn arrays(&self) -> &[Strided] {
        match self {
            Self::Array(array) => std::slice::from_ref(array),
            Self::List(list) => &list.arrays,
        }
    }

    /// `None` for a list.
    #[inline]
    pub fn array(&self) -> Option<&Strided> {
        match self {
            Self::Array(array) => Some(array),
            Self::List(_) => None,
        }
    }

    /// The one array, as the CUDA kernels take no list.
    pub fn for_kernels(&self) -> Result<&Strided> {
        self.array().ok_or_else(|| Error::invalid("a list in device memory must lie end to end"))
    }

    /// Where the bytes start, if they are all adjacent.
    #[inline]
    pub fn contiguous_offset(&self) -> Option<usize> {
        self.array().filter(|array| array.is_contiguous()).map(Strided::offset)
    }

    /// The same for the `len` bytes from logical byte `start`.
    #[inline(never)]
    pub fn offset_of_run(&self, start: usize, len: usize) -> Option<usize> {
        let (array, start, within) = self.pieces(start, len).next()?;
        (within == len && array.is_contiguous()).then(|| array.offset() + start)
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        match self {
            Self::Array(array) => array.bytes(),
            Self::List(list) => list.ends[list.ends.len() - 1],
        }
    }

    /// The `len` bytes from logical byte `start`, which must be in range. `None` if that cuts
    /// through a row of a strided array.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        if let Self::Array(array) = self {
            return array.slice(start, len).map(Self::Array);
        }
        let slices = self.pieces(start, len).map(|(array, start, len)| array.slice(start, len));
        Self::join(slices.collect::<Option<_>>()?)
    }

    /// See [`Strided::for_each_run`].
    #[inline]
    pub fn for_each_run(
        &self,
        start: usize,
        len: usize,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        let mut before = 0;
        for (array, start, len) in self.pieces(start, len) {
            array.for_each_run(start, len, |offset, done, len| visit(offset, before + done, len));
            before += len;
        }
    }

    /// Cuts a range of logical bytes into an array, a start in it and a length, for each array that
    /// the range meets.
    fn pieces(&self, start: usize, len: usize) -> impl Iterator<Item = (&Strided, usize, usize)> {
        let (first, mut skip) = match self {
            Self::Array(_) => (0, start),
            Self::List(list) => match list.ends.partition_point(|&end| end <= start) {
                0 => (0, start),
                first => (first, start - list.ends[first - 1]),
            },
        };
        let mut left = len;
        self.arrays()[first..].iter().map_while(move |array| {
            let start = std::mem::take(&mut skip);
            let len = left.min(array.bytes().saturating_sub(start));
            left -= len;
            (len > 0).then_some((array, start, len))
        })
    }

    /// Whether two logical bytes may be the same byte.
    #[inline]
    pub fn may_repeat_bytes(&self) -> bool {
        match self {
            Self::Array(array) => array.may_repeat_bytes(),
            Self::List(list) => list.may_repeat_bytes,
        }
    }

    /// Whether the two have a byte in common. Exact.
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self.arrays(), other.arrays()) {
            ([one], many) | (many, [one]) => many.iter().any(|array| array.overlaps(one)),
            (own, others) => {
                let own = own.iter().map(|array| (array, true));
                let all = own.chain(others.iter().map(|array| (array, false)));
                find_overlap(all, |is_own, is_own_too| is_own != is_own_too).is_some()
            }
        }
    }
}
