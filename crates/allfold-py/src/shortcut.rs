//! A fast path for the blocking `dist.all_reduce` of one plain tensor. A small call's time is
//! mostly overhead, so this reads torch's options in Rust instead of Python.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use allfold::Op;
use allfold::bindings::with_lazy_timeout;
use pyo3::ffi::{PyObject, PyObject_CallFunctionObjArgs};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet, PyType};

use crate::arguments;
use crate::array::Description;
use crate::group::Group;
use crate::waiting::{duration, raise_instead};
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
        let (py, description) = (tensor.py(), Description::of(&tensor, false));
        let Some(array) = description.as_ref().ok().filter(|it| !it.may_need_a_copy()) else {
            return Ok(false);
        };
        let (group, lease) = (self.group.get(), array.lease("all_reduce"));
        if lease.is_none() && timeout_in(&self.timeout_in, options)?.is_some() {
            return Ok(false);
        }
        self.calls.fetch_add(1, Ordering::Relaxed);
        let Some(lease) = lease else {
            return group.all_reduce_in_general(&tensor, name.bind(py)).map(|()| true);
        };
        OPTIONS.set(Some([self.timeout_in.clone_ref(py), options.clone().unbind()]));
        let call = || group.all_reduce_leased(py, array, lease, *op);
        let outcome = with_lazy_timeout(timeout_of_running_call, call);
        OPTIONS.take().into_iter().flatten().for_each(|it| it.drop_ref(py));
        outcome.map(|()| true)
    }
}

thread_local! {
    /// The getter of a time-out, and the options of the call that this thread is making. That getter
    /// takes a quarter of a microsecond, so only a call that has to wait uses it.
    static OPTIONS: Cell<Option<[Py<PyAny>; 2]>> = const { Cell::new(None) };
}

fn timeout_of_running_call() -> Option<Duration> {
    Python::try_attach(|py| {
        let [getter, options] = OPTIONS.take()?;
        timeout_in(&getter, options.bind(py)).map_err(raise_instead).ok()?
    })?
}

/// Torch writes "no time-out of its own" as zero, or as -1 ms.
fn timeout_in(getter: &Py<PyAny>, options: &Bound<'_, PyAny>) -> PyResult<Option<Duration>> {
    let timeout = call(getter, options)?.call_method0(intern!(options.py(), "total_seconds"))?;
    let seconds: f64 = timeout.extract()?;
    (seconds > 0.0).then(|| duration(seconds)).transpose()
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
