//! Describes an array through Python's buffer protocol.
//!
//! It is part of the stable ABI from Python 3.11, and is the same in 3.10. PyO3 hides it when it
//! builds for 3.10, hence the declarations here.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::mem::MaybeUninit;
use std::slice;

use allfold::bindings::DType;
use pyo3::exceptions::PyValueError;
use pyo3::ffi::{PyObject, PyType_GetSlot};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::description::{Description, axes};
use super::records;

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
/// `Py_bf_releasebuffer`.
const RELEASE_BUFFER_SLOT: c_int = 2;

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, buffer: *mut RawBuffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(buffer: *mut RawBuffer);
}

#[inline]
pub(super) fn is_offered_by(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive, and we hold the GIL.
    unsafe { PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

#[inline(always)]
pub(super) fn describe<'py>(object: &Bound<'py, PyAny>) -> PyResult<Description<'py>> {
    // SAFETY: the object and so its type are alive, and we hold the GIL.
    let release = unsafe { PyType_GetSlot(object.get_type_ptr(), RELEASE_BUFFER_SLOT) };
    // A type that counts its exports gets a view to hold one, since a Python object can be dropped
    // without the GIL. For any other, such as NumPy's, keeping the array alive is all it takes.
    let owner = match release.is_null() {
        true => object.clone(),
        false => PyMemoryView::from(object)?.into_any(),
    };
    let mut raw = MaybeUninit::uninit();
    // SAFETY: the owner is alive, we hold the GIL, and there is room for the answer.
    if unsafe { PyObject_GetBuffer(owner.as_ptr(), raw.as_mut_ptr(), STRIDED_WITH_FORMAT) } != 0 {
        return Err(PyErr::fetch(object.py()));
    }
    // SAFETY: the call succeeded, so it filled the buffer, which is released once and last.
    unsafe {
        let description = read(raw.assume_init_ref(), owner.py());
        PyBuffer_Release(raw.as_mut_ptr());
        description
    }
}

/// # Safety
/// `raw` must be an export that stays valid as long as its exporter lives.
#[inline(always)]
unsafe fn read<'py>(raw: &RawBuffer, py: Python<'py>) -> PyResult<Description<'py>> {
    // SAFETY: an export holds a reference to its exporter.
    let owner = unsafe { Bound::from_borrowed_ptr_or_opt(py, raw.exporter) };
    let is_whole = !raw.format.is_null() && (raw.ndim == 0 || !raw.shape.is_null());
    let Some(owner) = owner.filter(|_| is_whole) else {
        return Err(PyValueError::new_err("the array does not describe its buffer in full"));
    };
    let numbers = |start: *const isize| match raw.ndim {
        // SAFETY: a buffer with axes has a number for each.
        ndim @ 1.. => unsafe { slice::from_raw_parts(start, ndim as usize) }.iter().copied(),
        _ => [].iter().copied(),
    };
    // SAFETY: a format is a C string.
    let (format, unit) = (unsafe { CStr::from_ptr(raw.format) }, raw.unit as usize);
    let is_structured = format.to_bytes().starts_with(b"T{");
    let strides = (!raw.strides.is_null()).then(|| numbers(raw.strides));
    let description = Description {
        first: raw.first.cast(),
        dtype: dtype(format.to_bytes(), unit)?,
        unit,
        axes: axes(numbers(raw.shape).map(|len| len as usize), strides, unit),
        is_writable: raw.is_read_only == 0,
        cuda: None,
        owner,
    };
    // It may run Python code, so it comes after the last use of `raw`.
    if is_structured {
        records::refuse_hidden_fields(&description.owner)?;
    }
    Ok(description)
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
        _ => opaque(code, unit),
    })
}

/// NumPy spells one record type in several ways, depending on where the array lies. So this leaves
/// out the marks for alignment, and reads a `long` of 64 bits as a `long long`. It also leaves
/// out the length of a string, which `unit` gives without a hash.
fn opaque(format: &[u8], unit: usize) -> DType {
    let native = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let is_long_long = size_of::<c_long>() == 8;
    let mut is_in_name = false;
    let plain = format.iter().skip_while(|byte| byte.is_ascii_digit()).filter_map(|&byte| {
        is_in_name ^= byte == b':';
        match byte {
            _ if is_in_name => Some(byte),
            _ if byte == native => None,
            b'@' | b'=' | b'^' => None,
            b'l' if is_long_long => Some(b'q'),
            b'L' if is_long_long => Some(b'Q'),
            _ => Some(byte),
        }
    });
    DType::opaque([&plain.collect::<Vec<_>>()[..]], unit)
}
