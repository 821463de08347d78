//! Locks and atomics. Under `--cfg loom` they are loom's, so the models check the shipped code.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
#[cfg(not(loom))]
use std::sync as base;
use std::sync::PoisonError;
use std::time::Duration;

pub(crate) use base::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence,
};
#[cfg(loom)]
use loom::sync as base;

/// A mutex without poisoning: no user code runs under our locks. It must not be held across a disk
/// write or a driver call, which debug builds check.
#[derive(Default)]
pub(crate) struct Mutex<T, const IS_CHECKED: bool = true>(base::Mutex<T>);

/// A lock that says which thread does a job, such as running an operation queue. Its holder may
/// block, so a thread that only wants to look must use `try_lock`.
pub(crate) type RunLock<T> = Mutex<T, false>;

impl<T, const IS_CHECKED: bool> Mutex<T, IS_CHECKED> {
    pub fn new(value: T) -> Self {
        Self(base::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T, IS_CHECKED> {
        MutexGuard(self.0.lock().unwrap_or_else(PoisonError::into_inner), Held::new())
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T, IS_CHECKED>> {
        let guard = match self.0.try_lock() {
            Ok(guard) => guard,
            Err(std::sync::TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(std::sync::TryLockError::WouldBlock) => return None,
        };
        Some(MutexGuard(guard, Held::new()))
    }
}

pub(crate) struct MutexGuard<'a, T, const IS_CHECKED: bool = true>(
    base::MutexGuard<'a, T>,
    Held<IS_CHECKED>,
);

impl<T, const IS_CHECKED: bool> Deref for MutexGuard<'_, T, IS_CHECKED> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T, const IS_CHECKED: bool> DerefMut for MutexGuard<'_, T, IS_CHECKED> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

thread_local!(static HELD: Cell<usize> = const { Cell::new(0) });

/// In a debug build, counts one lock in `HELD` while it lives. Loom's threads would share a count.
struct Held<const IS_CHECKED: bool>;

impl<const IS_CHECKED: bool> Held<IS_CHECKED> {
    const COUNTS: bool = IS_CHECKED && cfg!(all(debug_assertions, not(loom)));

    fn new() -> Self {
        if Self::COUNTS {
            HELD.set(HELD.get() + 1);
        }
        Self
    }
}

impl<const IS_CHECKED: bool> Drop for Held<IS_CHECKED> {
    fn drop(&mut self) {
        if Self::COUNTS {
            HELD.set(HELD.get() - 1);
        }
    }
}

/// Call it before anything that may block on a disk, a pipe or the CUDA driver.
#[track_caller]
pub(crate) fn debug_assert_unlocked() {
    debug_assert_eq!(HELD.get(), 0, "a lock is held across a disk write or a driver call");
}

#[derive(Default)]
pub(crate) struct Condvar(base::Condvar);

impl Condvar {
    /// May return early, so callers wait on a predicate.
    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>, limit: Duration) -> MutexGuard<'a, T> {
        let woken = self.0.wait_timeout(guard.0, limit);
        MutexGuard(woken.unwrap_or_else(PoisonError::into_inner).0, guard.1)
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

#[cfg(all(test, debug_assertions, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_a_mutex_that_is_held_fails_the_check() {
        let passes = || std::panic::catch_unwind(debug_assert_unlocked).is_ok();
        let (mutex, run_lock) = (Mutex::<()>::default(), RunLock::new(()));
        let (guard, _running) = (mutex.lock(), run_lock.lock());
        assert!(!passes());
        drop(guard);
        assert!(passes());
    }
}
