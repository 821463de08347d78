//! Allocates, maps and pins CUDA memory on a background thread.
//!
//! Those driver calls may wait for every stream of the device. The thread that runs a collective
//! must not, since it holds a lock, and may be a caller with a time limit.

use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, TryRecvError, channel};

use super::driver::{self, failure};
use crate::error::Result;
use crate::sync::Mutex;
use crate::worker::Worker;

/// Runs one such job at a time. Nobody is notified when the job ends, so its owner polls for the
/// result, as it does for the device's events.
pub(crate) struct BackgroundAllocation<T>(Option<Receiver<Result<T>>>);

impl<T> Default for BackgroundAllocation<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> BackgroundAllocation<T> {
    /// Begins `job` unless one is under way. `None` until that has ended.
    pub fn poll(&mut self, job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Option<T>> {
        static RUNNER: LazyLock<Worker> = LazyLock::new(Worker::default);
        // A forked child has no such thread.
        driver::guarded(|| Ok(()))?;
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

    /// Whether a job was under way at the last poll.
    pub fn is_pending(&self) -> bool {
        self.0.is_some()
    }
}

/// A [`BackgroundAllocation`] that keeps its first successful result, for any number of threads.
pub(crate) struct CachedAllocation<T>(Mutex<(Option<T>, BackgroundAllocation<T>)>);

impl<T> Default for CachedAllocation<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone + Send + 'static> CachedAllocation<T> {
    /// The result, or `None` while `fetch` is running in the background.
    pub fn get(&self, fetch: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Option<T>> {
        let (kept, allocation) = &mut *self.0.lock();
        if kept.is_none() {
            *kept = allocation.poll(fetch)?;
        }
        Ok(kept.clone())
    }
}
