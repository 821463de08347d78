//! Runs user code in order, on a thread that exists only while there is some to run.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::sync::{Condvar, Mutex};

/// How long an idle thread waits for another job.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Default)]
pub(crate) struct Worker(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    arrived: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    has_thread: bool,
}

impl Worker {
    pub fn submit(&self, job: Job) {
        let mut state = self.0.state.lock();
        state.jobs.push_back(job);
        let had_thread = std::mem::replace(&mut state.has_thread, true);
        drop(state);
        if had_thread {
            return self.0.arrived.notify_all();
        }
        let shared = Arc::clone(&self.0);
        if spawn(move || shared.serve()).is_err() {
            // The job stays queued, and the next one tries again. Waits for it have deadlines.
            self.0.state.lock().has_thread = false;
        }
    }
}

#[cfg(not(loom))]
fn spawn(serve: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let builder = std::thread::Builder::new().name("allfold-worker".into());
    builder.spawn(serve).map(drop)
}

#[cfg(loom)]
fn spawn(serve: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    loom::thread::Builder::new().spawn(serve).map(drop)
}

impl Shared {
    fn serve(&self) {
        loop {
            let mut state = self.state.lock();
            // Loom's waits never time out.
            if state.jobs.is_empty() && cfg!(not(loom)) {
                state = self.arrived.wait(state, LINGER);
            }
            let Some(job) = state.jobs.pop_front() else {
                state.has_thread = false;
                return;
            };
            drop(state);
            // The panic hook has reported it, and later jobs still have to run.
            let _ = catch_unwind(AssertUnwindSafe(job));
        }
    }
}
