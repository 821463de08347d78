//! Checked ranges of memory that a GPU can address, and the copies and folds between them.
//!
//! The work is only queued. Whoever queues it must keep the memory until an event says that it has
//! run, or hand the memory to [`release_after`](crate::device::release_after).

use std::ptr::without_provenance_mut;

use allfold_kernels::{DType, Op};

use super::layout::Layout;
use super::span::{BadRange, Span};
use crate::device::{CudaStream, Extent, Operand, PinnedBlock, Strides};
use crate::error::{Error, Result};

/// A range of a borrow, an extent or a pinned block, indexed by logical byte like a [`Span`].
///
/// The span inside only does the range arithmetic. Its addresses are the device's, and the host
/// never dereferences them.
#[derive(Clone, Copy)]
pub(crate) struct DeviceSpan<'a>(Span<'a>);

fn out_of_range() -> Error {
    Error::invalid("a peer's lengths or offsets are out of range")
}

impl<'a> DeviceSpan<'a> {
    // SAFETY: it has no bytes.
    pub const EMPTY: Self = unsafe { Self::flat(0, 0) };

    /// # Safety
    /// For `'a`, the device must be able to read and write `len` bytes at `address`.
    const unsafe fn flat(address: u64, len: usize) -> Self {
        // SAFETY: the host never accesses the bytes of this span.
        Self(unsafe { Span::flat(without_provenance_mut(address as usize), len, true) })
    }

    pub fn of_extent(extent: &'a Extent) -> Self {
        // SAFETY: the span borrows the extent, which keeps the memory alive.
        unsafe { Self::flat(extent.address(), extent.len()) }
    }

    pub fn of_block(block: &'a PinnedBlock) -> Self {
        // SAFETY: the span borrows the block, which keeps the memory alive.
        unsafe { Self::flat(block.address(), block.len()) }
    }

    /// # Safety
    /// For `'a`, the bytes that `layout` picks from `storage` must be device memory that nobody
    /// else uses in a way that conflicts with this access.
    pub(super) unsafe fn of_layout(storage: u64, layout: &'a Layout, is_writable: bool) -> Self {
        // SAFETY: the caller vouches for the bytes, and the host never touches them.
        Self(unsafe {
            Span::of_layout(without_provenance_mut(storage as usize), layout, is_writable)
        })
    }

    pub fn len(self) -> usize {
        self.0.len()
    }

    pub fn part(self, start: usize, len: usize) -> Result<Self> {
        self.0.part(start, len).map(Self).map_err(|BadRange| out_of_range())
    }

    /// Whether these are the same bytes, given that they are either that or disjoint.
    pub fn is_same_as(self, other: DeviceSpan<'_>) -> bool {
        self.0.is_same_as(other.0)
    }

    fn first_byte(self) -> u64 {
        self.0.first_byte().addr() as u64
    }

    fn operand(self) -> Result<Operand> {
        let Some((storage, layout, start)) = self.0.strided() else {
            return Ok(Operand { address: self.first_byte(), strides: Strides::default() });
        };
        let array = layout.for_kernels()?;
        let address = (storage.addr() + array.offset()) as u64;
        Ok(Operand { address, strides: array.for_kernels(start)? })
    }

    /// Queues a copy to `to`, unless they are the same bytes. It fails if the lengths differ, or if
    /// contiguous spans overlap in part. Strided spans must be the same bytes or disjoint.
    pub fn copy_to(self, to: DeviceSpan<'_>, stream: &CudaStream) -> Result<()> {
        if self.len() == to.len() && (self.len() == 0 || self.is_same_as(to)) {
            return Ok(());
        }
        let distance =
            self.0.address().zip(to.0.address()).map(|(a, b)| a.addr().abs_diff(b.addr()));
        let overlaps = distance.is_some_and(|distance| distance < self.len());
        if self.len() != to.len() || !to.0.is_writable() || overlaps {
            return Err(out_of_range());
        }
        // SAFETY: both are valid for `len` bytes, and `to` may be written.
        unsafe { stream.copy(self.operand()?, to.operand()?, self.len()) }
    }

    /// Queues a fill with zeroes. The span must be contiguous.
    pub fn zero(self, stream: &CudaStream) -> Result<()> {
        if !self.0.is_contiguous() || !self.0.is_writable() {
            return Err(out_of_range());
        }
        // SAFETY: the span is valid for `len` bytes, and may be written.
        unsafe { stream.zero(self.first_byte(), self.len()) }
    }

    /// Queues a fold of `sources` into `dest`, which is either the same bytes as a source, or
    /// disjoint from all. It and one source may be strided.
    ///
    /// With `to_f32`, the sources are half floats whose result is not rounded. `dest` is then twice
    /// as long, contiguous, and disjoint from them.
    pub fn fold(
        (dtype, op): (DType, Op),
        sources: &[DeviceSpan<'_>],
        factors: &[f64],
        (dest, to_f32): (DeviceSpan<'_>, bool),
        stream: &CudaStream,
    ) -> Result<()> {
        let len = sources.first().map_or(0, |source| source.len());
        // A kernel that meets a misaligned address fails the whole context.
        let fits = |span: &DeviceSpan<'_>, growth: usize| {
            let alignment = (growth * dtype.alignment()) as u64;
            span.len() == growth * len && span.first_byte().is_multiple_of(alignment)
        };
        let takes_result = fits(&dest, 1 + usize::from(to_f32))
            && dest.0.is_writable()
            && (dest.0.is_contiguous() || !to_f32);
        if !sources.iter().all(|source| fits(source, 1)) || !takes_result {
            return Err(out_of_range());
        }
        let sources = sources.iter().map(|span| span.operand()).collect::<Result<Vec<_>>>()?;
        // SAFETY: every operand is a live span of the length that the kernel uses, and `dest` is
        // writable.
        unsafe { stream.fold((dtype, op), (&sources, dest.operand()?), factors, len, to_f32) }
    }
}
