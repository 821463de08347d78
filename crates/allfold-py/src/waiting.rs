//! Runs the core with the GIL released, and lets a signal handler's exception end its waits.

use std::cell::Cell;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::Exceptions;

thread_local! {
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Has the surrounding [`wait`] raise `exception`, whatever the core returns.
pub fn raise_instead(exception: PyErr) {
    RAISED.set(Some(exception));
}

fn has_handler_raised() -> bool {
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    raised.map(raise_instead).is_some()
}

#[inline]
pub fn wait<T: Send>(
    py: Python<'_>,
    exceptions: &Exceptions,
    body: impl FnOnce() -> allfold::Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| allfold::interruptible(has_handler_raised, body));
    match RAISED.take() {
        Some(exception) => Err(exception),
        None => outcome.map_err(|error| exceptions.of(py, &error)),
    }
}

/// Waits for the end of the work, and returns its outcome. It raises only an interrupt.
pub fn wait_whatever_the_outcome(
    py: Python<'_>,
    work: &allfold::Work,
) -> PyResult<allfold::Result<()>> {
    let outcome = py.detach(|| allfold::interruptible(has_handler_raised, || work.wait()));
    RAISED.take().map_or(Ok(outcome), Err)
}

/// A time-out in seconds. Infinity means none.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(PyValueError::new_err(format!("a time-out cannot be {seconds} seconds")));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
