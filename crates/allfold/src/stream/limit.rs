//! What ends a wait early: a deadline, or the thread's interrupt check.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// The longest that a waiter sleeps before it looks at its limits again.
const NAP: Duration = Duration::from_millis(20);

thread_local! {
    static CHECK: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Runs `body`, and ends any wait inside it once `check` returns true.
///
/// A waiting thread calls `check` about every 20 ms. An interrupted [`Work::wait`](crate::Work)
/// or `synchronize` leaves the call running. An interrupted blocking call cannot, so it aborts
/// its group. Either returns [`ErrorKind::Interrupted`](crate::ErrorKind).
pub fn interruptible<R>(check: fn() -> bool, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<fn() -> bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CHECK.set(self.0);
        }
    }
    let _restore = Restore(CHECK.replace(Some(check)));
    body()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    TimedOut,
    Interrupted,
}

/// The limits of one wait. Making one reads no clock: time counts from the first look.
pub(crate) struct Limit {
    left: Option<Duration>,
    last_look: Option<Instant>,
    since_check: Duration,
}

impl Limit {
    /// For a wait on a call, whose own deadline ends it.
    #[inline]
    pub fn none() -> Self {
        Self { left: None, last_look: None, since_check: Duration::ZERO }
    }

    pub fn after(timeout: Duration) -> Self {
        Self { left: Some(timeout), ..Self::none() }
    }

    /// How long the waiter may sleep now.
    pub fn look(&mut self) -> Result<Duration, Cut> {
        let now = Instant::now();
        // A long gap between looks means that the process was suspended, which is nobody's delay.
        let passed = now - self.last_look.replace(now).unwrap_or(now);
        let passed = passed.min(Duration::from_secs(1));
        self.since_check += passed;
        if self.since_check >= NAP {
            self.since_check = Duration::ZERO;
            // A check that panics must not unwind through a call that peers are reading.
            let stop = |check| std::panic::catch_unwind(check).unwrap_or(true);
            if CHECK.get().is_some_and(stop) {
                return Err(Cut::Interrupted);
            }
        }
        self.left = self.left.map(|left| left.saturating_sub(passed));
        match self.left {
            Some(Duration::ZERO) => Err(Cut::TimedOut),
            left => Ok(left.unwrap_or(NAP).min(NAP)),
        }
    }
}
