//! The memory behind buffers, and untyped views of it.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use allfold_kernels::DType;

use super::borrow_table::BorrowTable;
use super::layout::Layout;
use crate::device::{Device, Extent};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::sync::Mutex;
use crate::sys::fork::ForkGuard;
use crate::sys::memory::Segment;

pub(crate) struct Storage {
    start: NonNull<u8>,
    backing: Backing,
    fork_guard: ForkGuard,
    pub(super) borrow_table: Mutex<BorrowTable>,
}

// SAFETY: the memory holds `Element`s, which are `Send` and `Sync`, and `borrow_table` guards it.
unsafe impl Send for Storage {}
// SAFETY: as for `Send`.
unsafe impl Sync for Storage {}

enum Backing {
    /// The parts of a `Vec`, and the function that drops it.
    Heap(usize, unsafe fn(NonNull<u8>, usize)),
    /// A shared-memory segment, with the record of which peers have mapped it.
    Shared(#[expect(dead_code)] Segment, Box<dyn Any + Send + Sync>),
    /// Memory on a GPU. The host never dereferences `start`.
    Device(Device, Extent),
    /// The storage is the whole address space, and each view brings a [`ForeignMemory`].
    Foreign,
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Backing::Heap(capacity, free) = self.backing {
            // SAFETY: `from_vec` took these from one `Vec`, and no view is left.
            unsafe { free(self.start, capacity) };
        }
    }
}

/// Some bytes of a storage. The layout always lies inside it.
#[derive(Clone)]
pub(crate) struct View {
    pub(super) storage: Arc<Storage>,
    pub(super) layout: Layout,
    pub(super) foreign: Option<ForeignMemory>,
}

/// Memory that another language has allocated.
#[derive(Clone)]
pub(super) struct ForeignMemory {
    /// Address zero, with that memory's provenance.
    pub origin: *mut u8,
    /// `None` on the host.
    pub device: Option<Device>,
    /// The buffer from `Group::alloc` that it lies in, if any.
    pub shared: Option<Arc<Storage>>,
    /// Keeps the memory alive.
    pub _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the pointer is used only through a borrow, as `Storage::start` is.
unsafe impl Send for ForeignMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for ForeignMemory {}

impl View {
    pub(super) fn from_vec<T: Element>(values: Vec<T>) -> Self {
        unsafe fn free<T>(start: NonNull<u8>, capacity: usize) {
            // SAFETY: the caller passes the parts of a `Vec<T>`. Elements need no drop.
            drop(unsafe { Vec::from_raw_parts(start.cast::<T>().as_ptr(), 0, capacity) });
        }
        let mut values = ManuallyDrop::new(values);
        let bytes = size_of_val(values.as_slice());
        let start = NonNull::new(values.as_mut_ptr()).unwrap_or(NonNull::dangling());
        Self::whole(start.cast(), bytes, Backing::Heap(values.capacity(), free::<T>))
    }

    pub(super) fn from_segment(
        segment: Segment,
        bytes: usize,
        export: Box<dyn Any + Send + Sync>,
    ) -> Self {
        assert!(bytes <= segment.len());
        Self::whole(segment.start(), bytes, Backing::Shared(segment, export))
    }

    pub(super) fn from_extent(device: Device, extent: Extent) -> Self {
        let start = NonNull::new(std::ptr::without_provenance_mut(extent.address() as usize));
        let start = start.unwrap_or(NonNull::dangling());
        Self::whole(start, extent.len(), Backing::Device(device, extent))
    }

    /// An empty view of a storage whose offsets are addresses.
    pub(super) fn of_address_space() -> Self {
        Self::whole(NonNull::dangling(), 0, Backing::Foreign)
    }

    fn whole(start: NonNull<u8>, bytes: usize, backing: Backing) -> Self {
        let borrow_table = Mutex::default();
        Self {
            storage: Arc::new(Storage {
                start,
                backing,
                fork_guard: ForkGuard::new(),
                borrow_table,
            }),
            layout: Layout::contiguous(0, bytes),
            foreign: None,
        }
    }

    /// # Safety
    /// `layout` must pick only bytes that this view has.
    pub(super) unsafe fn with_layout(&self, layout: Layout) -> Self {
        let storage = Arc::clone(&self.storage);
        Self { storage, layout, foreign: self.foreign.clone() }
    }

    /// Refuses shared and device memory in a forked child. The child has its own copy of the borrow
    /// table but the very same memory, so its borrows would exclude nobody.
    pub(super) fn check_process(&self) -> Result<()> {
        let storage = self.allocation();
        match storage.backing {
            Backing::Shared(..) | Backing::Device(..) => storage.fork_guard.check(),
            Backing::Heap(..) | Backing::Foreign => Ok(()),
        }
    }

    /// The storage that owns the bytes, which for foreign memory is not the one that books them.
    #[inline]
    fn allocation(&self) -> &Storage {
        self.shared().unwrap_or(&self.storage)
    }

    /// See [`ForeignMemory::shared`].
    #[inline]
    pub(super) fn shared(&self) -> Option<&Arc<Storage>> {
        self.foreign.as_ref()?.shared.as_ref()
    }

    pub(super) fn storage_start(&self) -> *mut u8 {
        self.foreign.as_ref().map_or(self.storage.start.as_ptr(), |foreign| foreign.origin)
    }

    /// `None` on the host.
    #[inline]
    pub fn device(&self) -> Option<Device> {
        match (&self.storage.backing, &self.foreign) {
            (Backing::Device(device, _), _) => Some(*device),
            (_, foreign) => foreign.as_ref()?.device,
        }
    }

    /// All the memory behind a view that a [`Device`] has made.
    pub(super) fn extent(&self) -> Option<&Extent> {
        match &self.storage.backing {
            Backing::Device(_, extent) => Some(extent),
            _ => None,
        }
    }

    /// The address of its first logical byte.
    pub(super) fn address(&self) -> u64 {
        (self.storage_start().addr() + self.layout.arrays()[0].offset()) as u64
    }

    /// Refuses a view of device memory that the kernels cannot take as elements of this type.
    pub fn check_for_kernels(&self, dtype: DType) -> Result<()> {
        let array = self.layout.for_kernels()?;
        array.for_kernels(0)?;
        let step = dtype.alignment();
        let is_aligned = self.address().is_multiple_of(step as u64) && array.steps_by(step);
        if !is_aligned && self.bytes() > 0 {
            return Err(Error::invalid(format_args!(
                "in device memory, each {dtype} must lie at a multiple of {step} bytes"
            )));
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.layout.bytes()
    }

    /// The `len` bytes from logical byte `start`, if they are in range and a view can hold them.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let is_inside = start.checked_add(len)? <= self.bytes();
        let layout = is_inside.then(|| self.layout.slice(start, len))??;
        // SAFETY: the range is inside this view.
        Some(unsafe { self.with_layout(layout) })
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.allocation().backing, Backing::Shared(..))
    }

    /// Whether two of its logical bytes may be the same byte.
    pub fn may_repeat_bytes(&self) -> bool {
        self.layout.may_repeat_bytes()
    }

    /// Whether the two have a byte in common.
    pub fn aliases(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage) && self.layout.overlaps(&other.layout)
    }

    /// Whether the two have the same bytes, in the same order.
    pub fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage) && self.layout == other.layout
    }

    /// Whether this view is exactly the bytes of `whole` from `start` on, in their order.
    pub fn is_part_of(&self, whole: &Self, start: usize) -> bool {
        Arc::ptr_eq(&self.storage, &whole.storage)
            && start + self.bytes() <= whole.bytes()
            && whole.layout.slice(start, self.bytes()).as_ref() == Some(&self.layout)
    }

    /// For a contiguous view of shared memory: the record of who has mapped it, and the view's
    /// offset.
    pub fn export<E: Any>(&self) -> Option<(&E, usize)> {
        let Storage { start, backing: Backing::Shared(_, export), .. } = self.allocation() else {
            return None;
        };
        let address = self.storage_start().addr() + self.layout.contiguous_offset()?;
        Some((export.downcast_ref()?, address - start.addr().get()))
    }
}
