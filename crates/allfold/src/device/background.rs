//! Allocates, maps and pins on a thread of its own. Those calls may wait for every stream of the
//! device, and whoever runs a collective holds a lock, and may be a caller with a time limit.

use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::sync::{LazyLock, Mutex, PoisonError};

use super::driver;
use super::driver::failure;
use crate::error::Result;
use crate::worker::Worker;

/// One job at a time. Nothing rings when it ends, so it is polled like the device.
pub(crate) struct Errand<T>(Option<Receiver<Result<T>>>);

impl<T> Default for Errand<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> Errand<T> {
    /// Begins `job` unless one is under way. `None` until that has ended.
    pub fn poll(&mut self, job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Option<T>> {
        static RUNNER: LazyLock<Worker> = LazyLock::new(Worker::default);
        // A forked child has no such thread.
        driver::visit(|| Ok(()))?;
        self.0.get_or_insert_with(|| {
            let (report, outcome) = channel();
            RUNNER.submit(Box::new(move || drop(report.send(job()))));
            outcome
        });
        self.collect()
    }

    /// What the job under way has made, once it has ended.
    pub fn collect(&mut self) -> Result<Option<T>> {
        let outcome = match self.0.as_ref().map(Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => return Ok(None),
            Some(outcome) => outcome,
        };
        self.0 = None;
        outcome.map_err(|_| failure("setting up CUDA memory panicked"))?.map(Some)
    }

    /// As of the last poll.
    pub fn is_pending(&self) -> bool {
        self.0.is_some()
    }
}

/// What the first errand that succeeds has fetched, for any number of threads.
pub(crate) struct Provision<T>(Mutex<(Option<T>, Errand<T>)>);

impl<T> Default for Provision<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone + Send + 'static> Provision<T> {
    /// `None` while it is on its way.
    pub fn get(&self, fetch: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Option<T>> {
        let (kept, errand) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if kept.is_none() {
            *kept = errand.poll(fetch)?;
        }
        Ok(kept.clone())
    }
}
