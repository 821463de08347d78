//! The two signals between ranks of one host: a [`Flag`] publishes progress, and a [`Notifier`]
//! wakes the threads that sleep until a flag changes. [`AnyArmed`] sums up a group's notifiers.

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

/// The kinds of thread that can arm a [`Notifier`].
#[derive(Clone, Copy)]
pub(crate) enum Sleeper {
    /// A thread that waits for a call. It sleeps on the notifier itself, as a futex.
    Waiter = 1,
    /// The progress thread, which sleeps on its endpoint's doorbell.
    Progress = 2,
}

/// The bits of a notifier's word that say who has armed it. The others count notifications.
const SLEEPERS: u32 = 3;

/// Wakes a rank that sleeps until some flags change. While it is not armed, notifying is one load.
///
/// A sleeper arms the notifier, checks the flags once more, and then sleeps. The other side raises
/// its flag, and then checks the notifier. With a fence on each side, at least one of them sees the
/// other's write.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Notifier(AtomicU32);

// SAFETY: an atomic integer.
unsafe impl Shareable for Notifier {}

impl Notifier {
    /// Asks to be woken by the next notification. Returns the ticket to pass to `sleep`.
    pub fn arm(&self, sleeper: Sleeper) -> u32 {
        let before = self.0.fetch_or(sleeper as u32, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        before | sleeper as u32
    }

    /// Returns at once if there has been a notification since `arm` returned `ticket`.
    pub fn sleep(&self, ticket: u32, limit: Duration) {
        futex::wait(&self.0, ticket, limit);
    }

    /// Without a fence, this can miss a thread that is just going to sleep.
    #[inline(always)]
    pub fn seems_armed(&self) -> bool {
        self.0.load(Ordering::Relaxed) & SLEEPERS != 0
    }

    /// Wakes the sleepers of each notifier. For each that a progress thread has armed, it calls
    /// `wake_progress` with the notifier's tag.
    #[inline(always)]
    pub fn notify_all<'a, T>(
        notifiers: impl IntoIterator<Item = (&'a Self, T)>,
        wake_progress: impl Fn(T),
    ) {
        fence(Ordering::SeqCst);
        for (notifier, tag) in notifiers {
            if notifier.seems_armed() && notifier.wake_waiters() {
                wake_progress(tag);
            }
        }
    }

    /// Returns whether the progress thread had armed the notifier.
    #[cold]
    fn wake_waiters(&self) -> bool {
        // Carrying into the upper bits disarms the notifier, and invalidates earlier tickets.
        let disarm = |word: u32| Some((word | SLEEPERS).wrapping_add(1));
        let armed = self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, disarm);
        let armed = armed.unwrap_or(0);
        if armed & Sleeper::Waiter as u32 != 0 {
            futex::wake_all(&self.0);
        }
        armed & Sleeper::Progress as u32 != 0
    }
}

/// Says whether any of a set of notifiers may be armed. While none is, notifying them all is one load,
/// however many there are.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct AnyArmed(AtomicU32);

// SAFETY: an atomic integer.
unsafe impl Shareable for AnyArmed {}

impl AnyArmed {
    /// [`Notifier::arm`] for a notifier of the set.
    pub fn arm(&self, notifier: &Notifier, sleeper: Sleeper) -> u32 {
        let ticket = notifier.arm(sleeper);
        self.0.swap(1, Ordering::Release);
        fence(Ordering::SeqCst);
        ticket
    }

    /// Call it after raising a flag. If it returns true, the caller must notify the whole set. A rank
    /// that finds the word cleared need not, since whoever cleared it wakes the sleepers, and they then
    /// check the flags again.
    #[inline(always)]
    pub fn take(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::Relaxed) != 0 && self.0.swap(0, Ordering::Acquire) != 0
    }
}
