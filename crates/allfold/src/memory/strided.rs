//! Describes where the bytes of one array lie in its storage, contiguous or strided, and tests arrays
//! for overlap. It is pure arithmetic, and touches no memory.

use std::ops::Range;

use crate::device::{MAX_AXES, Strides};
use crate::error::{Error, Result};

/// Equal runs of adjacent bytes, one for each index into `axes`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Strided {
    /// Where the first run starts.
    offset: usize,
    run: usize,
    /// Outermost first. Empty if the view is contiguous.
    axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Axis {
    len: usize,
    stride: isize,
}

impl Strided {
    pub fn contiguous(offset: usize, bytes: usize) -> Self {
        Self { offset, run: bytes, axes: Vec::new() }
    }

    /// A view into this contiguous one, given in elements of `size` bytes. `None` if any part of
    /// it lies outside.
    pub fn strided(&self, size: usize, first: usize, axes: &[(usize, isize)]) -> Option<Self> {
        if axes.iter().any(|&(len, _)| len == 0) {
            return Some(Self::contiguous(self.offset, 0));
        }
        let (mut low, mut high, mut bytes) = (first as i128, first as i128, size);
        for &(len, stride) in axes {
            bytes = bytes.checked_mul(len).filter(|&b| b <= isize::MAX as usize)?;
            let reach = (len - 1) as i128 * stride as i128;
            low += reach.min(0);
            high += reach.max(0);
        }
        if low < 0 || high >= (self.run / size) as i128 {
            return None;
        }
        let mut layout = Self::contiguous(self.offset + first * size, size);
        for &(len, stride) in axes.iter().rev().filter(|&&(len, _)| len > 1) {
            layout.repeat(len, stride * size as isize);
        }
        Some(layout)
    }

    /// Elements of `size` bytes from address `first`, with strides in bytes, and the addresses that
    /// they span. `None` if those are out of range.
    #[inline]
    pub fn at_address(
        first: usize,
        size: usize,
        axes: &[(usize, isize)],
    ) -> Option<(Self, Range<usize>)> {
        if size == 0 || axes.iter().any(|&(len, _)| len == 0) {
            return Some((Self::contiguous(first, 0), first..first));
        }
        let (mut low, mut bytes) = (isize::try_from(first).ok()?, isize::try_from(size).ok()?);
        let mut high = low.checked_add(bytes)?;
        let mut layout = Self::contiguous(first, size);
        for &(len, stride) in axes.iter().rev().filter(|&&(len, _)| len > 1) {
            bytes = bytes.checked_mul(len.try_into().ok()?)?;
            let reach = stride.checked_mul(len as isize - 1)?;
            (low, high) = (low.checked_add(reach.min(0))?, high.checked_add(reach.max(0))?);
            layout.repeat(len, stride);
        }
        (low > 0).then_some((layout, low as usize..high as usize))
    }

    /// Takes in `next`, if both are contiguous and it starts where this ends. Returns whether it did.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let is_adjacent =
            self.is_contiguous() && next.is_contiguous() && self.offset + self.run == next.offset;
        if is_adjacent {
            self.run += next.run;
        }
        is_adjacent
    }

    /// Adds an outermost axis, merged with the next where that keeps the order of the bytes.
    fn repeat(&mut self, len: usize, stride: isize) {
        match self.axes.first_mut() {
            None if stride == self.run as isize => self.run *= len,
            Some(inner) if inner.stride.checked_mul(inner.len as isize) == Some(stride) => {
                inner.len *= len;
            }
            _ => self.axes.insert(0, Axis { len, stride }),
        }
    }

    /// The `len` bytes from logical byte `start`, which must be in range. `None` if no layout
    /// describes them: the range has to cover whole steps of the outermost axis.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let Some((outer, inner)) = self.axes.split_first().filter(|_| len > 0) else {
            let offset = self.offset + if self.is_contiguous() { start } else { 0 };
            return Some(Self::contiguous(offset, len));
        };
        let step = self.bytes() / outer.len;
        if !start.is_multiple_of(step) || !len.is_multiple_of(step) {
            return None;
        }
        let mut layout =
            Self { offset: self.locate(start / self.run), run: self.run, axes: inner.to_vec() };
        if len > step {
            layout.repeat(len / step, outer.stride);
        }
        Some(layout)
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn is_contiguous(&self) -> bool {
        self.axes.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product::<usize>() * self.run
    }

    /// From the lowest byte to past the highest.
    pub fn extent(&self) -> Range<usize> {
        self.axes.iter().fold(self.offset..self.offset + self.run, |extent, axis| {
            let reach = (axis.len - 1) * axis.stride.unsigned_abs();
            match axis.stride < 0 {
                true => extent.start - reach..extent.end,
                false => extent.start..extent.end + reach,
            }
        })
    }

    /// Whether every run starts on a multiple of `bytes`, if the first starts on one.
    pub fn steps_by(&self, bytes: usize) -> bool {
        self.axes.iter().all(|axis| axis.stride.unsigned_abs().is_multiple_of(bytes))
    }

    /// The bytes from logical byte `start` on, as a kernel finds them from the first run.
    pub fn for_kernels(&self, start: usize) -> Result<Strides> {
        let axes = self.axes.len();
        if axes > MAX_AXES {
            return Err(Error::invalid(format_args!(
                "a view of device memory can have {MAX_AXES} strided axes, and this has {axes}"
            )));
        }
        let (start, run, axes) = (start as u64, self.run as u64, axes as u64);
        let mut strides = Strides { start, run, axes, ..Strides::default() };
        for (index, axis) in self.axes.iter().enumerate() {
            (strides.lens[index], strides.strides[index]) = (axis.len as u64, axis.stride as i64);
        }
        Ok(strides)
    }

    fn locate(&self, mut run_index: usize) -> usize {
        let mut offset = self.offset as isize;
        for axis in self.axes.iter().rev() {
            offset += (run_index % axis.len) as isize * axis.stride;
            run_index /= axis.len;
        }
        offset as usize
    }

    /// Covers `len` bytes from logical byte `start`, which must be in range, in order. `visit`
    /// gets each piece's place in the storage, its place in the range, and its length.
    pub fn for_each_run(
        &self,
        start: usize,
        len: usize,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        let Some(inner) = self.axes.last() else {
            return visit(self.offset + start, 0, len);
        };
        let (mut index, mut skip, mut done) = (start / self.run, start % self.run, 0);
        while done < len {
            let mut offset = self.locate(index);
            for _ in index % inner.len..inner.len {
                let piece = (self.run - skip).min(len - done);
                visit(offset + skip, done, piece);
                done += piece;
                if done == len {
                    return;
                }
                (index, skip) = (index + 1, 0);
                offset = offset.wrapping_add_signed(inner.stride);
            }
        }
    }

    /// Whether two logical bytes may be the same byte. A false positive needs axes that interleave.
    #[inline]
    pub fn may_repeat_bytes(&self) -> bool {
        if self.is_contiguous() {
            return false;
        }
        let (_, axes) = self.ascending();
        let mut reach = self.run;
        axes.iter().rev().any(|&(len, stride)| {
            let collides = stride < reach;
            reach += (len - 1) * stride;
            collides
        })
    }

    /// Whether the two views have a byte in common. Exact.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, others) = (self.extent(), other.extent());
        if own.start.max(others.start) >= own.end.min(others.end) {
            return false;
        }
        let ((own_start, own_axes), (other_start, other_axes)) =
            (self.ascending(), other.ascending());
        let footprint = |start, run, axes| Footprint { start, run, axes };
        footprint(own_start, self.run, &own_axes).meets(footprint(
            other_start,
            other.run,
            &other_axes,
        ))
    }

    /// The same bytes from the lowest one, with positive strides, the largest first.
    fn ascending(&self) -> (usize, Vec<(usize, usize)>) {
        let mut start = self.offset;
        let mut axes = Vec::new();
        for axis in &self.axes {
            start -= (axis.len - 1) * axis.stride.min(0).unsigned_abs();
            axes.push((axis.len, axis.stride.unsigned_abs()));
        }
        axes.sort_unstable_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        (start, axes)
    }
}

/// Finds two of `arrays` that have a byte in common, among the pairs whose labels `conflict`.
/// It sorts them by address, and compares only those whose extents meet.
pub(super) fn find_overlap<'a, L: Copy>(
    arrays: impl Iterator<Item = (&'a Strided, L)>,
    conflict: impl Fn(L, L) -> bool,
) -> Option<[L; 2]> {
    let mut sorted: Vec<_> = arrays.map(|(array, label)| (array.extent(), array, label)).collect();
    sorted.sort_by_key(|(extent, ..)| extent.start);
    sorted.iter().enumerate().find_map(|(index, (extent, array, label))| {
        let mut later = sorted[index + 1..].iter().take_while(|next| next.0.start < extent.end);
        let other = later.find(|next| conflict(*label, next.2) && array.overlaps(next.1))?;
        Some([*label, other.2])
    })
}

#[derive(Clone, Copy)]
struct Footprint<'a> {
    start: usize,
    run: usize,
    axes: &'a [(usize, usize)],
}

impl Footprint<'_> {
    fn end(&self) -> usize {
        let reach: usize = self.axes.iter().map(|(len, step)| (len - 1) * step).sum();
        self.start + reach + self.run
    }

    fn widest_stride(&self) -> usize {
        self.axes.first().map_or(0, |&(_, stride)| stride)
    }

    fn meets(self, other: Self) -> bool {
        if self.end() <= other.start || other.end() <= self.start {
            return false;
        }
        if self.widest_stride() < other.widest_stride() {
            return other.meets(self);
        }
        let Some((&(len, stride), axes)) = self.axes.split_first().filter(|(a, _)| a.1 > 0) else {
            return true;
        };
        // Interleaved views, such as two columns, differ modulo their strides.
        let strides = self.axes.iter().chain(other.axes);
        let period = strides.fold(0, |period, &(_, stride)| gcd(period, stride));
        let gap = (other.start % period + period - self.start % period) % period;
        if self.run <= gap && gap + other.run <= period {
            return false;
        }
        let row = |index: usize| Footprint { start: self.start + index * stride, axes, ..self };
        let first = other.start.saturating_sub(row(0).end()) / stride;
        let last = ((other.end() - self.start) / stride).min(len - 1);
        (first..=last).any(|index| row(index).meets(other))
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
