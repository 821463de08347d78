//! Keeps a forked child out of its parent's job.
//!
//! The child has none of our threads, but shares our memory and sockets. It must not use the
//! memory, and must not keep the sockets open, or peers would not see them close.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::error::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);
static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> =
        const { Cell::new(None) };
}

fn open_list() -> MutexGuard<'static, Vec<RawFd>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = HELD_ACROSS_FORK.try_with(|held| held.set(Some(open_list())));
}

extern "C" fn in_parent() {
    let _ = HELD_ACROSS_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Ok(Some(mut open)) = HELD_ACROSS_FORK.try_with(Cell::take) {
        for fd in open.drain(..) {
            // SAFETY: the list holds open descriptors only, and their owners neither use nor
            // close them in a child.
            unsafe { rustix::io::close(fd) };
        }
    }
}

/// Remembers the process in which an object was made, to detect its use in a forked child.
#[derive(Clone, Copy)]
pub(crate) struct ForkGuard(u32);

impl ForkGuard {
    pub fn new() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers only take and release one lock and close descriptors.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process is a forked child of the one that made the guard.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::invalid(
                "a forked child cannot use the groups, streams, calls or shared buffers of its parent",
            ));
        }
        Ok(())
    }
}

/// A descriptor that a forked child closes at once.
pub(crate) struct UnsharedFd {
    fd: ManuallyDrop<OwnedFd>,
    fork_guard: ForkGuard,
}

impl UnsharedFd {
    /// Runs `open` under the list's lock, so that no fork can happen before the descriptor is
    /// listed.
    pub fn open(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> rustix::io::Result<Self> {
        let fork_guard = ForkGuard::new();
        let mut list = open_list();
        let fd = ManuallyDrop::new(open()?);
        list.push(fd.as_raw_fd());
        Ok(Self { fd, fork_guard })
    }
}

/// For a descriptor that takes too long to open for a fork to wait. A child that was forked before
/// this conversion keeps it open.
impl From<OwnedFd> for UnsharedFd {
    fn from(fd: OwnedFd) -> Self {
        let fork_guard = ForkGuard::new();
        open_list().push(fd.as_raw_fd());
        Self { fd: ManuallyDrop::new(fd), fork_guard }
    }
}

impl AsFd for UnsharedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for UnsharedFd {
    fn drop(&mut self) {
        if !self.fork_guard.is_inherited() {
            let mut list = open_list();
            list.retain(|&fd| fd != self.fd.as_raw_fd());
            // SAFETY: this is the only drop, and no fork has closed the descriptor.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}
