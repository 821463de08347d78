//! [`Call`], through which the program follows an async call.

use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use allfold::ErrorKind;
use allfold::bindings::{has_ended, has_succeeded, label, waiter};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::context::{Context, Object};
use super::open::OpenCall;
use super::order::HookRun;
use crate::errors::{Error, KeptError, TimedOutError};
use crate::group::Group;
use crate::inbox::Callback;
use crate::stream::Waiter;
use crate::sync::{lock, wait_until};
use crate::waiting::{duration, wait, wait_whatever_the_outcome};

/// What a deferred call came to. It is `None` if it has been waited for already.
type Made = Result<Option<Arc<OpenCall>>, Arc<KeptError>>;

/// A call that waits for its turn.
#[derive(Default)]
pub(super) struct Deferred {
    state: Mutex<(Option<Made>, Vec<Callback>)>,
    was_made: Condvar,
}

impl Deferred {
    /// `made` is what Python's function returned: a [`Call`] that is not deferred, or `None`.
    pub fn resolve(&self, py: Python<'_>, made: PyResult<Bound<'_, PyAny>>) {
        let made = match made {
            Ok(made) => {
                made.cast::<Call>().ok().and_then(|call| call.get().made()).unwrap_or(Ok(None))
            }
            Err(error) => Err(Arc::new(KeptError::new(py, error))),
        };
        let call = made.as_ref().ok().cloned().flatten();
        let (_, callbacks) = std::mem::replace(&mut *lock(&self.state), (Some(made), Vec::new()));
        self.was_made.notify_all();
        callbacks.into_iter().for_each(|it| it.post_after(call.as_ref().map(|call| &call.work)));
    }
}

pub(super) enum Progress {
    Made(Arc<OpenCall>),
    Deferred(Arc<Deferred>),
}

#[pyclass(frozen, module = "allfold._native")]
pub struct Call {
    context: Arc<Context>,
    progress: Progress,
    /// The core's name for the collective, or "send" or "recv".
    #[pyo3(get)]
    name: &'static str,
    /// How many collectives the group had made with this call.
    #[pyo3(get)]
    sequence_number: u64,
    /// Replaces the group's time-out.
    timeout: Option<Duration>,
}

#[pymethods]
impl Call {
    /// Waits for the end, which the program has then seen, and raises the call's error.
    #[pyo3(name = "wait", signature = (seconds=None, /))]
    fn wait_seconds(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        self.wait(py, seconds.map(duration).transpose()?)
    }

    /// Waits until the program's tensors hold the result, and returns the kind of the call's error,
    /// if it has one. It raises only an interrupt, and the program has not seen the call end.
    fn finish(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.await_making(py, None)?;
        let kind = match self.made() {
            Some(Ok(Some(call))) => {
                let outcome = wait_whatever_the_outcome(py, &call.work)?;
                call.finish_copies(py)?;
                outcome.err().map(|error| error.kind())
            }
            Some(Err(_)) => Some(ErrorKind::Invalid),
            _ => None,
        };
        Ok(kind.map(|kind| format!("{kind:?}")))
    }

    fn has_ended(&self, py: Python<'_>) -> bool {
        match self.made() {
            Some(Ok(Some(call))) => has_ended(&call.work) || py.detach(|| call.work.is_done()),
            made => made.is_some(),
        }
    }

    fn post_when_done(&self, callback: &Callback) {
        match &self.progress {
            Progress::Made(call) => callback.clone().post_after(Some(&call.work)),
            Progress::Deferred(deferred) => {
                let mut state = lock(&deferred.state);
                let Some(made) = &state.0 else { return state.1.push(callback.clone()) };
                let call = made.as_ref().ok().cloned().flatten();
                drop(state);
                callback.clone().post_after(call.as_ref().map(|call| &call.work));
            }
        }
    }

    /// For a send or a receive, whose clock runs only while something waits for it.
    fn waiter(&self) -> Option<Waiter> {
        let Progress::Made(call) = &self.progress else { return None };
        matches!(self.name, "send" | "recv").then(|| Waiter(Some(waiter(&call.work))))
    }

    /// See `Order::reserve_for_callbacks`.
    fn reserve_for_callbacks(&self) -> Option<HookRun> {
        self.context.order.reserve_for_callbacks()
    }

    #[getter]
    fn group(&self, py: Python<'_>) -> Py<Group> {
        self.context.group.clone_ref(py)
    }

    #[getter]
    fn source(&self) -> Option<usize> {
        self.made()?.ok()??.work.source()
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.timeout.unwrap_or_else(|| self.context.group.get().timeout()).as_secs_f64()
    }

    #[getter]
    fn label(&self) -> String {
        match self.made() {
            Some(Ok(Some(call))) => label(&call.work),
            _ => format!("{} on group {:?}", self.name, self.context.group.get().inner.name()),
        }
    }
}

impl Call {
    /// For a call that has been counted, if it is a collective.
    #[inline]
    pub(super) fn new(
        context: &Arc<Context>,
        name: &'static str,
        progress: Progress,
        timeout: Option<Duration>,
    ) -> Self {
        Self {
            context: Arc::clone(context),
            progress,
            name,
            sequence_number: context.count(),
            timeout,
        }
    }

    /// Makes torch's handle. Setting its attributes here saves a call of a Python `__init__`.
    #[inline]
    pub(super) fn into_work<'py>(self, result: &Bound<'py, PyList>) -> PyResult<Object<'py>> {
        let py = result.py();
        let work = self.context.environment.get().work_type.bind(py).call0()?;
        let collected = lock(&self.context.collected).as_ref().map(|works| works.bind(py).clone());
        work.setattr(intern!(py, "call"), self)?;
        work.setattr(intern!(py, "tensors"), result)?;
        collected.map_or(Ok(()), |works| works.append(&work)).map(|()| work)
    }

    /// `None` while it waits for its turn.
    #[inline]
    fn made(&self) -> Option<Made> {
        match &self.progress {
            Progress::Made(call) => Some(Ok(Some(Arc::clone(call)))),
            Progress::Deferred(deferred) => lock(&deferred.state).0.clone(),
        }
    }

    /// Returns what is left of the limit.
    #[inline]
    fn await_making(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<Option<Duration>> {
        let Progress::Deferred(deferred) = &self.progress else { return Ok(limit) };
        let start = Instant::now();
        if !wait_until(py, (&deferred.state, &deferred.was_made), limit, |it| it.0.is_some())? {
            let message =
                format!("{} has not ended after {:?}", self.label(), limit.unwrap_or_default());
            return Err(self.context.group.get().exceptions.make(
                py,
                ErrorKind::TimedOut,
                &message,
                &[],
            ));
        }
        Ok(limit.map(|limit| limit.saturating_sub(start.elapsed())))
    }

    pub(super) fn wait(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<()> {
        let limit = self.await_making(py, limit)?;
        let Some(call) = self.made().transpose().map_err(|error| error.to_raise(py))?.flatten()
        else {
            return Ok(());
        };
        let wait_in_core = || {
            wait(py, &self.context.group.get().exceptions, || match limit {
                Some(limit) => call.work.wait_timeout(limit),
                None => call.work.wait(),
            })
        };
        if !has_succeeded(&call.work)
            && let Err(error) = wait_in_core()
        {
            if error.is_instance_of::<Error>(py)
                && !error.is_instance_of::<TimedOutError>(py)
                && has_ended(&call.work)
            {
                call.abandon();
            }
            return Err(error);
        }
        self.context.close_up_to(py, Some(&call))?;
        call.outcome(py, &self.context.group.get().exceptions)
    }

    /// Makes a blocking call of an async one. It ends in a verdict rather than go on behind the
    /// program's back, so its time-out also ends the earlier calls that hold it up.
    pub(super) fn block(&self, py: Python<'_>) -> PyResult<()> {
        let group = self.context.group.get();
        let outcome = match (self.wait(py, self.timeout), self.timeout) {
            (Err(error), Some(timeout)) if error.is_instance_of::<TimedOutError>(py) => {
                let usual = group.timeout();
                group.inner.set_timeout(timeout);
                let outcome = self.wait(py, None);
                group.inner.set_timeout(usual);
                outcome
            }
            (outcome, _) => outcome,
        };
        outcome.inspect_err(|error| group.abort_if_interrupted(py, error))
    }
}
