//! The memory of a receive that allocates: a NumPy array, or the bytes of a pickled object.

use allfold::Status;
use allfold::bindings::{DType, dtype_of};
use pyo3::exceptions::{PyImportError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

/// Every machine has this much memory, so only `max_bytes` can refuse such a message.
pub const SMALL_BYTES: u64 = 32 << 10;

const PICKLING: &str = "allfold._pickling";

type Cached = PyOnceLock<Py<PyAny>>;

/// Refuses a message above `max_bytes`, or above this machine's memory.
#[inline]
pub fn check_size(
    py: Python<'_>,
    status: Status,
    max_bytes: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    static CHECK_SIZE: Cached = Cached::new();
    if max_bytes.is_some() || status.bytes() > SMALL_BYTES {
        let check = CHECK_SIZE.import(py, PICKLING, "check_size")?;
        check.call1((status.bytes(), max_bytes, "the message"))?;
    }
    Ok(())
}

/// The elements in a message. For a type that moves as bytes, the bytes.
pub fn count(status: Status) -> u64 {
    status.bytes() / dtype_of(status).size() as u64
}

fn make_dtype<'py>(py: Python<'py>, like: impl IntoPyObject<'py>) -> PyResult<Bound<'py, PyAny>> {
    static DTYPE: Cached = Cached::new();
    DTYPE.import(py, "numpy", "dtype")?.call1((like,))
}

/// NumPy's dtype for a message's elements. If NumPy has none, or is missing, their name.
pub fn numpy_type(py: Python<'_>, status: Status) -> PyResult<Bound<'_, PyAny>> {
    static KNOWN: [Cached; DType::ALL.len()] = [const { Cached::new() }; _];
    let dtype = dtype_of(status);
    let known = Some(&KNOWN[dtype.index()]).filter(|_| !dtype.is_opaque());
    if let Some(found) = known.and_then(|it| it.get(py)) {
        return Ok(found.bind(py).clone());
    }
    let name = numpy_name(dtype);
    let is_unknown =
        |it: &PyErr| it.is_instance_of::<PyTypeError>(py) || it.is_instance_of::<PyImportError>(py);
    match make_dtype(py, &name) {
        Ok(found) => {
            known.inspect(|it| _ = it.set(py, found.clone().unbind()));
            Ok(found)
        }
        Err(error) if is_unknown(&error) => Ok(PyString::new(py, &name).into_any()),
        Err(error) => Err(error),
    }
}

fn numpy_name(dtype: DType) -> String {
    use DType::*;
    let kind = match dtype {
        BF16 => "bfloat",
        F16 | F32 | F64 => "float",
        I8 | I16 | I32 | I64 => "int",
        U8 | U16 | U32 | U64 => "uint",
        Bool | C64 | C128 | Opaque(_) => return dtype.to_string(),
    };
    format!("{kind}{}", 8 * dtype.size())
}

/// An array with one axis that has room for a message. `dtype` replaces the message's type.
pub fn array_for<'py>(
    py: Python<'py>,
    status: Status,
    dtype: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    static EMPTY: Cached = Cached::new();
    let empty = EMPTY.import(py, "numpy", "empty")?;
    if let Some(dtype) = dtype {
        let dtype = make_dtype(py, dtype)?;
        let unit: u64 = dtype.getattr("itemsize")?.extract()?;
        return empty.call1((status.bytes().checked_div(unit).unwrap_or(0), dtype));
    }
    let dtype = numpy_type(py, status)?;
    if dtype.is_instance_of::<PyString>() {
        return Err(PyValueError::new_err(format!(
            "NumPy has no type for {dtype}, so pass the dtype"
        )));
    }
    empty.call1((count(status), dtype))
}

/// Bytes with any contents that have room for a message.
pub fn bytes_for(py: Python<'_>, status: Status) -> PyResult<Bound<'_, PyAny>> {
    static ALLOCATE: Cached = Cached::new();
    ALLOCATE.import(py, PICKLING, "allocate")?.call1((status.bytes(),))
}

/// The object in the bytes of a message.
pub fn unpickle<'py>(bytes: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static LOAD: Cached = Cached::new();
    LOAD.import(bytes.py(), PICKLING, "load_message")?.call1((bytes,))
}
