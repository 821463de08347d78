//! Finds the memory of a Python array: by the buffer protocol, or else by DLPack.

mod buffer;
mod cuda;
mod description;
mod dlpack;
pub mod packing;
mod records;

use std::sync::{Arc, Mutex, PoisonError};

use allfold::bindings::{self, AddressSpace, Foreign, Lease};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use self::description::Axes;
pub use self::description::Description;

impl<'py> Description<'py> {
    /// `is_queued` says that the program goes on while a call has the array.
    #[inline(always)]
    pub fn of(object: &Bound<'py, PyAny>, is_queued: bool) -> PyResult<Self> {
        if !buffer::is_offered_by(object) {
            return dlpack::describe(object, is_queued);
        }
        // NumPy has types that only DLPack can name, and CuPy refuses a buffer for device memory.
        buffer::describe(object).or_else(|refusal| {
            let is_on_cuda = || matches!(dlpack::announced_cuda(object), Ok(Some(_)));
            dlpack::describe(object, is_queued)
                .map_err(|it| if is_on_cuda() { it } else { refusal })
        })
    }

    /// Borrows the array for a blocking call. Returns `None` if the call has to
    /// take the general path, with an [`Array`].
    #[inline(always)]
    pub fn lease(&self, call: &'static str) -> Option<Lease<'_>> {
        // SAFETY: as in `Array::of`, and the lease borrows the owner.
        unsafe { address_space(self.owner.py()).lease(&self.foreign(), call) }
    }

    #[inline]
    pub fn shape(&self) -> impl Iterator<Item = usize> {
        self.axes.iter().map(|&(len, _)| len)
    }

    /// Whether it may have more strided axes than a device takes.
    #[inline]
    pub fn may_need_a_copy(&self) -> bool {
        self.cuda.is_some() && self.axes.len() > allfold::bindings::MAX_DEVICE_AXES
    }

    #[inline(always)]
    fn foreign(&self) -> Foreign<'_> {
        let &Self { first, dtype, unit, is_writable, cuda, .. } = self;
        Foreign { first, dtype, unit, axes: &self.axes, is_writable, cuda }
    }
}

pub struct Array {
    pub region: bindings::Region,
    axes: Axes,
}

impl Array {
    /// `is_queued` says that the program goes on while a call has the array.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, is_queued: bool) -> PyResult<Self> {
        let description = Description::of(object, is_queued)?;
        let owner = Arc::new(description.owner.clone().unbind());
        // SAFETY: both protocols promise the memory for as long as their owner lives, and this
        // crate forms no reference to it.
        let region = unsafe { address_space(object.py()).region(&description.foreign(), owner) };
        let region = region.map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Self { region, axes: description.axes })
    }

    pub fn shape(&self) -> impl Iterator<Item = usize> {
        self.axes.iter().map(|&(len, _)| len)
    }
}

/// The table of this process's borrows. Its lock is taken only under the GIL, so it is never held
/// while Python forks.
#[inline]
fn address_space(_: Python<'_>) -> &'static AddressSpace {
    static SPACE: Mutex<Option<&'static AddressSpace>> = Mutex::new(None);
    let mut space = SPACE.lock().unwrap_or_else(PoisonError::into_inner);
    space.take_if(|space| space.is_inherited());
    space.get_or_insert_with(|| Box::leak(Box::default()))
}

/// The bytes of an array, which this keeps alive.
#[pyclass(frozen, module = "allfold._native")]
pub struct Region(bindings::Region);

#[pymethods]
impl Region {
    #[new]
    fn new(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        Array::of(array, false).map(|array| Self(array.region))
    }

    fn aliases(&self, other: &Self) -> bool {
        self.0.aliases(&other.0)
    }
}

/// Group memory, which stays mapped while this lives.
#[pyclass(frozen, module = "allfold._native")]
pub struct Memory {
    #[pyo3(get)]
    address: usize,
    buffer: allfold::Buffer<u8>,
}

#[pymethods]
impl Memory {
    /// Whether a call has borrowed any of this memory. A call that failed keeps its borrow for as
    /// long as a lost peer may still touch the memory.
    #[getter]
    fn is_borrowed(&self) -> bool {
        self.buffer.try_borrow_mut().is_err()
    }
}

impl Memory {
    pub fn new(py: Python<'_>, buffer: allfold::Buffer<u8>) -> Self {
        Self { address: address_space(py).lend(&buffer), buffer }
    }
}
