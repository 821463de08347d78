//! Streams, events and work handles.

use pyo3::prelude::*;

use crate::errors::Exceptions;
use crate::inbox::Callback;
use crate::waiting::{duration, wait};

#[pyclass(frozen, module = "allfold._native")]
pub struct Work {
    pub inner: allfold::Work,
    pub exceptions: Exceptions,
}

#[pymethods]
impl Work {
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = timeout.map(duration).transpose()?;
        wait(py, &self.exceptions, || match timeout {
            Some(timeout) => self.inner.wait_timeout(timeout),
            None => self.inner.wait(),
        })
    }

    fn is_done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.inner.is_done())
    }

    fn post_when_done(&self, callback: &Callback) {
        callback.clone().post_after(Some(&self.inner));
    }

    fn waiter(&self) -> Waiter {
        Waiter(Some(allfold::bindings::waiter(&self.inner)))
    }

    #[getter]
    fn source(&self) -> Option<usize> {
        self.inner.source()
    }

    #[getter]
    fn tag(&self) -> Option<u64> {
        self.inner.tag()
    }

    #[getter]
    fn label(&self) -> String {
        allfold::bindings::label(&self.inner)
    }
}

/// Its work counts as waited for until this is closed or dropped.
#[pyclass(module = "allfold._native")]
pub struct Waiter(pub Option<allfold::bindings::Waiter>);

#[pymethods]
impl Waiter {
    fn close(&mut self) {
        self.0.take();
    }
}

#[pyclass(frozen, module = "allfold._native")]
pub struct Stream {
    pub inner: allfold::Stream,
    pub exceptions: Exceptions,
}

#[pymethods]
impl Stream {
    #[new]
    fn new(py: Python<'_>, exceptions: Py<PyAny>) -> PyResult<Self> {
        let exceptions = Exceptions(exceptions);
        Ok(Self { inner: wait(py, &exceptions, allfold::Stream::new)?, exceptions })
    }

    fn record(&self, py: Python<'_>) -> PyResult<Event> {
        let inner = wait(py, &self.exceptions, || self.inner.record())?;
        Ok(Event { inner, exceptions: self.exceptions.clone_ref(py) })
    }

    fn wait_event(&self, py: Python<'_>, event: &Event) -> PyResult<()> {
        wait(py, &self.exceptions, || self.inner.wait_event(&event.inner))
    }

    fn synchronize(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = timeout.map(duration).transpose()?;
        wait(py, &self.exceptions, || match timeout {
            Some(timeout) => self.inner.synchronize_timeout(timeout),
            None => self.inner.synchronize(),
        })
    }
}

#[pyclass(frozen, module = "allfold._native")]
pub struct Event {
    inner: allfold::Event,
    exceptions: Exceptions,
}

#[pymethods]
impl Event {
    fn query(&self, py: Python<'_>) -> bool {
        py.detach(|| self.inner.query())
    }

    fn is_wait_owed(&self) -> bool {
        self.inner.is_wait_owed()
    }

    fn synchronize(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = timeout.map(duration).transpose()?;
        wait(py, &self.exceptions, || match timeout {
            Some(timeout) => self.inner.synchronize_timeout(timeout),
            None => self.inner.synchronize(),
        })
    }

    fn elapsed_since(&self, py: Python<'_>, start: &Self) -> PyResult<f64> {
        let elapsed = wait(py, &self.exceptions, || self.inner.elapsed_since(&start.inner))?;
        Ok(elapsed.as_secs_f64())
    }
}
