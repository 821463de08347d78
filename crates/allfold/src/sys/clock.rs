//! Time that does not pass while the process is suspended.

use std::time::{Duration, Instant};

/// How long its owner has been running. A job that is stopped and resumed thus misses no deadline.
pub(crate) struct AwakeClock {
    now: Duration,
    last_look: Instant,
    longest_gap: Duration,
}

impl AwakeClock {
    /// The owner looks more often than `longest_gap`, so any more time than that was not its own.
    pub fn new(longest_gap: Duration) -> Self {
        Self { now: Duration::ZERO, last_look: Instant::now(), longest_gap }
    }

    pub fn look(&mut self) {
        let last_look = std::mem::replace(&mut self.last_look, Instant::now());
        self.now += (self.last_look - last_look).min(self.longest_gap);
    }

    /// The time at the last look.
    pub fn now(&self) -> Duration {
        self.now
    }

    #[cfg(all(test, not(loom)))]
    pub fn skip(&mut self, time: Duration) {
        self.now += time;
    }
}
