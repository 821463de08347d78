//! What ends a wait early: a deadline, or the thread's interrupt check.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// The longest that a waiter sleeps before it looks at its limits again.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

thread_local! {
    static CHECK: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
    static IS_CHECKING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body`, and ends any wait inside it once `check` returns true.
///
/// A waiting thread calls `check` about every 20 ms. An interrupted [`Work::wait`](crate::Work)
/// or `synchronize` leaves the call running. An interrupted blocking call cannot, so it aborts
/// its group. Either returns [`ErrorKind::Interrupted`](crate::ErrorKind).
///
/// `check` may make calls, as a signal handler does. They come after the call that it has
/// suspended, which goes on meanwhile. Shutting a group down aborts a blocking collective that has
/// not ended.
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

/// Whether this thread is inside a check, with a wait suspended further up its stack.
pub(crate) fn is_in_interrupt_check() -> bool {
    IS_CHECKING.get()
}

/// Why a wait ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitError {
    TimedOut,
    Interrupted,
}

/// The limits of one wait. Making one reads no clock: time counts from the first call of
/// [`look`](Self::look).
pub(crate) struct Limit {
    timeout: Duration,
    waited: Duration,
    next_check: Duration,
    last_look: Option<Instant>,
}

impl Limit {
    /// For a wait on a call, whose own deadline ends it.
    #[inline]
    pub fn none() -> Self {
        Self::after(Duration::MAX)
    }

    #[inline]
    pub fn after(timeout: Duration) -> Self {
        Self { timeout, waited: Duration::ZERO, next_check: CHECK_INTERVAL, last_look: None }
    }

    /// A limit that runs out when the thread's interrupt check would first be due, and never calls
    /// the check.
    #[inline]
    pub fn until_check() -> Self {
        let timeout = if CHECK.get().is_some() { CHECK_INTERVAL } else { Duration::MAX };
        Self { next_check: Duration::MAX, ..Self::after(timeout) }
    }

    /// Replaces the time-out. The time that has been waited so far still counts.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// The time from the first [`look`](Self::look) to the last.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Checks the deadline, and calls the interrupt check if it is due. Returns how long the waiter
    /// may sleep now.
    pub fn look(&mut self) -> Result<Duration, WaitError> {
        self.look_with(|check| check())
    }

    /// The same, with the thread's check called through `run`.
    pub fn look_with(
        &mut self,
        run: impl FnOnce(&dyn Fn() -> bool) -> bool,
    ) -> Result<Duration, WaitError> {
        let now = Instant::now();
        // A long gap between looks means that the process was suspended, which is nobody's delay.
        let passed = now - self.last_look.replace(now).unwrap_or(now);
        self.waited += passed.min(Duration::from_secs(1));
        if self.waited >= self.next_check {
            self.next_check = self.waited + CHECK_INTERVAL;
            // A check that panics must not unwind through a call that peers are reading.
            let stop = |check| std::panic::catch_unwind(check).unwrap_or(true);
            let was_checking = IS_CHECKING.replace(true);
            let should_stop = CHECK.get().is_some_and(|check| run(&|| stop(check)));
            IS_CHECKING.set(was_checking);
            if should_stop {
                return Err(WaitError::Interrupted);
            }
        }
        match self.timeout.saturating_sub(self.waited) {
            Duration::ZERO => Err(WaitError::TimedOut),
            left => Ok(left.min(CHECK_INTERVAL)),
        }
    }
}
