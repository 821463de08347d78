//! Finds the memory of a Python array: by the buffer protocol, or else by DLPack.

mod buffer;
mod cuda;
mod description;
mod dlpack;
mod ml_dtypes;
mod numpy;
mod records;

use std::sync::{Arc, Mutex};

use allfold::bindings::{self, AddressSpace, Foreign, Lease};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

pub use self::description::{Description, Shape};
use crate::sync::lock;

impl<'py> Description<'py> {
    /// `is_queued` says that the program goes on while a call has the array.
    #[inline(always)]
    pub fn of(object: &Bound<'py, PyAny>, is_queued: bool) -> PyResult<Self> {
        if !buffer::is_offered_by(object) {
            return dlpack::describe(object, is_queued);
        }
        // Some types have no name in a buffer, and CuPy refuses a buffer for device memory.
        buffer::describe(object).or_else(|refusal| {
            if let Some(description) = ml_dtypes::describe(object)? {
                return Ok(description);
            }
            let is_on_cuda = || matches!(dlpack::announced_cuda(object), Ok(Some(_)));
            dlpack::describe(object, is_queued)
                .map_err(|it| if is_on_cuda() { it } else { refusal })
        })
    }

    /// [`of`](Self::of) for a blocking call, which is quicker for NumPy's arrays.
    #[inline(always)]
    pub fn quickly(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        match numpy::describe(object) {
            Some(description) => Ok(description),
            None => Self::of(object, false).inspect(|it| _ = numpy::learn(object, it)),
        }
    }

    #[inline]
    pub fn dtype(&self) -> bindings::DType {
        self.dtype
    }

    /// Borrows the array for a blocking call. Returns `None` if the call has to
    /// take the general path, with an [`Array`].
    #[inline(always)]
    pub fn lease(&self, call: &'static str, is_written: bool) -> Option<Lease<'_>> {
        // SAFETY: as in `Array::of`, and the lease borrows the owner.
        unsafe { address_space(self.owner.py()).lease(&self.foreign(), call, is_written) }
    }

    #[inline]
    pub fn shape(&self) -> impl Iterator<Item = usize> {
        self.axes.iter().map(|&(len, _)| len)
    }

    #[inline]
    pub fn axes_hash(&self) -> u64 {
        let mix = |hash: u64, word: u64| {
            (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        self.axes.iter().fold(1, |hash, &(len, stride)| mix(mix(hash, len as u64), stride as u64))
    }

    #[inline(always)]
    fn foreign(&self) -> Foreign<'_> {
        let &Self { first, dtype, unit, is_writable, cuda, .. } = self;
        Foreign { first, dtype, unit, axes: &self.axes, is_writable, cuda }
    }
}

pub struct Array {
    pub region: bindings::Region,
    /// Of the element whose indices are all zero.
    pub address: usize,
    pub shape: Shape,
    /// A hash of the lengths and strides.
    pub axes_hash: u64,
    pub is_on_cuda: bool,
    owner: Arc<Py<PyAny>>,
}

impl Array {
    /// `is_queued` says that the program goes on while a call has the array.
    #[inline(always)]
    pub fn of(object: &Bound<'_, PyAny>, is_queued: bool) -> PyResult<Self> {
        let description = Description::of(object, is_queued)?;
        let owner = Arc::new(description.owner.clone().unbind());
        // SAFETY: both protocols promise the memory for as long as their owner lives, and this
        // crate forms no reference to it.
        let region =
            unsafe { address_space(object.py()).region(&description.foreign(), owner.clone()) };
        let region = region.map_err(|error| PyValueError::new_err(error.to_string()))?;
        let (address, is_on_cuda) = (description.first.addr(), description.cuda.is_some());
        let (mut shape, axes_hash) = (Shape::new(), description.axes_hash());
        description.shape().for_each(|len| shape.push(len));
        Ok(Self { region, address, shape, axes_hash, is_on_cuda, owner })
    }

    /// Whether it may have more strided axes than its device takes.
    #[inline]
    pub fn has_too_many_axes(&self) -> bool {
        self.is_on_cuda && self.shape.len() > bindings::MAX_DEVICE_AXES
    }

    /// For a torch tensor in a queued call.
    pub fn tensor_and_storage<'py>(
        &self,
        py: Python<'py>,
    ) -> Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        let pair = self.owner.bind(py).cast::<PyTuple>().ok()?;
        Some((pair.get_item(0).ok()?, pair.get_item(1).ok()?))
    }
}

/// Flat bytes as one operand, each part where it is. `is_queued` is as for [`Array::of`].
pub fn joined(parts: &[Bound<'_, PyAny>], is_queued: bool) -> PyResult<bindings::Region> {
    if let [only] = parts {
        return Ok(Array::of(only, is_queued)?.region);
    }
    let arrays = parts.iter().map(|it| Array::of(it, is_queued)).collect::<PyResult<Vec<_>>>()?;
    let region = bindings::Region::join(&arrays.iter().map(|it| &it.region).collect::<Vec<_>>(), 1);
    region.ok_or_else(|| PyValueError::new_err("expected flat bytes on the host"))
}

/// The table of this process's borrows. Its lock is taken only under the GIL, so it is never held
/// while Python forks.
#[inline]
pub fn address_space(_: Python<'_>) -> &'static AddressSpace {
    static SPACE: Mutex<Option<&'static AddressSpace>> = Mutex::new(None);
    let mut space = lock(&SPACE);
    space.take_if(|space| space.is_inherited());
    space.get_or_insert_with(|| Box::leak(Box::default()))
}
