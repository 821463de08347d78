//! Tells Python's threads which work has ended, so that the core's threads need not take the GIL.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

use crate::stream::Work;

#[pyclass(frozen, module = "allfold._native")]
#[derive(Default)]
pub struct Inbox(Arc<Tokens>);

#[derive(Default)]
struct Tokens {
    queue: Mutex<VecDeque<u64>>,
    arrived: Condvar,
}

impl Tokens {
    fn lock(&self) -> MutexGuard<'_, VecDeque<u64>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn put(&self, token: u64) {
        self.lock().push_back(token);
        self.arrived.notify_one();
    }
}

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn put(&self, token: u64) {
        self.0.put(token);
    }

    fn put_when_done(&self, py: Python<'_>, token: u64, work: &Work) -> PyResult<()> {
        let tokens = Arc::clone(&self.0);
        allfold::bindings::signal_when_done(&work.inner, move || tokens.put(token))
            .map_err(|error| work.exceptions.of(py, &error))
    }

    fn take(&self, py: Python<'_>) -> u64 {
        py.detach(|| {
            let mut queue = self.0.lock();
            loop {
                if let Some(token) = queue.pop_front() {
                    return token;
                }
                queue = self.0.arrived.wait(queue).unwrap_or_else(PoisonError::into_inner);
            }
        })
    }
}
