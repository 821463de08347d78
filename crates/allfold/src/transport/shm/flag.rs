//! The two signals that cross between ranks: a count that only grows, and a bell.

use std::time::Duration;

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence};
use crate::sys::memory::Shareable;
use crate::sys::wake::futex;

/// A count with one writer. Whoever sees a value also sees what the writer did before raising it.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Flag(AtomicU64);

// SAFETY: an atomic integer.
unsafe impl Shareable for Flag {}

impl Flag {
    #[inline]
    pub fn raise(&self, count: u64) {
        self.0.store(count, Ordering::Release);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// Who wants to hear a bell.
#[derive(Clone, Copy)]
pub(crate) enum Listener {
    /// A waiting thread, asleep on the bell itself.
    Waiter = 1,
    /// The progress thread, asleep on its endpoint's doorbell.
    Progress = 2,
}

const LISTENERS: u32 = 3;

/// Wakes a rank that has gone to sleep on some flags. While nobody listens, ringing is one load.
///
/// A listener arms the bell, looks at the flags once more, and then sleeps. A ringer raises its
/// flag, and then looks at the bell. With a fence on each side, one of them sees the other.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Notifier(AtomicU32);

// SAFETY: an atomic integer.
unsafe impl Shareable for Notifier {}

impl Notifier {
    /// Returns the ticket for `sleep`.
    pub fn arm(&self, listener: Listener) -> u32 {
        let before = self.0.fetch_or(listener as u32, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        before | listener as u32
    }

    /// Returns at once if the bell has rung since `ticket` was drawn.
    pub fn sleep(&self, ticket: u32, limit: Duration) {
        futex::wait(&self.0, ticket, limit);
    }

    /// Rings each bell. `wake_progress` gets the tag of each that a progress thread listens to.
    #[inline(always)]
    pub fn ring_all<'a, T>(
        notifiers: impl IntoIterator<Item = (&'a Self, T)>,
        wake_progress: impl Fn(T),
    ) {
        fence(Ordering::SeqCst);
        for (notifier, tag) in notifiers {
            if notifier.0.load(Ordering::Relaxed) & LISTENERS != 0 && notifier.wake_waiters() {
                wake_progress(tag);
            }
        }
    }

    /// Returns whether the progress thread was listening.
    #[cold]
    fn wake_waiters(&self) -> bool {
        // Carrying into the upper bits disarms the bell, and voids the tickets drawn so far.
        let disarm = |word: u32| Some((word | LISTENERS).wrapping_add(1));
        let armed = self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, disarm);
        let armed = armed.unwrap_or(0);
        if armed & Listener::Waiter as u32 != 0 {
            futex::wake_all(&self.0);
        }
        armed & Listener::Progress as u32 != 0
    }
}
