//! Runs jobs that may block, such as user code and disk writes. They run in order, on a thread that
//! exists only while there are some to run.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sync::{Condvar, Mutex, debug_assert_unlocked};

/// How long an idle thread waits for another job.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Default)]
pub(crate) struct Worker(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    arrived: Condvar,
    idle: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    has_thread: bool,
    is_in_job: bool,
    is_awaited: bool,
}

impl Worker {
    pub fn submit(&self, job: Job) {
        self.submit_bounded(job, usize::MAX);
    }

    /// Drops the oldest job to make room, if `most_waiting` have not begun.
    pub fn submit_bounded(&self, job: Job, most_waiting: usize) {
        let mut state = self.0.state.lock();
        let _dropped = (state.jobs.len() >= most_waiting).then(|| state.jobs.pop_front());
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

    /// Waits until all jobs have ended, or the deadline has passed.
    pub fn wait_until_idle(&self, deadline: Instant) {
        debug_assert_unlocked();
        let mut state = self.0.state.lock();
        while (state.is_in_job || !state.jobs.is_empty())
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            state.is_awaited = true;
            state = self.0.idle.wait(state, left);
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
            state.is_in_job = false;
            if state.jobs.is_empty() && std::mem::take(&mut state.is_awaited) {
                self.idle.notify_all();
            }
            // Loom's waits never time out.
            if state.jobs.is_empty() && cfg!(not(loom)) {
                state = self.arrived.wait(state, LINGER);
            }
            let Some(job) = state.jobs.pop_front() else {
                state.has_thread = false;
                return;
            };
            state.is_in_job = true;
            drop(state);
            // The panic hook has reported it, and later jobs still have to run.
            let _ = catch_unwind(AssertUnwindSafe(job));
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn only_the_latest_jobs_wait_behind_one_that_hangs() {
        let (worker, (ran, log), (release, hang)) = (Worker::default(), channel(), channel::<()>());
        let first = ran.clone();
        worker.submit(Box::new(move || _ = (first.send(0), hang.recv())));
        assert_eq!(log.recv(), Ok(0));
        for number in 1..=100 {
            let ran = ran.clone();
            worker.submit_bounded(Box::new(move || ran.send(number).unwrap()), 8);
        }
        worker.wait_until_idle(Instant::now() + Duration::from_millis(1));
        drop(release);
        worker.wait_until_idle(Instant::now() + Duration::from_secs(600));
        assert!(log.try_iter().eq(93..=100));
    }
}
