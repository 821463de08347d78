//! NumPy arrays of the types that the package `ml_dtypes` adds, such as JAX's bfloat16. NumPy
//! describes them neither through the buffer protocol nor through DLPack.

use allfold::bindings::DType;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use super::buffer;
use super::description::Description;

/// `None` for any other array.
#[cold]
pub(super) fn describe<'py>(array: &Bound<'py, PyAny>) -> PyResult<Option<Description<'py>>> {
    let py = array.py();
    // JAX's own arrays have these types too, but DLPack describes those.
    if !array.hasattr(intern!(py, "__array_interface__"))? {
        return Ok(None);
    }
    let Some(dtype) = array.getattr_opt(intern!(py, "dtype"))? else { return Ok(None) };
    let class = dtype.getattr(intern!(py, "type"))?;
    if class.getattr(intern!(py, "__module__"))?.ne("ml_dtypes")? {
        return Ok(None);
    }
    if !dtype.getattr(intern!(py, "isnative"))?.is_truthy()? {
        return Err(PyValueError::new_err("the array's byte order is not this machine's"));
    }
    let name: String = class.getattr(intern!(py, "__name__"))?.extract()?;
    let unit: usize = dtype.getattr(intern!(py, "itemsize"))?.extract()?;
    // The view has the same memory and strides, and keeps the array alive.
    let bits = array.call_method1(intern!(py, "view"), (format!("u{unit}"),))?;
    let dtype = match name.as_str() {
        "bfloat16" => DType::BF16,
        name => DType::float8_named(name).unwrap_or_else(|| DType::opaque([name.as_bytes()], unit)),
    };
    Ok(Some(Description { dtype, ..buffer::describe(&bits)? }))
}
