//! Sleeping and waking, across processes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

/// Waits until one of `fds` is ready. May return early, so callers wait on a predicate.
pub(crate) fn poll(fds: &mut [PollFd<'_>], limit: Option<Duration>) {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    let _ = rustix::event::poll(fds, limit.as_ref());
}

/// A pollable way to wake a thread, also from another process.
pub(crate) struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self(rustix::event::eventfd(0, flags)?))
    }

    pub fn ring(&self) {
        // It fails only when the counter is full, and then it is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0u8; 8]);
    }

    pub fn wait(&self, limit: Option<Duration>) {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        poll(&mut fds, limit);
        if !fds[0].revents().is_empty() {
            self.silence();
        }
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(not(loom))]
pub(crate) mod futex {
    use super::{Duration, Timespec};
    use crate::sync::AtomicU32;
    use rustix::thread::futex::{self, Flags};

    /// Sleeps unless `word` has moved on from `expected`. May return early.
    pub fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
        let limit = Timespec::try_from(limit).ok();
        let _ = futex::wait(word, Flags::empty(), expected, limit.as_ref());
    }

    pub fn wake_all(word: &AtomicU32) {
        let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
    }
}

/// What the kernel does, in terms that loom can explore. It never times out, so a lost wake-up
/// shows as a deadlock.
#[cfg(loom)]
pub(crate) mod futex {
    use super::Duration;
    use crate::sync::{AtomicU32, Condvar, Mutex, Ordering};

    loom::lazy_static! {
        static ref SLEEPERS: (Mutex<()>, Condvar) = Default::default();
    }

    pub fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
        let guard = SLEEPERS.0.lock();
        if word.load(Ordering::Relaxed) == expected {
            drop(SLEEPERS.1.wait(guard, limit));
        }
    }

    pub fn wake_all(_: &AtomicU32) {
        let _guard = SLEEPERS.0.lock();
        SLEEPERS.1.notify_all();
    }
}
