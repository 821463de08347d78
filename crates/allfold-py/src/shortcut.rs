//! A fast path for the blocking `dist.all_reduce` of one plain tensor. A small call's time is
//! mostly overhead, so this reads torch's options in Rust instead of Python.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold::Op;
use pyo3::ffi::{PyObject, PyObject_CallFunctionObjArgs};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet, PyType};

use crate::arguments;
use crate::array::Description;
use crate::group::Group;
use crate::watchers::Watchers;

/// The parts of torch that the call needs, looked up once.
#[pyclass(frozen, module = "allfold._native")]
pub struct Shortcut {
    group: Py<Group>,
    /// `None` if calls arrive through torch's dispatcher, whose observers have seen them already.
    watchers: Option<Py<Watchers>>,
    /// While it has any, every call takes the dispatcher.
    reasons_to_dispatch: Py<PySet>,
    calls: AtomicU64,
    options_type: Py<PyType>,
    tensor_types: Vec<Py<PyType>>,
    is_async: Py<PyAny>,
    timeout_in: Py<PyAny>,
    op_in: Py<PyAny>,
    hash_of_op: Py<PyAny>,
    ops: Vec<(isize, Op, Py<PyAny>)>,
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new(
        group: Py<Group>,
        watchers: Option<Py<Watchers>>,
        reasons_to_dispatch: Py<PySet>,
        options_type: Bound<'_, PyType>,
        tensor_types: Vec<Py<PyType>>,
        op_type: &Bound<'_, PyType>,
        op_by_hash: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let getter = |name| options_type.getattr(name)?.getattr("fget").map(Bound::unbind);
        let op = |(hash, name): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
            Ok((hash.extract()?, arguments::op(Some(&name))?, name.unbind()))
        };
        Ok(Self {
            group,
            watchers,
            reasons_to_dispatch,
            calls: AtomicU64::new(0),
            tensor_types,
            is_async: getter("asyncOp")?,
            timeout_in: getter("timeout")?,
            op_in: getter("reduceOp")?,
            hash_of_op: op_type.getattr("__hash__")?.unbind(),
            ops: op_by_hash.iter().map(op).collect::<PyResult<_>>()?,
            options_type: options_type.unbind(),
        })
    }

    /// How many calls it has made.
    #[getter]
    fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    /// Returns false, with nothing done, for any other kind of call.
    #[pyo3(signature = (tensors, options, /))]
    fn all_reduce(&self, tensors: &Bound<'_, PyAny>, options: &Bound<'_, PyAny>) -> PyResult<bool> {
        if !self.reasons_to_dispatch.bind(options.py()).is_empty()
            || !has_type(options, &self.options_type)
            || call(&self.is_async, options)?.is_truthy()?
        {
            return Ok(false);
        }
        // Torch writes "no time-out of its own" as -1 ms, whose `days` are -1.
        let timeout = call(&self.timeout_in, options)?;
        if timeout.getattr(intern!(options.py(), "days"))?.extract::<isize>()? >= 0 {
            return Ok(false);
        }
        let tensor = match tensors.cast_exact::<PyList>() {
            Ok(tensors) if tensors.len() == 1 => tensors.get_item(0)?,
            _ => return Ok(false),
        };
        let hash: isize = call(&self.hash_of_op, &call(&self.op_in, options)?)?.extract()?;
        let is_plain = self.tensor_types.iter().any(|kind| has_type(&tensor, kind));
        let Some((_, op, name)) = self.ops.iter().find(|op| is_plain && op.0 == hash) else {
            return Ok(false);
        };
        if let Some(watchers) = self.watchers.as_ref().map(Py::get)
            && (watchers.would_see_any_call() || watchers.needs_gradient(&tensor)?)
        {
            return Ok(false);
        }
        // A meta tensor has no description.
        match &Description::of(&tensor, false) {
            Ok(array) if !array.may_need_a_copy() => {
                self.calls.fetch_add(1, Ordering::Relaxed);
                let name = name.bind(tensor.py());
                self.group.get().all_reduce_described(&tensor, array, name, *op).map(|()| true)
            }
            _ => Ok(false),
        }
    }
}

fn has_type(object: &Bound<'_, PyAny>, kind: &Py<PyType>) -> bool {
    object.get_type_ptr().cast() == kind.as_ptr()
}

/// Under the stable ABI, PyO3's own calls build a tuple.
#[inline]
fn call<'py>(function: &Py<PyAny>, argument: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let end = ptr::null_mut::<PyObject>();
    // SAFETY: both objects are alive, we hold the GIL, and the result is a new reference or null.
    unsafe {
        let result = PyObject_CallFunctionObjArgs(function.as_ptr(), argument.as_ptr(), end);
        Bound::from_owned_ptr_or_err(argument.py(), result)
    }
}
