//! Structured arrays. A call moves whole elements, with the bytes between their fields.
//!
//! In a view such as NumPy's `records[["x"]]`, those bytes are the other fields. The buffer's
//! format can't tell them from padding, so this asks the arrays that the view was made from.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

/// Ends the walk over `base` attributes, which in a subclass may form a cycle.
const MOST_BASES: usize = 64;

/// Refuses an array whose elements have gaps in which another array may keep data.
#[cold]
pub(super) fn refuse_hidden_fields(array: &Bound<'_, PyAny>) -> PyResult<()> {
    let dtypes = dtypes_of_array_and_bases(array)?;
    let Some((own, bases)) = dtypes.split_first() else {
        return Ok(());
    };
    if !has_gaps(own)? {
        return Ok(());
    }
    for base in bases {
        if !contains(base, own)? {
            return Err(PyValueError::new_err(
                "the array is a view that leaves out some of each record, and a call would move \
                 that too: pass a single field, as in records[\"x\"], whole records, or a copy",
            ));
        }
    }
    Ok(())
}

fn dtypes_of_array_and_bases<'py>(array: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let (mut dtypes, mut array) = (Vec::new(), array.clone());
    for _ in 0..MOST_BASES {
        dtypes.extend(array.getattr_opt("dtype")?);
        let link = if array.is_instance_of::<PyMemoryView>() { "obj" } else { "base" };
        match array.getattr_opt(link)? {
            Some(base) if !base.is_none() => array = base,
            _ => break,
        }
    }
    Ok(dtypes)
}

fn has_gaps(dtype: &Bound<'_, PyAny>) -> PyResult<bool> {
    let Some(fields) = fields(dtype)? else {
        return Ok(false);
    };
    let mut covered = 0;
    for field in &fields {
        if has_gaps(&element_of(field)?)? {
            return Ok(true);
        }
        covered += size(field)?;
    }
    Ok(covered < size(dtype)?)
}

/// Whether `inner` is `outer`, or the type of one of its fields at any depth.
fn contains(outer: &Bound<'_, PyAny>, inner: &Bound<'_, PyAny>) -> PyResult<bool> {
    if outer.eq(inner)? {
        return Ok(true);
    }
    for field in fields(outer)?.unwrap_or_default() {
        if contains(&element_of(&field)?, inner)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The types of a structured type's fields.
fn fields<'py>(dtype: &Bound<'py, PyAny>) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    let names = dtype.getattr_opt("names")?.filter(|names| !names.is_none());
    names.map(|names| names.try_iter()?.map(|name| dtype.get_item(name?)).collect()).transpose()
}

/// A field may be an array of a fixed shape.
fn element_of<'py>(field: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    field.getattr("base")
}

fn size(dtype: &Bound<'_, PyAny>) -> PyResult<usize> {
    dtype.getattr("itemsize")?.extract()
}
