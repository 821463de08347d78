//! The connections and messages of bootstrap: between rank 0 and another rank, and between a join
//! listener and a joiner.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::Duration;

use allfold_proto::membership::PeerInfo;
use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};

use super::admission::Placement;
use crate::error::{Error, ErrorKind};
use crate::net::{AuthStream, ConnectionEvent, ControlConnection, PeerListener};
use crate::sys::socket::{Received, Socket, UnixListener};
use crate::sys::wake::poll;

/// A log is sent in parts of this size, which fit in a Unix socket's message.
const PART_BYTES: usize = 64 << 10;

/// A rank may wait for the others for longer than a firewall remembers an idle connection.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// `Entry` and `Failed` keep their positions in every version, so that ranks of different versions
/// can report the mismatch.
#[derive(Serialize, Deserialize)]
pub(super) enum BootstrapMessage<'a> {
    /// To rank 0.
    Entry(&'a [u8]),
    /// Either way. Without it, a rank that gives up would be blamed for closing its connection.
    Failed(ErrorKind, Vec<usize>, String),
    /// From rank 0: a bitmap of the ranks that it still waits for.
    Missing(&'a [u8]),
    /// From rank 0: some of the log, and whether that was the end.
    Part(&'a [u8], bool),
    /// From a join listener, with its protocol version. The joiner answers with an `Application`,
    /// and gets its invitation in `Part`s.
    Greeting(u32, Placement),
    Application(Box<PeerInfo>),
    /// From a join listener: the joiner has to apply again.
    Again,
}

impl BootstrapMessage<'_> {
    /// The message that reports this rank's error to the other ranks.
    pub fn failure(error: &Error, own_rank: usize) -> Self {
        let how = match error.kind() {
            kind if kind.is_verdict() => {
                return Self::Failed(kind, error.ranks().to_vec(), error.to_string());
            }
            ErrorKind::Interrupted => format!("rank {own_rank} was interrupted"),
            _ => format!("rank {own_rank} could not form the group: {error}"),
        };
        Self::Failed(ErrorKind::Aborted, vec![own_rank], how)
    }

    pub fn write(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }
}

/// Cuts a log or an invitation into `Part` messages.
pub(super) fn to_parts(bytes: &[u8]) -> Vec<Vec<u8>> {
    let count = bytes.len().div_ceil(PART_BYTES);
    let part = |(bytes, number)| BootstrapMessage::Part(bytes, number == count).write();
    bytes.chunks(PART_BYTES).zip(1..).map(part).collect()
}

pub(super) fn to_bits(ranks: &[usize], size: usize) -> Vec<u8> {
    let mut bits = vec![0; size.div_ceil(8)];
    ranks.iter().for_each(|rank| bits[rank / 8] |= 1 << (rank % 8));
    bits
}

pub(super) fn from_bits(bits: &[u8], size: usize) -> Vec<usize> {
    let is_set = |rank: &usize| bits.get(rank / 8).is_some_and(|byte| byte >> (rank % 8) & 1 == 1);
    (0..size).filter(is_set).collect()
}

pub(super) fn hung_up(rank: usize) -> Error {
    let how = format!("rank {rank} closed its connection before all ranks had joined");
    Error::blaming(ErrorKind::Unreachable, vec![rank], how)
}

pub(super) struct Closed;

pub(super) enum BootstrapConnection {
    /// With the messages that wait for room.
    Unix(Socket, VecDeque<Vec<u8>>),
    Tcp(ControlConnection),
}

impl BootstrapConnection {
    pub fn unix(socket: Socket) -> Self {
        Self::Unix(socket, VecDeque::new())
    }

    pub fn tcp(auth_stream: AuthStream) -> Self {
        auth_stream.keep_alive(KEEPALIVE);
        Self::Tcp(ControlConnection::new(auth_stream))
    }

    /// A failure shows in `receive`.
    pub fn send(&mut self, message: &[u8]) {
        match self {
            Self::Unix(_, queue) => queue.push_back(message.to_vec()),
            Self::Tcp(tcp) => tcp.send(message),
        }
        self.flush();
    }

    /// Returns whether nothing waits for room.
    pub fn flush(&mut self) -> bool {
        match self {
            Self::Unix(socket, queue) => {
                while queue.front().is_some_and(|next| socket.send(next, &[]).unwrap_or(true)) {
                    queue.pop_front();
                }
                queue.is_empty()
            }
            Self::Tcp(tcp) => tcp.flush(),
        }
    }

    /// `scratch` has room for a Unix socket's longest message.
    pub fn receive(&mut self, scratch: &mut [u8]) -> Result<Option<Vec<u8>>, Closed> {
        match self {
            Self::Unix(socket, _) => match socket.receive(scratch) {
                Received::Message(bytes, _) => Ok(Some(bytes.to_vec())),
                Received::Nothing => Ok(None),
                Received::Closed => Err(Closed),
            },
            Self::Tcp(tcp) => tcp.receive().map_err(|_| Closed),
        }
    }

    /// Sends what waits for room, and sleeps until a message comes.
    pub fn wait(&mut self, sleep: Duration) {
        self.flush();
        poll(&mut [self.poll_fd(PollFlags::IN)], Some(sleep));
    }

    pub fn poll_fd(&self, flags: PollFlags) -> PollFd<'_> {
        let fd = match self {
            Self::Unix(socket, _) => socket.as_fd(),
            Self::Tcp(tcp) => tcp.as_fd(),
        };
        PollFd::from_borrowed_fd(fd, flags)
    }
}

/// Where a rendezvous server or a join listener accepts connections.
#[derive(Default)]
pub(super) struct Listeners {
    pub unix: Option<UnixListener>,
    pub tcp: Option<PeerListener>,
}

impl Listeners {
    /// Fails if a connection waits at the Unix socket, and there is no descriptor for it.
    pub fn accept(&mut self, mut admit: impl FnMut(BootstrapConnection)) -> std::io::Result<()> {
        for event in self.tcp.as_mut().map(PeerListener::advance).unwrap_or_default() {
            if let ConnectionEvent::Accepted { auth_stream, .. } = event {
                admit(BootstrapConnection::tcp(auth_stream));
            }
        }
        while let Some(socket) = self.unix.as_ref().map_or(Ok(None), UnixListener::accept)? {
            admit(BootstrapConnection::unix(socket));
        }
        Ok(())
    }

    /// Leave out the Unix socket after `accept` has failed, since polling it would spin.
    pub fn poll_fds(&self, with_unix: bool) -> impl Iterator<Item = PollFd<'_>> {
        let unix =
            self.unix.as_ref().filter(|_| with_unix).map(|it| PollFd::new(it, PollFlags::IN));
        self.tcp.iter().flat_map(PeerListener::poll_fds).chain(unix)
    }
}
