//! The array API's sends and receives.

use allfold::bindings::{Address, Caller, DType, Lease, TransferArguments};
use allfold::{Source, Tag};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::whole_number;
use crate::array::{Array, joined};
use crate::group::{Argument, Group};
use crate::stream::Stream;
use crate::waiting::wait;

#[inline(always)]
fn destination(to: Argument<'_, '_>, tag: Argument<'_, '_>) -> PyResult<(usize, u64)> {
    Ok((whole_number(to, "the peer")?, whole_number(tag, "the tag")?))
}

/// `None` stands for any.
#[inline(always)]
pub fn origin(source: Argument<'_, '_>, tag: Argument<'_, '_>) -> PyResult<(Source, Tag)> {
    let source = source.map(|_| whole_number(source, "the peer")).transpose()?;
    let tag = tag.map(|_| whole_number(tag, "the tag")).transpose()?;
    Ok((source.map_or(Source::Any, Source::Rank), tag.map_or(Tag::Any, Tag::Is)))
}

#[inline(always)]
fn address(is_send: bool, peer: Argument<'_, '_>, tag: Argument<'_, '_>) -> PyResult<Address> {
    match is_send {
        true => destination(peer, tag).map(|(to, tag)| Address::To(to, tag)),
        false => origin(peer, tag).map(|(source, tag)| Address::From(source, tag)),
    }
}

/// Blocks without a stream and returns the peer, and queues the call with one.
#[pyfunction]
#[pyo3(signature = (group, stream, is_send, data, peer, tag, /))]
pub fn transfer<'py>(
    group: &Group,
    stream: Option<&Stream>,
    is_send: bool,
    data: &Bound<'py, PyAny>,
    peer: Argument<'_, 'py>,
    tag: Argument<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = data.py();
    let refuse = |cause| group.transfer_refusal(py, if is_send { "send" } else { "recv" }, cause);
    let address = address(is_send, peer, tag).map_err(refuse)?;
    if stream.is_none() {
        let mut shortcut = group.shortcut();
        let call = |lease: Lease<'_>| Caller(&group.inner).transfer_leased(lease, address);
        if let Some(outcome) = shortcut.transfer(data, is_send, call) {
            return outcome?.into_bound_py_any(py);
        }
        shortcut.interrupt.map_or(Ok(()), Err)?;
    }
    let array = Array::of(data, stream.is_some()).map_err(refuse)?;
    transfer_region(py, group, stream, &TransferArguments { data: &array.region, address })
}

fn transfer_region<'py>(
    py: Python<'py>,
    group: &Group,
    stream: Option<&Stream>,
    message: &TransferArguments<'_>,
) -> PyResult<Bound<'py, PyAny>> {
    let caller = Caller(&group.inner);
    match stream {
        None => wait(py, &group.exceptions, || caller.transfer(message))?.into_bound_py_any(py),
        Some(stream) => group
            .work(py, || caller.queue_transfer(message, &stream.inner, None))?
            .into_bound_py_any(py),
    }
}

/// `None` for `to` or for `source` skips that half.
#[pyfunction]
#[pyo3(signature = (group, data, to, out, source, tag, recv_tag, /))]
pub fn sendrecv<'py>(
    group: &Group,
    data: &Bound<'py, PyAny>,
    to: Argument<'_, 'py>,
    out: &Bound<'py, PyAny>,
    source: Argument<'_, 'py>,
    tag: Argument<'_, 'py>,
    recv_tag: Argument<'_, 'py>,
) -> PyResult<()> {
    match (to, source) {
        (None, None) => return Ok(()),
        (Some(_), None) => return transfer(group, None, true, data, to, tag).map(drop),
        (None, Some(_)) => return transfer(group, None, false, out, source, recv_tag).map(drop),
        (Some(_), Some(_)) => {}
    }
    let (py, mut shortcut) = (data.py(), group.shortcut());
    let refuse = |cause| group.transfer_refusal(py, "sendrecv", cause);
    let to = address(true, to, tag).map_err(refuse)?;
    let from = address(false, source, recv_tag).map_err(refuse)?;
    if let Some(outcome) = shortcut.sendrecv((data, to), (out, from)) {
        return outcome;
    }
    shortcut.interrupt.map_or(Ok(()), Err)?;
    let data = Array::of(data, false).map_err(refuse)?;
    let out = Array::of(out, false).map_err(refuse)?;
    let send = TransferArguments { data: &data.region, address: to };
    let recv = TransferArguments { data: &out.region, address: from };
    wait(py, &group.exceptions, || Caller(&group.inner).sendrecv(&send, &recv))
}

/// [`transfer`] for a send of a pickled object. The `message` is its bytes, or a list of their parts.
#[pyfunction]
#[pyo3(signature = (group, stream, message, to, tag, /))]
pub fn send_pickle<'py>(
    group: &Group,
    stream: Option<&Stream>,
    message: &Bound<'py, PyAny>,
    to: Argument<'_, 'py>,
    tag: Argument<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = message.py();
    let refuse = |cause| group.transfer_refusal(py, "send_object", cause);
    let (to, tag) = destination(to, tag).map_err(refuse)?;
    let parts = match message.cast::<PyBytes>() {
        Ok(bytes) if stream.is_none() => {
            let (caller, bytes) = (Caller(&group.inner), bytes.as_bytes());
            let send = || caller.send_pickle(bytes, to, tag);
            return wait(py, &group.exceptions, send)?.into_bound_py_any(py);
        }
        Ok(_) => vec![message.clone()],
        Err(_) => message.extract()?,
    };
    let mut data = joined(&parts, stream.is_some()).map_err(refuse)?;
    data.retype(DType::PICKLE);
    transfer_region(
        py,
        group,
        stream,
        &TransferArguments { data: &data, address: Address::To(to, tag) },
    )
}
