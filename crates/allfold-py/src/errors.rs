//! Turns the core's errors into exceptions.

use allfold::ErrorKind;
use pyo3::prelude::*;

pyo3::import_exception!(allfold._errors, Error);
pyo3::import_exception!(allfold._errors, ConflictError);
pyo3::import_exception!(allfold._errors, DeviceError);
pyo3::import_exception!(allfold._errors, TimedOutError);

/// The kind of the refusal that an argument's `cause` leads to.
#[cold]
pub fn kind_of_refusal(py: Python<'_>, cause: &PyErr) -> ErrorKind {
    match cause {
        _ if cause.is_instance_of::<ConflictError>(py) => ErrorKind::Conflict,
        _ if cause.is_instance_of::<DeviceError>(py) => ErrorKind::Device,
        _ => ErrorKind::Invalid,
    }
}

/// An exception that is kept, to be raised any number of times.
///
/// Only copies are raised. The traceback of a raised exception may hold the object that keeps this,
/// in a cycle that Python's collector cannot see.
pub struct KeptError(PyErr);

impl KeptError {
    pub fn new(py: Python<'_>, error: PyErr) -> Self {
        Self(copy_of(py, &error))
    }

    pub fn to_raise(&self, py: Python<'_>) -> PyErr {
        copy_of(py, &self.0)
    }
}

/// It has no traceback.
#[cold]
fn copy_of(py: Python<'_>, error: &PyErr) -> PyErr {
    let copy = py.import("copy").and_then(|it| it.call_method1("copy", (error.value(py),)));
    copy.map_or_else(|failure| failure, PyErr::from_value)
}

/// A Python function that makes an exception from a kind's name, a message and ranks. The array
/// API and the torch backend each have their own.
pub struct Exceptions(pub Py<PyAny>);

impl Exceptions {
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self(self.0.clone_ref(py))
    }

    #[cold]
    pub fn of(&self, py: Python<'_>, error: &allfold::Error) -> PyErr {
        self.make(py, error.kind(), &error.to_string(), error.ranks())
    }

    #[cold]
    pub fn make(&self, py: Python<'_>, kind: ErrorKind, message: &str, ranks: &[usize]) -> PyErr {
        let made = self.0.bind(py).call1((format!("{kind:?}"), message, ranks));
        made.map_or_else(|failure| failure, PyErr::from_value)
    }
}
