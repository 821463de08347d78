//! The array API's probes, and the receives that begin with one.

use std::ops::ControlFlow::{Break, Continue};

use allfold::bindings::{Caller, DType, dtype_of};
use allfold::{Source, Tag};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::allocation::{SMALL_BYTES, unpickle};
use crate::group::{Argument, Group};
use crate::message::{Message, Status};
use crate::transfers::origin;
use crate::waiting::wait;

/// Checks the source and the tag of `call`, and runs `probe` with them.
#[inline(always)]
fn run<'py, T: Send>(
    group: &Bound<'py, Group>,
    call: &str,
    (source, tag): (Argument<'_, 'py>, Argument<'_, 'py>),
    probe: impl FnOnce(&allfold::Group, Source, Tag) -> allfold::Result<T> + Send,
) -> PyResult<T> {
    let (py, group) = (group.py(), group.get());
    let (from, tag) = origin(source, tag).map_err(|it| group.transfer_refusal(py, call, it))?;
    wait(py, &group.exceptions, || probe(&group.inner, from, tag))
}

/// `None` if it is not blocking, and there is no such message.
#[pyfunction]
#[pyo3(signature = (group, source, tag, is_blocking, /))]
pub fn probe<'py>(
    group: &Bound<'py, Group>,
    source: Argument<'_, 'py>,
    tag: Argument<'_, 'py>,
    is_blocking: bool,
) -> PyResult<Option<Status>> {
    let found = run(group, "probe", (source, tag), |group, from, tag| match is_blocking {
        true => group.probe(from, tag).map(Some),
        false => group.try_probe(from, tag),
    });
    Ok(found?.map(Status))
}

/// As [`probe`].
#[pyfunction]
#[pyo3(signature = (group, source, tag, is_blocking, /))]
pub fn matched_probe<'py>(
    group: &Bound<'py, Group>,
    source: Argument<'_, 'py>,
    tag: Argument<'_, 'py>,
    is_blocking: bool,
) -> PyResult<Option<Bound<'py, Message>>> {
    let found = run(group, "matched_probe", (source, tag), |group, from, tag| match is_blocking {
        true => group.matched_probe(from, tag).map(Some),
        false => group.try_matched_probe(from, tag),
    })?;
    let make = |message: allfold::Message| {
        let status = PyClassInitializer::from(Status(message.status()));
        Bound::new(group.py(), status.add_subclass(Message::new(group, message)))
    };
    found.map(make).transpose()
}

#[pyfunction]
#[pyo3(signature = (group, source, tag, dtype, max_bytes, /))]
pub fn recv_array<'py>(
    group: &Bound<'py, Group>,
    source: Argument<'_, 'py>,
    tag: Argument<'_, 'py>,
    dtype: Argument<'_, 'py>,
    max_bytes: Argument<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let message = run(group, "recv_array", (source, tag), allfold::Group::matched_probe)?;
    Message::new(group, message).recv_array(group.py(), dtype, max_bytes)
}

#[pyfunction]
#[pyo3(signature = (group, source, tag, max_bytes, /))]
pub fn recv_object<'py>(
    group: &Bound<'py, Group>,
    source: Argument<'_, 'py>,
    tag: Argument<'_, 'py>,
    max_bytes: Argument<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, has_limit) = (group.py(), max_bytes.is_some());
    // A small object needs no decision, so it is received before this thread takes the GIL again.
    let found = run(group, "recv_object", (source, tag), |group, from, tag| {
        let message = group.matched_probe(from, tag)?;
        let status = message.status();
        if has_limit || dtype_of(status) != DType::PICKLE || status.bytes() > SMALL_BYTES {
            return Ok(Continue(message));
        }
        Caller::recv_pickle(message).map(Break)
    })?;
    match found {
        Break(bytes) => unpickle(PyByteArray::new(py, &bytes).as_any()),
        Continue(message) => Message::new(group, message).recv_object(py, max_bytes),
    }
}
