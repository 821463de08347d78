//! Lets calls use memory that another language has allocated, such as NumPy arrays and PyTorch
//! tensors.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use allfold_kernels::DType;

use super::borrow_table::{Access, Holder};
use super::buffer::Buffer;
use super::layout::Layout;
use super::span::Span;
use super::storage::{ForeignMemory, Storage, View};
use crate::device::Device;
use crate::error::{Error, Result};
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

/// An array that calls can use.
#[derive(Clone)]
pub struct Region {
    pub(crate) view: View,
    pub(crate) dtype: DType,
    pub(crate) unit: usize,
    pub(crate) len: usize,
    pub(crate) is_writable: bool,
    cuda: Option<OnDevice>,
}

/// An array that one blocking call may write. It shares nothing, so it costs less than a
/// [`Region`].
pub struct Lease<'a> {
    storage: &'a Storage,
    id: u64,
    /// Address zero, with the array's provenance.
    origin: *mut u8,
    layout: Layout,
    pub(crate) dtype: DType,
}

// SAFETY: the pointer is used only under the borrow that this holds.
unsafe impl Send for Lease<'_> {}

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
    /// inside it are then views of that buffer, which peers use in place.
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
        let placed = Layout::at_address(first.addr(), unit, axes);
        let is_sized = dtype.is_opaque() || unit == dtype.size();
        let Some((layout, addresses)) = placed.filter(|_| is_sized) else {
            return Err(Error::invalid("the array has no memory, or describes it wrongly"));
        };
        let len = layout.bytes().checked_div(unit).unwrap_or(0);
        let view = match self.buffer_around(addresses).filter(|_| cuda.is_none()) {
            Some((start, storage)) => {
                View { storage, layout: layout.counted_from(start), foreign: None }
            }
            None => {
                let device = cuda.map(|cuda| cuda.device);
                let foreign =
                    Some(ForeignMemory { origin: first.with_addr(0), device, _owner: owner });
                View { storage: Arc::clone(&self.all.storage), layout, foreign }
            }
        };
        Ok(Region { view, dtype, unit, len, is_writable, cuda })
    }

    /// Borrows an array of numbers for the blocking call `name`. `None` if anything is unusual,
    /// such as group memory or bytes that another call has; a [`Region`] then serves, or says why
    /// not.
    ///
    /// # Safety
    /// The array must stay valid as long as the lease, and may be written if it says so.
    /// Meanwhile no Rust reference to it may be used.
    #[inline(always)]
    pub unsafe fn lease(&self, array: &Foreign<'_>, name: &'static str) -> Option<Lease<'_>> {
        let &Foreign { first, dtype, unit, axes, is_writable, cuda } = array;
        if !is_writable || dtype.is_opaque() || unit != dtype.size() || cuda.is_some() {
            return None;
        }
        let (layout, addresses) = Layout::at_address(first.addr(), unit, axes)?;
        if self.buffer_around(addresses).is_some() {
            return None;
        }
        let (storage, holder) = (&*self.all.storage, Holder::Caller(name));
        let id = storage
            .borrow_table
            .lock()
            .add(&layout, Access::Write, &holder, &mut Vec::new())
            .ok()?;
        Some(Lease { storage, id, origin: first.with_addr(0), layout, dtype })
    }

    #[inline]
    fn buffer_around(&self, addresses: Range<usize>) -> Option<(usize, Arc<Storage>)> {
        let shared = self.shared.lock();
        let (&start, (end, storage)) = shared.range(..=addresses.start).next_back()?;
        Some((start, (addresses.end <= *end).then(|| storage.upgrade())??))
    }
}

impl Lease<'_> {
    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: the caller of `lease` keeps the array valid, and the borrow table admits no other
        // borrow.
        unsafe { Span::of_layout(self.origin, &self.layout, true) }
    }
}

impl Drop for Lease<'_> {
    #[inline]
    fn drop(&mut self) {
        self.storage.borrow_table.lock().remove(self.id);
    }
}

impl Region {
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
