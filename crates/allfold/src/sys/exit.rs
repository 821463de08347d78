//! How other processes learn that this one has ended.

use std::io;
use std::os::fd::OwnedFd;

use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::fork::UnsharedFd;

/// Returns a descriptor that polls as ready once this process has ended.
///
/// That is a pidfd where the kernel offers one. Elsewhere it is a pipe, and this returns the
/// writing end too. Closing that end tells peers that the process will touch no shared memory
/// again.
pub(crate) fn exit_notifier() -> io::Result<(OwnedFd, Option<UnsharedFd>)> {
    if let Ok(pidfd) = pidfd_open(getpid(), PidfdFlags::empty()) {
        return Ok((pidfd, None));
    }
    let (reader, writer) = io::pipe()?;
    Ok((reader.into(), Some(OwnedFd::from(writer).into())))
}
