//! Hands Python's callback threads the callbacks that are due, so that the core's threads need not
//! take the GIL.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use allfold::bindings::signal_when_done;
use pyo3::prelude::*;

use crate::sync::lock;

#[pyclass(frozen, module = "allfold._native")]
#[derive(Default)]
pub struct Inbox(Arc<Due>);

#[derive(Default)]
struct Due {
    /// The callbacks, and whether the threads are to stop once those have run.
    queue: Mutex<(VecDeque<Py<PyAny>>, bool)>,
    arrived: Condvar,
}

/// A function that a callback thread runs once it has been posted, unless it was cancelled.
#[pyclass(frozen, module = "allfold._native")]
#[derive(Clone)]
pub struct Callback {
    function: Arc<Mutex<Option<Py<PyAny>>>>,
    due: Arc<Due>,
}

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn callback(&self, function: Py<PyAny>) -> Callback {
        Callback { function: Arc::new(Mutex::new(Some(function))), due: Arc::clone(&self.0) }
    }

    /// Waits for the next callback. After `close`, it returns `None` once there is none.
    fn take(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        py.detach(|| {
            let is_idle =
                |(due, is_closed): &mut (VecDeque<_>, bool)| due.is_empty() && !*is_closed;
            let queue = self.0.arrived.wait_while(lock(&self.0.queue), is_idle);
            queue.unwrap_or_else(PoisonError::into_inner).0.pop_front()
        })
    }

    fn close(&self) {
        lock(&self.0.queue).1 = true;
        self.0.arrived.notify_all();
    }
}

#[pymethods]
impl Callback {
    fn post(&self) {
        let Some(function) = lock(&self.function).take() else { return };
        lock(&self.due.queue).0.push_back(function);
        self.due.arrived.notify_one();
    }

    /// Does nothing once it has been posted.
    fn cancel(&self) {
        let _function = lock(&self.function).take();
    }
}

impl Callback {
    /// Posts it when the work has ended, or at once if there is none, or none that can end here, as
    /// in a forked child.
    pub fn post_after(self, work: Option<&allfold::Work>) {
        let own = self.clone();
        if work.is_none_or(|work| signal_when_done(work, move || own.post()).is_err()) {
            self.post();
        }
    }
}
