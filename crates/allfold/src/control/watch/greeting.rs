//! The first message between two members on one host. It carries the sender's peer info, and the
//! descriptors of its staging memory, doorbell and exit notifier.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use allfold_proto::membership::PeerInfo;
use rustix::io::Errno;

use crate::error::{OsContext, Result};
use crate::sys::memory::Segment;
use crate::sys::socket::Socket;
use crate::transport::{FirstMessage, Locality, PROTOCOL};

/// What this endpoint sends first on every connection.
pub(crate) struct Greeting {
    hello: Vec<u8>,
    fds: [OwnedFd; 3],
}

impl Greeting {
    /// `fds` are the endpoint's segment, doorbell and exit notifier.
    pub fn new(info: &PeerInfo, fds: [OwnedFd; 3]) -> Self {
        let hello = FirstMessage::Hello { protocol: PROTOCOL, info: Box::new(info.clone()) };
        Self { hello: postcard::to_stdvec(&hello).unwrap_or_default(), fds }
    }

    /// Returns false if it has to be tried again.
    pub(super) fn send(&self, socket: &Socket) -> io::Result<bool> {
        socket.send(&self.hello, &self.fds.each_ref().map(AsFd::as_fd))
    }
}

/// Maps what a member's greeting has brought. Returns that, and the member's exit notifier.
/// An error is this process's own, since only its limits make a greeting useless.
pub(super) fn open(info: &PeerInfo, fds: Vec<OwnedFd>) -> Result<(Locality, OwnedFd)> {
    let [segment, doorbell, exit_fd] = <[OwnedFd; 3]>::try_from(fds)
        .map_err(|_| Errno::MFILE)
        .trying_to(format_args!("receive the descriptors of a peer ({info})"))?;
    let has_heartbeat = |segment: Segment| match segment.len() {
        8.. => Ok(segment),
        _ => Err(io::Error::other("it is too short")),
    };
    let segment = Segment::open(segment)
        .and_then(has_heartbeat)
        .trying_to(format_args!("map the staging pool of a peer ({info})"))?;
    Ok((Locality::Local { segment, doorbell: doorbell.into() }, exit_fd))
}
