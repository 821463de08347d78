//! Streams, events and work handles.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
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

/// Returns the index of one that has ended.
#[pyfunction]
pub fn wait_any(py: Python<'_>, works: Vec<Py<Work>>, timeout: Option<f64>) -> PyResult<usize> {
    wait_for_several(py, &works, timeout, |works, timeout| match timeout {
        Some(timeout) => allfold::Work::wait_any_timeout(works, timeout),
        None => allfold::Work::wait_any(works),
    })
}

#[pyfunction]
pub fn wait_all(py: Python<'_>, works: Vec<Py<Work>>, timeout: Option<f64>) -> PyResult<()> {
    wait_for_several(py, &works, timeout, |works, timeout| match timeout {
        Some(timeout) => allfold::Work::wait_all_timeout(works, timeout),
        None => allfold::Work::wait_all(works),
    })
}

fn wait_for_several<T: Send>(
    py: Python<'_>,
    works: &[Py<Work>],
    timeout: Option<f64>,
    body: fn(&[allfold::Work], Option<Duration>) -> allfold::Result<T>,
) -> PyResult<T> {
    let first =
        works.first().ok_or_else(|| PyValueError::new_err("there is no Work to wait for"))?;
    let timeout = timeout.map(duration).transpose()?;
    let works: Vec<_> = works.iter().map(|work| work.get().inner.clone()).collect();
    wait(py, &first.get().exceptions, || body(&works, timeout))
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
