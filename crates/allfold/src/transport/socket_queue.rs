//! The messages that wait to be sent to one member on this host.
//!
//! Linux limits the descriptors that all of a user's processes have sent and not yet received. A
//! frozen member receives none, so it must not be sent many, or no process could send any more.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::message::PeerMessage;
use crate::limits;
use crate::sys::socket::Socket;
use crate::worker::Worker;

/// A descriptor that stays open until the message that carries it has been sent.
pub(crate) type SharedFd = Arc<dyn AsFd + Send + Sync>;

pub(crate) struct SocketQueue {
    socket: Arc<Socket>,
    /// Everything but exports. Offers go here although they carry a descriptor: updates about their
    /// group must follow them, and their sender waits for an answer before it sends another.
    messages: VecDeque<Queued>,
    /// Messages that carry a shared buffer or a device pool. Other messages overtake these.
    exports: VecDeque<Queued>,
    /// How many exports have been sent since the member was last seen to have read everything.
    unread_exports: u64,
    /// Prints the warnings, since the queue is used under locks.
    worker: Worker,
}

struct Queued {
    bytes: Vec<u8>,
    fd: Option<SharedFd>,
    /// The id of the buffer that it exports.
    buffer: Option<u64>,
}

/// How many exports a member may have unread. The usual limit of 1,024 descriptors gives a window
/// of two, so a frozen rank among 128 ties up a quarter of the descriptors that the user may have
/// in flight.
fn export_window() -> u64 {
    (limits::descriptors() / 512).clamp(1, 32)
}

impl SocketQueue {
    pub(crate) fn new(socket: Arc<Socket>, worker: Worker) -> Self {
        let (messages, exports) = Default::default();
        Self { socket, messages, exports, unread_exports: 0, worker }
    }

    /// `bytes` is the `message`, encoded.
    pub(crate) fn send(&mut self, message: &PeerMessage, bytes: Vec<u8>, fd: Option<SharedFd>) {
        let queued = Queued { bytes, fd, buffer: None };
        match *message {
            PeerMessage::Export(id) => {
                self.exports.push_back(Queued { buffer: Some(id), ..queued })
            }
            PeerMessage::DevicePool(_) => self.exports.push_back(queued),
            PeerMessage::Withdraw(id) => {
                match self.exports.iter().position(|it| it.buffer == Some(id)) {
                    Some(unsent) => drop(self.exports.remove(unsent)),
                    None => self.messages.push_back(queued),
                }
            }
            _ => self.messages.push_back(queued),
        }
        self.flush();
    }

    /// Returns whether everything has been sent.
    pub(crate) fn flush(&mut self) -> bool {
        while self.messages.front().is_some_and(|next| self.try_send(next)) {
            self.messages.pop_front();
        }
        while self.messages.is_empty()
            && let Some(next) = self.exports.front()
        {
            if self.unread_exports >= export_window() {
                if self.socket.has_unread_output() {
                    break;
                }
                self.unread_exports = 0;
            }
            if !self.try_send(next) {
                break;
            }
            self.unread_exports += 1;
            self.exports.pop_front();
        }
        self.messages.is_empty() && self.exports.is_empty()
    }

    pub(crate) fn unsent_exports(&self) -> usize {
        self.exports.len()
    }

    pub(crate) fn has_unsent_offer(&self) -> bool {
        self.messages.iter().any(|queued| queued.fd.is_some())
    }

    /// Returns false if the message has to wait.
    fn try_send(&self, queued: &Queued) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        let fd = queued.fd.as_ref().map(|fd| fd.as_fd());
        self.socket.send(&queued.bytes, fd.as_slice()).unwrap_or_else(|cause| {
            // If the peer has gone, the watch thread finds that out by itself.
            if !matches!(cause.kind(), BrokenPipe | ConnectionReset) {
                self.worker
                    .warn(format!("could not send a message to a rank on this host: {cause}"));
            }
            true
        })
    }
}
