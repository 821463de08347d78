//! The limits that Linux sets this process, and which of them to raise after an error.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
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

/// Kept back so that a process that has run out of descriptors can still make one connection, to
/// say so or to see who is calling.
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

/// The error's text and, if a limit may have caused it, which to raise.
pub(crate) fn describe(cause: &io::Error) -> String {
    let address_space = || getrlimit(Resource::As).current.map(|bytes| bytes >> 10);
    let advice = match Errno::from_io_error(cause) {
        Some(Errno::MFILE) => format!("raise `ulimit -n`, which is {}", descriptors()),
        Some(Errno::NFILE) => "raise the sysctl fs.file-max".to_owned(),
        Some(Errno::FBIG) => "raise `ulimit -f`, which limits shared memory too".to_owned(),
        Some(Errno::NOMEM) => match address_space() {
            Some(kib) => format!("raise `ulimit -v`, which is {kib}"),
            None => "free some memory, or raise the sysctl vm.max_map_count".to_owned(),
        },
        // Sockets that would block are handled where they are used, so this is about a new thread.
        Some(Errno::AGAIN) => match address_space() {
            Some(kib) => format!("raise `ulimit -v`, which is {kib}, or `ulimit -u`"),
            None => "raise `ulimit -u`, or the cgroup's pids.max".to_owned(),
        },
        _ => return cause.to_string(),
    };
    format!("{cause}; {advice}")
}
