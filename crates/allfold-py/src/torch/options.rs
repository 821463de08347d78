//! Reads the options of a collective. Each field is a call into torch's C++, so a small call reads
//! as few as it can.

use std::cell::Cell;
use std::time::Duration;

use allfold::Op;
use allfold::bindings::{Collective, with_lazy_timeout};
use pyo3::ffi::{PyObject, PyObject_CallFunctionObjArgs};
use pyo3::intern;
use pyo3::prelude::*;

use super::environment::Environment;
use crate::arguments::{self, whole_number};
use crate::waiting::{duration, raise_instead};

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub op: Option<Op>,
    pub root: usize,
    /// Replaces the group's time-out. A blocking call may leave it to [`with_timeout_of`].
    pub timeout: Option<Duration>,
}

impl Options {
    #[inline]
    pub fn read(
        environment: &Environment,
        collective: Collective,
        given: &Bound<'_, PyAny>,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        use Collective::*;
        let py = given.py();
        let op = match collective {
            AllReduce | Reduce | ReduceScatter => {
                Some(op(environment, given.getattr(intern!(py, "reduceOp"))?)?)
            }
            _ => None,
        };
        Ok(Self { op, root: root(collective, given)?, timeout })
    }
}

#[inline]
pub(super) fn root(collective: Collective, given: &Bound<'_, PyAny>) -> PyResult<usize> {
    match collective.has_root() {
        true => whole_number(Some(&given.getattr(intern!(given.py(), "rootRank"))?), "the root"),
        false => Ok(0),
    }
}

/// Converts torch's `ReduceOp`.
#[inline]
pub(super) fn op(environment: &Environment, op: Bound<'_, PyAny>) -> PyResult<Op> {
    match plain_op(environment, &op)? {
        Some(op) => Ok(op),
        None => arguments::op(Some(&environment.help(op.py(), "op_with_factor", (op,))?)),
    }
}

/// `None` for an op with a factor.
#[inline]
pub(super) fn plain_op(environment: &Environment, op: &Bound<'_, PyAny>) -> PyResult<Option<Op>> {
    let hash: isize = call_with(&environment.hash_of_op, op)?.extract()?;
    Ok(environment.ops.iter().find(|known| known.0 == hash).map(|known| known.1))
}

#[inline]
pub(super) fn is_async(options: &Bound<'_, PyAny>) -> PyResult<bool> {
    options.getattr(intern!(options.py(), "asyncOp"))?.is_truthy()
}

/// Torch writes "no time-out of its own" as zero, or as -1 ms.
pub(super) fn timeout(options: &Bound<'_, PyAny>) -> PyResult<Option<Duration>> {
    let py = options.py();
    let timeout = options.getattr(intern!(py, "timeout"))?;
    if timeout.getattr(intern!(py, "days"))?.extract::<i64>()? < 0 {
        return Ok(None);
    }
    let seconds: f64 = timeout.call_method0(intern!(py, "total_seconds"))?.extract()?;
    (seconds > 0.0).then(|| duration(seconds)).transpose()
}

thread_local! {
    /// The options of the blocking call that this thread is making.
    static RUNNING: Cell<Option<Py<PyAny>>> = const { Cell::new(None) };
}

/// Runs one blocking collective, which reads the time-out in its `options` only if it has to wait.
/// That comes before any signal handler runs, so a handler's own call cannot take its place.
#[inline]
pub(super) fn with_timeout_of<T>(options: &Bound<'_, PyAny>, call: impl FnOnce() -> T) -> T {
    fn read() -> Option<Duration> {
        Python::try_attach(|py| timeout(RUNNING.take()?.bind(py)).map_err(raise_instead).ok()?)?
    }
    RUNNING.set(Some(options.clone().unbind()));
    let outcome = with_lazy_timeout(read, call);
    RUNNING.take().into_iter().for_each(|it| it.drop_ref(options.py()));
    outcome
}

/// Under the stable ABI, PyO3's own calls build a tuple.
#[inline]
pub(super) fn call_with<'py>(
    function: &Py<PyAny>,
    argument: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let end = std::ptr::null_mut::<PyObject>();
    // SAFETY: both objects are alive, we hold the GIL, and the result is a new reference or null.
    unsafe {
        let result = PyObject_CallFunctionObjArgs(function.as_ptr(), argument.as_ptr(), end);
        Bound::from_owned_ptr_or_err(argument.py(), result)
    }
}
