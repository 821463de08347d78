//! What the array API's probes return: the status of a message, or the message itself.
//!
//! These are public classes with no wrapper in Python, which would double the time of a small receive.

use std::sync::Mutex;

use allfold::bindings::{Caller, DType, Lease, dtype_of};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::allocation;
use crate::array::Array;
use crate::group::{Argument, Group};
use crate::sync::lock;
use crate::waiting::wait;

/// Describes a message that is waiting for its receive.
#[pyclass(frozen, subclass, module = "allfold")]
pub struct Status(pub allfold::Status);

#[pymethods]
impl Status {
    /// The rank that sent it.
    #[getter]
    fn source(&self) -> usize {
        self.0.source()
    }

    /// The tag that it was sent with.
    #[getter]
    fn tag(&self) -> u64 {
        self.0.tag()
    }

    /// The NumPy dtype of its elements. If there is none it is a name, such as "pickle".
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        allocation::numpy_type(py, self.0)
    }

    /// The number of its elements. For an object, records or strings, that of its bytes.
    #[getter]
    fn count(&self) -> u64 {
        allocation::count(self.0)
    }

    /// Its length in bytes.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.bytes()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        Ok(format!("<allfold.{} {}>", this.get_type().name()?, this.get().0))
    }
}

/// A message that `Group.matched_probe` has set aside, so that no other call can see it.
///
/// Receive it once, with any of its methods. After a refusal it can still be received.
#[pyclass(frozen, extends = Status, module = "allfold")]
pub struct Message {
    /// `None` once it has been received or released. A receive takes it out meanwhile, so that no
    /// other thread can use it.
    matched: Mutex<Option<allfold::Message>>,
    group: Py<Group>,
}

#[pymethods]
impl Message {
    /// Receives it into an array of exactly its type and length.
    fn recv(&self, data: &Bound<'_, PyAny>) -> PyResult<()> {
        self.with_matched(data.py(), |group, message| receive(group, message, data, None))
    }

    /// Receives it as `Group.recv_array` does.
    #[pyo3(signature = (dtype=None, *, max_bytes=None))]
    pub fn recv_array<'py>(
        &self,
        py: Python<'py>,
        dtype: Argument<'_, 'py>,
        max_bytes: Argument<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.with_matched(py, |group, message| {
            let status = message.status();
            if dtype_of(status) == DType::PICKLE {
                return Err(mismatch(py, group, message, "recv_array()"));
            }
            let array = allocation::check_size(py, status, max_bytes)
                .and_then(|()| allocation::array_for(py, status, dtype))
                .map_err(|cause| group.transfer_refusal(py, "recv_array", cause))?;
            receive(group, message, &array, None).map(|()| array)
        })
    }

    /// Receives it as `Group.recv_object` does.
    #[pyo3(signature = (*, max_bytes=None))]
    pub fn recv_object<'py>(
        &self,
        py: Python<'py>,
        max_bytes: Argument<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let bytes = self.with_matched(py, |group, message| {
            let status = message.status();
            if dtype_of(status) != DType::PICKLE {
                return Err(mismatch(py, group, message, "recv_object()"));
            }
            let refuse = |cause| group.transfer_refusal(py, "recv_object", cause);
            allocation::check_size(py, status, max_bytes).map_err(refuse)?;
            let bytes = allocation::bytes_for(py, status).map_err(refuse)?;
            receive(group, message, &bytes, Some(DType::PICKLE)).map(|()| bytes)
        })?;
        allocation::unpickle(&bytes)
    }

    /// Puts it back among the waiting messages, unless it has been received. That also happens when
    /// this object is freed.
    fn release(&self, py: Python<'_>) {
        let matched = lock(&self.matched).take();
        matched.into_iter().for_each(|message| py.detach(|| drop(message)));
    }
}

impl Message {
    pub fn new(group: &Bound<'_, Group>, message: allfold::Message) -> Self {
        Self { matched: Mutex::new(Some(message)), group: group.clone().unbind() }
    }

    /// The message is kept if `receive` fails.
    fn with_matched<T>(
        &self,
        py: Python<'_>,
        receive: impl FnOnce(&Group, &mut allfold::Message) -> PyResult<T>,
    ) -> PyResult<T> {
        let (group, matched) = (self.group.get(), lock(&self.matched).take());
        let Some(mut message) = matched else {
            let cause = PyValueError::new_err("the message has been received or released already");
            return Err(group.transfer_refusal(py, "recv", cause));
        };
        receive(group, &mut message).inspect_err(|_| *lock(&self.matched) = Some(message))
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

/// `dtype` replaces the array's own.
fn receive(
    group: &Group,
    message: &mut allfold::Message,
    data: &Bound<'_, PyAny>,
    dtype: Option<DType>,
) -> PyResult<()> {
    let (py, mut shortcut) = (data.py(), group.shortcut());
    let call = |lease: Lease<'_>| Caller::recv_message_leased(message, lease);
    if let Some(outcome) = dtype.is_none().then(|| shortcut.transfer(data, false, call)).flatten() {
        return outcome;
    }
    shortcut.interrupt.map_or(Ok(()), Err)?;
    let mut array =
        Array::of(data, false).map_err(|cause| group.transfer_refusal(py, "recv", cause))?;
    dtype.inspect(|&dtype| array.region.retype(dtype));
    wait(py, &group.exceptions, || Caller::recv_message(message, &array.region))
}

#[cold]
fn mismatch(py: Python<'_>, group: &Group, message: &allfold::Message, call: &str) -> PyErr {
    group.exceptions.of(py, &py.detach(|| Caller::mismatch(message, call)))
}
