//! The array API's probes, and the messages that they find.

use std::sync::Mutex;

use allfold::Status;
use allfold::bindings::{Caller, DType, Lease, dtype_of};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::group::Group;
use crate::sync::lock;
use crate::transfers::{Argument, origin};
use crate::waiting::wait;

#[pyclass(frozen, module = "allfold._native")]
pub struct Message {
    status: Status,
    /// After a matched probe, until it has been received or released. A receive takes it out
    /// meanwhile, so that no other thread can use it.
    matched: Mutex<Option<allfold::Message>>,
    group: Py<Group>,
}

/// `None` if it is not blocking, and there is no such message.
#[pyfunction]
#[pyo3(signature = (group, source, tag, is_matched, is_blocking, /))]
pub fn probe<'py>(
    group: &Bound<'py, Group>,
    source: Argument<'_, 'py>,
    tag: Argument<'_, 'py>,
    is_matched: bool,
    is_blocking: bool,
) -> PyResult<Option<Message>> {
    let (py, native) = (group.py(), group.get());
    let refuse =
        |cause| native.transfer_refusal(py, if is_matched { "recv" } else { "probe" }, cause);
    let ((from, tag), inner) = (origin(source, tag).map_err(refuse)?, &*native.inner);
    let plain = |status| (status, None);
    let matched = |message: allfold::Message| (message.status(), Some(message));
    let found = wait(py, &native.exceptions, || {
        Ok(match (is_matched, is_blocking) {
            (false, true) => Some(plain(inner.probe(from, tag)?)),
            (false, false) => inner.try_probe(from, tag)?.map(plain),
            (true, true) => Some(matched(inner.matched_probe(from, tag)?)),
            (true, false) => inner.try_matched_probe(from, tag)?.map(matched),
        })
    })?;
    Ok(found.map(|(status, matched)| Message {
        status,
        matched: Mutex::new(matched),
        group: group.clone().unbind(),
    }))
}

#[pymethods]
impl Message {
    #[getter]
    fn source(&self) -> usize {
        self.status.source()
    }

    #[getter]
    fn tag(&self) -> u64 {
        self.status.tag()
    }

    /// A number that stands for its element type.
    #[getter]
    fn type_code(&self) -> u32 {
        dtype_of(self.status).code()
    }

    /// What errors call its element type.
    #[getter]
    fn type_name(&self) -> String {
        dtype_of(self.status).to_string()
    }

    #[getter]
    fn count(&self) -> u64 {
        self.status.bytes() / dtype_of(self.status).size() as u64
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.status.bytes()
    }

    fn recv(&self, data: &Bound<'_, PyAny>) -> PyResult<()> {
        self.with_matched(data.py(), |message| self.receive(message, data, None))
    }

    /// Receives a pickled object into bytes. Any other message is a mismatch.
    fn recv_pickle(&self, data: &Bound<'_, PyAny>) -> PyResult<()> {
        self.with_matched(data.py(), |message| self.receive(message, data, Some(DType::PICKLE)))
    }

    /// Fails the group, because the program has called `receive`, which this message does not fit.
    fn mismatch(&self, py: Python<'_>, receive: &str) -> PyResult<()> {
        let exceptions = &self.group.get().exceptions;
        self.with_matched(py, |message| {
            wait(py, exceptions, || Err(Caller::mismatch(message, receive)))
        })
    }

    /// The exception for a `call` that is refused because of `cause`.
    fn refusal(&self, call: &str, cause: Bound<'_, PyAny>) -> PyErr {
        self.group.get().transfer_refusal(cause.py(), call, PyErr::from_value(cause))
    }

    fn release(&self, py: Python<'_>) {
        let matched = lock(&self.matched).take();
        matched.into_iter().for_each(|message| py.detach(|| drop(message)));
    }

    fn __str__(&self) -> String {
        self.status.to_string()
    }
}

impl Message {
    /// The message is kept if `receive` fails.
    fn with_matched(
        &self,
        py: Python<'_>,
        receive: impl FnOnce(&mut allfold::Message) -> PyResult<()>,
    ) -> PyResult<()> {
        let Some(mut message) = lock(&self.matched).take() else {
            let cause = PyValueError::new_err("the message has been received or released already");
            return Err(self.group.get().transfer_refusal(py, "recv", cause));
        };
        receive(&mut message).inspect_err(|_| *lock(&self.matched) = Some(message))
    }

    /// `dtype` replaces the array's own.
    fn receive(
        &self,
        message: &mut allfold::Message,
        data: &Bound<'_, PyAny>,
        dtype: Option<DType>,
    ) -> PyResult<()> {
        let (py, group) = (data.py(), self.group.get());
        let mut shortcut = group.shortcut();
        let call = |mut lease: Lease<'_>| {
            dtype.inspect(|&dtype| lease.retype(dtype));
            Caller::recv_message_leased(message, lease)
        };
        if let Some(outcome) = shortcut.transfer(data, false, call) {
            return outcome;
        }
        shortcut.interrupt.map_or(Ok(()), Err)?;
        let refuse = |cause| group.transfer_refusal(py, "recv", cause);
        let mut array = Array::of(data, false).map_err(refuse)?;
        dtype.inspect(|&dtype| array.region.retype(dtype));
        wait(py, &group.exceptions, || Caller::recv_message(message, &array.region))
    }
}

/// Giving a message back may end another thread's receive, so that happens with the GIL released.
impl Drop for Message {
    fn drop(&mut self) {
        if lock(&self.matched).is_some() {
            Python::try_attach(|py| self.release(py));
        }
    }
}
