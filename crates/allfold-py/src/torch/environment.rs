//! What the calls need from torch and from the backend's Python code, looked up once.

use allfold::Op;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyType};

use crate::arguments;

#[pyclass(frozen, module = "allfold._native")]
pub struct Environment {
    plain_types: Vec<Py<PyType>>,
    /// By the hash of torch's op, which costs less to read than its kind.
    pub(super) ops: Vec<(isize, Op)>,
    pub(super) hash_of_op: Py<PyAny>,
    /// The attribute of a tensor that counts the writes to it.
    pub(super) version_counter: Py<PyString>,
    pub(super) work_type: Py<PyType>,
    helpers: Py<PyAny>,
}

#[pymethods]
impl Environment {
    #[new]
    fn new(
        plain_types: Vec<Py<PyType>>,
        op_by_hash: &Bound<'_, PyDict>,
        hash_of_op: Py<PyAny>,
        version_counter: Py<PyString>,
        work_type: Py<PyType>,
        helpers: Py<PyAny>,
    ) -> PyResult<Self> {
        let op = |(hash, name): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
            Ok((hash.extract()?, arguments::op(Some(&name))?))
        };
        let ops = op_by_hash.iter().map(op).collect::<PyResult<_>>()?;
        Ok(Self { plain_types, ops, hash_of_op, version_counter, work_type, helpers })
    }
}

impl Environment {
    /// Whether it is a tensor or a parameter, and no other subclass.
    #[inline]
    pub(super) fn is_plain(&self, tensor: &Bound<'_, PyAny>) -> bool {
        self.plain_types.iter().any(|kind| tensor.get_type_ptr().cast() == kind.as_ptr())
    }

    /// Calls one of the Python functions that serve the unusual cases. `_environment.py` lists them.
    #[cold]
    pub(super) fn help<'py>(
        &self,
        py: Python<'py>,
        function: &str,
        arguments: impl PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.helpers.bind(py).call_method1(function, arguments)
    }
}
