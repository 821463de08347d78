//! Lets calls use memory that another language has allocated, such as NumPy arrays and PyTorch
//! tensors.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use allfold_kernels::DType;

use super::access::Access;
use super::borrow::Borrow;
use super::borrow_table::Holder;
use super::buffer::Buffer;
use super::layout::Layout;
use super::span::Span;
use super::storage::{ForeignMemory, Storage, View};
use super::strided::{Strided, find_overlap};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::stream::{Order, Stream, Work};
use crate::sync::Mutex;
use crate::sys::fork::ForkGuard;

/// An array, as its own library describes it.
pub struct Foreign<'a> {
    /// The element whose indices are all zero.
    pub first: *mut u8,
    /// [`DType::Opaque`] for a type that can only be moved.
    pub dtype: DType,
    /// The bytes in an element.
    pub unit: usize,
    /// The length and the stride in bytes of each axis, outermost first.
    pub axes: &'a [(usize, isize)],
    /// Whether calls may write to it.
    pub is_writable: bool,
    /// `None` on the host.
    pub cuda: Option<OnDevice>,
}

/// Where an array in CUDA memory is.
#[derive(Clone, Copy)]
pub struct OnDevice {
    /// The GPU that holds it.
    pub device: Device,
    /// A raw stream of that GPU. A call comes after the work that is on it when the call is made.
    pub stream: usize,
}

/// An array, or a list of arrays, that calls can use.
#[derive(Clone)]
pub struct Region {
    pub(crate) view: View,
    pub(crate) dtype: DType,
    pub(crate) unit: usize,
    pub(crate) len: usize,
    pub(crate) is_writable: bool,
    cuda: Option<OnDevice>,
}

/// An array that one blocking call has borrowed. It shares nothing, so it costs less than a
/// [`Region`].
pub struct Lease<'a> {
    storage: &'a Storage,
    id: u64,
    /// Address zero, with the array's provenance.
    origin: *mut u8,
    layout: Layout,
    is_written: bool,
    pub(crate) dtype: DType,
}

// SAFETY: the pointer is used only under the borrow that this holds.
unsafe impl Send for Lease<'_> {}

/// Keeps the regions of queued calls borrowed, even once the calls have ended. Whether an unordered
/// use of the same bytes is refused then does not depend on timing.
#[derive(Default)]
pub struct KeptBorrows(pub(crate) Vec<Borrow>);

/// Keeps the borrows of foreign memory by address, so that two wrappers of one array alias.
/// A process needs one.
pub struct AddressSpace {
    all: View,
    /// Buffers of group memory that the other language may wrap: their ends, by their starts.
    shared: Mutex<BTreeMap<usize, (usize, Weak<Storage>)>>,
    fork_guard: ForkGuard,
}

impl Default for AddressSpace {
    fn default() -> Self {
        Self {
            all: View::of_address_space(),
            shared: Mutex::default(),
            fork_guard: ForkGuard::new(),
        }
    }
}

impl AddressSpace {
    /// Whether this is a forked child's copy, whose borrows never end. The child needs its own.
    pub fn is_inherited(&self) -> bool {
        self.fork_guard.is_inherited()
    }

    /// Returns the address of a whole buffer from [`Group::alloc`](crate::Group::alloc). Regions
    /// inside it are then used in place by peers. They are borrowed by address like any other, so
    /// the buffer's own guards do not see their calls.
    pub fn lend(&self, buffer: &Buffer<u8>) -> usize {
        let start = buffer.view.storage_start().expose_provenance();
        let mut shared = self.shared.lock();
        shared.retain(|_, (_, storage)| storage.strong_count() > 0);
        shared.insert(start, (start + buffer.len, Arc::downgrade(&buffer.view.storage)));
        start
    }

    /// Any thread may drop `owner`, also under a group's locks.
    ///
    /// # Safety
    /// The array must stay valid as long as `owner` lives, and may be written if it says so.
    /// While a call has it, no Rust reference to it may be used. Its stream must outlive the
    /// region.
    #[inline]
    pub unsafe fn region(
        &self,
        array: &Foreign<'_>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<Region> {
        let &Foreign { first, dtype, unit, axes, is_writable, cuda } = array;
        let placed = Strided::at_address(first.addr(), unit, axes);
        let is_sized = dtype.is_opaque() || unit == dtype.size();
        let Some((array, addresses)) = placed.filter(|_| is_sized) else {
            return Err(Error::invalid("the array has no memory, or describes it wrongly"));
        };
        // Exposed, since a list reaches all of its arrays from one origin.
        first.expose_provenance();
        let foreign = ForeignMemory {
            origin: first.with_addr(0),
            device: cuda.map(|cuda| cuda.device),
            shared: self.buffer_around(addresses).filter(|_| cuda.is_none()),
            _owner: owner,
        };
        let len = array.bytes().checked_div(unit).unwrap_or(0);
        let (storage, layout) = (Arc::clone(&self.all.storage), Layout::Array(array));
        let view = View { storage, layout, foreign: Some(foreign) };
        Ok(Region { view, dtype, unit, len, is_writable, cuda })
    }

    /// Whether a call has borrowed any of these addresses.
    pub fn is_borrowed(&self, addresses: Range<usize>) -> bool {
        let layout = Layout::contiguous(addresses.start, addresses.len());
        self.all.storage.borrow_table.lock().is_borrowed(&layout)
    }

    /// Borrows an array of numbers for the blocking call `name`. `None` if anything is unusual,
    /// such as group memory or bytes that another call has; a [`Region`] then serves, or says why
    /// not.
    ///
    /// # Safety
    /// The array must stay valid as long as the lease, and may be written if it says so.
    /// Meanwhile no Rust reference to it may be used.
    #[inline(always)]
    pub unsafe fn lease(
        &self,
        array: &Foreign<'_>,
        name: &'static str,
        is_written: bool,
    ) -> Option<Lease<'_>> {
        let &Foreign { first, dtype, unit, axes, is_writable, cuda } = array;
        if is_written && !is_writable || dtype.is_opaque() || unit != dtype.size() || cuda.is_some()
        {
            return None;
        }
        let (array, addresses) = Strided::at_address(first.addr(), unit, axes)?;
        if self.buffer_around(addresses).is_some() {
            return None;
        }
        let (storage, layout) = (&*self.all.storage, Layout::Array(array));
        let access = if is_written { Access::Write } else { Access::Read };
        let id = storage.borrow_table.lock().hold(&layout, access, &Holder::Caller(name)).ok()?;
        Some(Lease { storage, id, origin: first.with_addr(0), layout, is_written, dtype })
    }

    #[inline]
    fn buffer_around(&self, addresses: Range<usize>) -> Option<Arc<Storage>> {
        let shared = self.shared.lock();
        let (_, (end, storage)) = shared.range(..=addresses.start).next_back()?;
        (addresses.end <= *end).then(|| storage.upgrade())?
    }
}

impl Lease<'_> {
    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: the caller of `lease` keeps the array valid, and the borrow table admits no borrow
        // that conflicts.
        unsafe { Span::of_layout(self.origin, &self.layout, self.is_written) }
    }

    /// Whether its elements lie side by side, in order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.span().is_contiguous()
    }
}

impl Drop for Lease<'_> {
    #[inline]
    fn drop(&mut self) {
        self.storage.borrow_table.lock().release(self.id);
    }
}

impl Drop for KeptBorrows {
    fn drop(&mut self) {
        // In a forked child, the borrow table may be locked for ever.
        if self.0.first().is_some_and(Borrow::is_inherited) {
            std::mem::forget(std::mem::take(&mut self.0));
        }
    }
}

impl Region {
    /// A list of arrays as one region, which calls read and write where they are. Each array is cut
    /// into `rows` equal pieces, and the region has the first piece of each, then the second, and so
    /// on.
    ///
    /// `None` unless they hold one type, are in one place, and can be cut so. On a GPU the pieces
    /// must also lie end to end.
    pub fn join(parts: &[&Self], rows: usize) -> Option<Self> {
        let first = *parts.first()?;
        let is_alike = |part: &&Self| {
            (part.dtype, part.unit, part.view.device())
                == (first.dtype, first.unit, first.view.device())
                && Arc::ptr_eq(&part.view.storage, &first.view.storage)
                && part.len.checked_rem(rows) == Some(0)
                && part.view.check_process().is_ok()
        };
        if !parts.iter().all(is_alike) {
            return None;
        }
        let piece = |row: usize, part: &Self| {
            let (array, bytes) = (part.view.layout.array()?, part.view.bytes() / rows);
            if rows == 1 { Some(array.clone()) } else { array.slice(row * bytes, bytes) }
        };
        let pieces = (0..rows).flat_map(|row| parts.iter().map(move |part| piece(row, part)));
        let layout = Layout::join(pieces.collect::<Option<_>>()?)?;
        let array = layout.array();
        let in_group_memory = |shared: &Arc<Storage>| {
            parts.iter().all(|part| part.view.shared().is_some_and(|it| Arc::ptr_eq(it, shared)))
        };
        let foreign = ForeignMemory {
            origin: std::ptr::with_exposed_provenance_mut(0),
            device: first.view.device(),
            shared: array.and(first.view.shared()).filter(|it| in_group_memory(it)).cloned(),
            _owner: Arc::new(parts.iter().map(|it| it.view.foreign.clone()).collect::<Vec<_>>()),
        };
        if array.is_none() && first.cuda.is_some() {
            return None;
        }
        let len = layout.bytes().checked_div(first.unit).unwrap_or(0);
        let view =
            View { storage: Arc::clone(&first.view.storage), layout, foreign: Some(foreign) };
        Some(Self { view, len, is_writable: parts.iter().all(|it| it.is_writable), ..*first })
    }

    /// Finds two of `regions` that have a byte in common, among the pairs whose labels `conflict`.
    /// The time grows with their number, and not with its square, unless many overlap.
    pub fn find_overlap<'a, L: Copy>(
        regions: impl Iterator<Item = (&'a Self, L)>,
        conflict: impl Fn(L, L) -> bool,
    ) -> Option<[L; 2]> {
        let arrays = regions.flat_map(|(region, label)| {
            region.view.layout.arrays().iter().map(move |array| (array, label))
        });
        find_overlap(arrays, conflict)
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Has a send or a receive compare `dtype` with its peer's, in place of the array's own type.
    pub fn retype(&mut self, dtype: DType) {
        self.dtype = dtype;
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.len
    }

    /// Whether two of its elements may be in the same place, so that it cannot be written.
    pub fn may_repeat_bytes(&self) -> bool {
        self.view.may_repeat_bytes()
    }

    /// Whether this is exactly the elements of `whole` from index `start` on, in their order.
    pub fn is_part_of(&self, whole: &Self, start: usize) -> bool {
        self.view.is_part_of(&whole.view, start * whole.unit)
    }

    /// The calls that a new call on `stream` would have to wait for, to read or write these bytes.
    /// Fails if it would be refused for a conflict.
    pub fn earlier_calls(&self, stream: &Stream, is_written: bool) -> Result<Vec<Work>> {
        let access = if is_written { Access::Write } else { Access::Read };
        let (node, mut after) = (stream.tail()?.marker("a copy"), Vec::new());
        let borrow_table = self.view.storage.borrow_table.lock();
        borrow_table.admit((&self.view.layout, access), (&node, Order::Transfer), &mut after)?;
        Ok(after.into_iter().map(Work::of_call).collect())
    }

    /// Whether the two have a byte in common.
    pub fn aliases(&self, other: &Self) -> bool {
        self.view.aliases(&other.view)
    }

    /// The stream that a call on it comes after.
    pub(crate) fn stream(&self) -> Option<crate::device::CudaStream> {
        let OnDevice { device, stream } = self.cuda?;
        let raw = std::ptr::without_provenance_mut(stream);
        // SAFETY: the caller of `region` vouches for it, and it is used only while a call is made.
        Some(unsafe { crate::device::CudaStream::borrowed(device, raw) })
    }

    /// Some of the elements.
    pub(crate) fn slice(&self, range: Range<usize>) -> Result<Self> {
        let view = self.view.slice(range.start * self.unit, range.len() * self.unit);
        let view = view.ok_or_else(|| {
            Error::invalid("in place, this rank's block cuts through a row of a strided array")
        })?;
        Ok(Self { view, len: range.len(), ..*self })
    }
}
