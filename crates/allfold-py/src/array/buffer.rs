//! The buffer protocol.
//!
//! It is part of the stable ABI from Python 3.11, and is the same in 3.10. PyO3 hides it when it
//! builds for 3.10, hence the declarations here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;
use std::sync::Arc;

use allfold::DType;
use pyo3::exceptions::PyValueError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::{Description, axes};

#[repr(C)]
struct RawBuffer {
    first: *mut c_void,
    exporter: *mut PyObject,
    bytes: isize,
    unit: isize,
    is_read_only: c_int,
    ndim: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

/// `PyBUF_RECORDS_RO`: any strides, and the format.
const STRIDED_WITH_FORMAT: c_int = 0x1c;

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, buffer: *mut RawBuffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(buffer: *mut RawBuffer);
}

/// `None` if the object does not have the protocol.
#[inline]
pub(super) fn describe(object: &Bound<'_, PyAny>) -> Option<PyResult<Description>> {
    // SAFETY: the object is alive, and we hold the GIL.
    (unsafe { PyObject_CheckBuffer(object.as_ptr()) } != 0).then(|| export(object))
}

#[inline]
fn export(object: &Bound<'_, PyAny>) -> PyResult<Description> {
    // The view holds the export, and as a Python object it can be dropped without the GIL.
    let view = PyMemoryView::from(object)?;
    let mut raw = MaybeUninit::uninit();
    // SAFETY: the view is alive, we hold the GIL, and there is room for the answer.
    if unsafe { PyObject_GetBuffer(view.as_ptr(), raw.as_mut_ptr(), STRIDED_WITH_FORMAT) } != 0 {
        return Err(PyErr::fetch(object.py()));
    }
    // SAFETY: the call succeeded, so it filled the buffer, which is released once and last.
    unsafe {
        let description = read(raw.assume_init_ref(), view.into_any().unbind());
        PyBuffer_Release(raw.as_mut_ptr());
        description
    }
}

/// # Safety
/// `raw` must be an export of the memory view `owner`.
#[inline]
unsafe fn read(raw: &RawBuffer, owner: Py<PyAny>) -> PyResult<Description> {
    let numbers = |start: *const isize| match raw.ndim {
        // SAFETY: a memory view with axes has a length and a stride for each.
        ndim @ 1.. => unsafe { slice::from_raw_parts(start, ndim as usize) }.iter().copied(),
        _ => [].iter().copied(),
    };
    // SAFETY: a memory view always has a format.
    let (format, unit) = (unsafe { CStr::from_ptr(raw.format) }, raw.unit as usize);
    Ok(Description {
        first: raw.first.cast(),
        dtype: dtype(format.to_bytes(), unit)?,
        unit,
        axes: axes(numbers(raw.shape).map(|len| len as usize), Some(numbers(raw.strides)), unit),
        is_writable: raw.is_read_only == 0,
        owner: Arc::new(owner),
    })
}

/// Reads a format of the `struct` module.
#[inline]
fn dtype(format: &[u8], unit: usize) -> PyResult<DType> {
    let is_little = cfg!(target_endian = "little");
    let (is_native, code) = match format {
        [b'@' | b'=' | b'^', code @ ..] => (true, code),
        [b'<', code @ ..] => (is_little, code),
        [b'>' | b'!', code @ ..] => (!is_little, code),
        code => (true, code),
    };
    if !is_native && unit > 1 {
        return Err(PyValueError::new_err("the array's byte order is not this machine's"));
    }
    Ok(match (code, unit) {
        (b"e", 2) => DType::F16,
        (b"f", 4) => DType::F32,
        (b"d", 8) => DType::F64,
        (b"Zf" | b"F", 8) => DType::C64,
        (b"Zd" | b"D", 16) => DType::C128,
        (b"?", 1) => DType::Bool,
        (b"b", 1) => DType::I8,
        (b"h", 2) => DType::I16,
        (b"i" | b"l" | b"n", 4) => DType::I32,
        (b"l" | b"q" | b"n", 8) => DType::I64,
        (b"B", 1) => DType::U8,
        (b"H", 2) => DType::U16,
        (b"I" | b"L" | b"N", 4) => DType::U32,
        (b"L" | b"Q" | b"N", 8) => DType::U64,
        // Field names stand between colons.
        _ if code.split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O')) => {
            return Err(PyValueError::new_err(
                "the array holds Python objects, which mean nothing to another process",
            ));
        }
        _ => DType::Bytes,
    })
}
