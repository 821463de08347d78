//! Describes a NumPy array from its own fields, which is faster than the buffer protocol.
//!
//! NumPy keeps these fields where they are, since every compiled extension reads them. Even so, an
//! element type is read this way only once an array of it has agreed with the buffer protocol.

use std::ffi::c_int;
use std::slice;
use std::sync::OnceLock;

use allfold::bindings::DType;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use super::description::{Description, axes};

/// The start of a `PyArrayObject`.
#[repr(C)]
struct RawArray {
    head: PyObject,
    first: *mut u8,
    ndim: c_int,
    shape: *const isize,
    strides: *const isize,
    base: *mut PyObject,
    descriptor: *mut PyObject,
    flags: u32,
}

const WRITEABLE: u32 = 0x400;
/// The buffer protocol calls such an array read-only, as `numpy.broadcast_arrays` makes them.
const WARNS_ON_WRITE: u32 = 1 << 31;

static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();

/// NumPy's `dtype` objects for plain numbers, of which it has one for each C type.
static KNOWN: [OnceLock<(Py<PyAny>, DType)>; 20] = [const { OnceLock::new() }; _];

/// `None` unless it is exactly an `ndarray`, with an element type that has been learnt.
#[inline(always)]
pub(super) fn describe<'py>(object: &Bound<'py, PyAny>) -> Option<Description<'py>> {
    let raw = fields(object)?;
    let mut known = KNOWN.iter().map_while(OnceLock::get);
    known.find(|it| it.0.as_ptr() == raw.descriptor).map(|it| read(object, &raw, it.1))
}

/// Takes note of an array's element type, given what the buffer protocol has said of it.
#[cold]
pub(super) fn learn(object: &Bound<'_, PyAny>, expected: &Description<'_>) -> Option<()> {
    let (py, class) = (object.py(), object.get_type());
    if NDARRAY.get(py).is_none()
        && class.name().ok()? == "ndarray"
        && class.module().ok()? == "numpy"
    {
        NDARRAY.import(py, "numpy", "ndarray").ok()?;
    }
    fields(object)
        .filter(|_| !expected.dtype.is_opaque() && expected.unit == expected.dtype.size())?;
    let descriptor = object.getattr("dtype").ok()?;
    // It is 2 for a type that a package has added, which also has just one descriptor.
    let is_built_in = descriptor.getattr("isbuiltin").ok()?.extract::<i32>().ok()? != 0;
    let raw = fields(object).filter(|raw| is_built_in && raw.descriptor == descriptor.as_ptr())?;
    let found = read(object, &raw, expected.dtype);
    let agrees = (found.first, found.is_writable) == (expected.first, expected.is_writable)
        && found.shape().eq(expected.shape());
    let free = KNOWN.iter().find(|it| it.get().is_none()).filter(|_| agrees)?;
    free.set((descriptor.unbind(), expected.dtype)).ok()
}

/// They are valid until Python code runs, which could reshape the array.
#[inline(always)]
fn fields(object: &Bound<'_, PyAny>) -> Option<RawArray> {
    let is_ndarray = object.get_type_ptr().cast() == NDARRAY.get(object.py())?.as_ptr();
    // SAFETY: an `ndarray` starts with these fields, it is alive, and we hold the GIL.
    is_ndarray.then(|| unsafe { object.as_ptr().cast::<RawArray>().read() })
}

#[inline(always)]
fn read<'py>(object: &Bound<'py, PyAny>, raw: &RawArray, dtype: DType) -> Description<'py> {
    let numbers = |start: *const isize| match raw.ndim {
        // SAFETY: an array with axes has a number for each, and no Python code has run since `fields`.
        ndim @ 1.. => unsafe { slice::from_raw_parts(start, ndim as usize) }.iter().copied(),
        _ => [].iter().copied(),
    };
    let (shape, unit) = (numbers(raw.shape).map(|len| len as usize), dtype.size());
    Description {
        first: raw.first,
        dtype,
        unit,
        axes: axes(shape, Some(numbers(raw.strides)), unit),
        is_writable: raw.flags & (WRITEABLE | WARNS_ON_WRITE) == WRITEABLE,
        cuda: None,
        owner: object.clone(),
    }
}
