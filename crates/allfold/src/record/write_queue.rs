//! A bounded queue of records that a worker thread writes to disk, so that no call blocks on it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sync::{Condvar, Mutex};
use crate::worker::{Job, Worker};

/// Beyond this many waiting writes, the oldest is dropped. Each keeps its groups' flight recorders
/// and their members' memory alive, so they must not pile up behind a disk that hangs. A later
/// record has all the groups that still exist.
const MOST_WAITING: usize = 8;

#[derive(Default)]
pub(super) struct WriteQueue {
    state: Mutex<QueueState>,
    drained: Condvar,
    writer: Worker,
}

#[derive(Default)]
struct QueueState {
    waiting: VecDeque<Job>,
    is_writing: bool,
}

impl WriteQueue {
    pub fn push(self: &Arc<Self>, write: Job) {
        let mut state = self.state.lock();
        if state.waiting.len() == MOST_WAITING {
            state.waiting.pop_front();
        }
        state.waiting.push_back(write);
        if !state.is_writing {
            let write_queue = Arc::clone(self);
            self.writer.submit(Box::new(move || write_queue.drain()));
        }
    }

    fn drain(&self) {
        while let Some(write) = self.take_next() {
            // The panic hook has reported it, and later records still have to be written.
            let _ = catch_unwind(AssertUnwindSafe(write));
        }
        self.drained.notify_all();
    }

    fn take_next(&self) -> Option<Job> {
        let mut state = self.state.lock();
        let next = state.waiting.pop_front();
        state.is_writing = next.is_some();
        next
    }

    /// Waits until all are written, for up to `timeout`.
    pub fn flush(&self, timeout: Duration) {
        let (start, mut state) = (Instant::now(), self.state.lock());
        while (state.is_writing || !state.waiting.is_empty())
            && let Some(left) = timeout.checked_sub(start.elapsed())
        {
            state = self.drained.wait(state, left);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_disk_that_hangs_gathers_only_the_latest_records() {
        let write_queue = Arc::new(WriteQueue::default());
        let ((written, log), (release, hang)) = (channel(), channel::<()>());
        let first = written.clone();
        write_queue.push(Box::new(move || _ = (first.send(0), hang.recv())));
        assert_eq!(log.recv(), Ok(0));
        for number in 1..=100 {
            let written = written.clone();
            write_queue.push(Box::new(move || written.send(number).unwrap()));
        }
        write_queue.flush(Duration::from_millis(1));
        drop(release);
        write_queue.flush(Duration::MAX);
        assert!(log.try_iter().eq(93..=100));
    }
}
