//! Keeps the process within its limit on file descriptors, and raises that limit if need be.

use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::{OsContext, Result};
use crate::sync::Mutex;

/// How many descriptors this process may open.
pub(crate) fn descriptors() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises the soft limit on descriptors, as far as the hard one allows. Returns whether it rose.
pub(crate) fn raise_descriptors(by: u64) -> bool {
    let Rlimit { current: Some(soft), maximum } = getrlimit(Resource::Nofile) else { return false };
    let raised = soft.saturating_add(by).min(maximum.unwrap_or(u64::MAX));
    raised > soft && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok()
}

/// Raises the soft limit if `count` descriptors would leave the program less than half of it.
pub(crate) fn make_room_for_descriptors(count: usize) {
    if descriptors() < 2 * count as u64 {
        raise_descriptors(count as u64);
    }
}

/// Fails if this process cannot open one more descriptor.
pub(crate) fn check_descriptors() -> Result<()> {
    open_descriptor().map(drop)
}

fn open_descriptor() -> Result<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).trying_to("open a socket")
}

/// A descriptor that is held in reserve. A process that has run out of them can release it to make
/// one connection, to report that or to see who is connecting.
pub(crate) struct SpareDescriptor(Mutex<Option<OwnedFd>>);

impl SpareDescriptor {
    pub fn new() -> Result<Self> {
        Ok(Self(Mutex::new(Some(open_descriptor()?))))
    }

    pub fn release(&self) {
        self.0.lock().take();
    }

    /// Fails if it has been released, and the process still has no other.
    pub fn regain(&self) -> Result<()> {
        let mut spare = self.0.lock();
        if spare.is_none() {
            *spare = Some(open_descriptor()?);
        }
        Ok(())
    }
}
