//! What ends a wait early: a deadline, or the thread's interrupt check.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// The longest that a waiter sleeps before it looks at its limits again.
const NAP: Duration = Duration::from_millis(20);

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
/// `check` may make calls, as a signal handler does. They come after the call that it has suspended,
/// which goes on meanwhile. Shutting a group down aborts a blocking collective that has not ended.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    TimedOut,
    Interrupted,
}

/// The limits of one wait. Making one reads no clock: time counts from the first look.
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
        Self { timeout, waited: Duration::ZERO, next_check: NAP, last_look: None }
    }

    /// Runs out where the thread's check would first be called, and does not call it.
    #[inline]
    pub fn until_check() -> Self {
        let timeout = if CHECK.get().is_some() { NAP } else { Duration::MAX };
        Self { next_check: Duration::MAX, ..Self::after(timeout) }
    }

    /// From the first look to the last.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// How long the waiter may sleep now.
    pub fn look(&mut self) -> Result<Duration, Cut> {
        self.look_with(|check| check())
    }

    /// The same, with the thread's check called through `run`.
    pub fn look_with(
        &mut self,
        run: impl FnOnce(&dyn Fn() -> bool) -> bool,
    ) -> Result<Duration, Cut> {
        let now = Instant::now();
        // A long gap between looks means that the process was suspended, which is nobody's delay.
        let passed = now - self.last_look.replace(now).unwrap_or(now);
        self.waited += passed.min(Duration::from_secs(1));
        if self.waited >= self.next_check {
            self.next_check = self.waited + NAP;
            // A check that panics must not unwind through a call that peers are reading.
            let stop = |check| std::panic::catch_unwind(check).unwrap_or(true);
            let was_checking = IS_CHECKING.replace(true);
            let should_stop = CHECK.get().is_some_and(|check| run(&|| stop(check)));
            IS_CHECKING.set(was_checking);
            if should_stop {
                return Err(Cut::Interrupted);
            }
        }
        match self.timeout.saturating_sub(self.waited) {
            Duration::ZERO => Err(Cut::TimedOut),
            left => Ok(left.min(NAP)),
        }
    }
}
