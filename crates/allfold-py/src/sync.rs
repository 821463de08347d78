//! Locks, and a wait on them that a signal handler's exception can end.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// How often a wait runs the signal handlers, as in the core.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// No Python code may run while the guard lives, as that could hand the GIL to a thread that wants
/// the lock.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits with the GIL released until `is_reached`. Returns false if `limit` runs out first.
pub fn wait_until<T: Send>(
    py: Python<'_>,
    (mutex, changed): (&Mutex<T>, &Condvar),
    limit: Option<Duration>,
    is_reached: impl Fn(&T) -> bool + Sync,
) -> PyResult<bool> {
    let start = Instant::now();
    loop {
        let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(start.elapsed()));
        let sleep = || {
            let woken = changed
                .wait_timeout_while(lock(mutex), left.min(CHECK_INTERVAL), |it| !is_reached(it));
            is_reached(&woken.unwrap_or_else(PoisonError::into_inner).0)
        };
        let has_come = py.detach(sleep);
        if has_come || left.is_zero() {
            return Ok(has_come);
        }
        py.check_signals()?;
    }
}
