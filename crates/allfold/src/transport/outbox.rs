//! The way for messages to one member. Sending never blocks, so a frozen peer holds nobody up.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::message::Message;
use super::socket_queue::SocketQueue;
use crate::net::Line;
use crate::sys::socket::Socket;

pub(crate) type SharedFd = Arc<dyn AsFd + Send + Sync>;

pub(crate) enum Outbox {
    /// To this host.
    Socket(SocketQueue),
    /// To another host, for a member that is nobody's neighbour here.
    Unused,
    /// With the messages that wait for the line.
    Connecting(Vec<Vec<u8>>),
    Line(Box<Line>),
    Closed,
}

impl Outbox {
    pub fn to_socket(socket: Arc<Socket>) -> Self {
        Self::Socket(SocketQueue::new(socket))
    }

    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Unused | Self::Closed)
    }

    pub(crate) fn send(&mut self, message: &Message, fd: Option<SharedFd>) {
        let Ok(bytes) = postcard::to_stdvec(message) else { return };
        match self {
            Self::Socket(queue) => queue.push(message, bytes, fd),
            Self::Connecting(waiting) => waiting.push(bytes),
            Self::Line(line) => return line.send(&bytes),
            Self::Unused | Self::Closed => {}
        }
        self.flush();
    }

    /// Returns false if something waits for room in the socket.
    pub(crate) fn flush(&mut self) -> bool {
        match self {
            Self::Socket(queue) => queue.flush(),
            Self::Line(line) => line.flush(),
            Self::Unused | Self::Connecting(_) | Self::Closed => true,
        }
    }

    pub fn unsent_exports(&self) -> usize {
        if let Self::Socket(queue) = self { queue.unsent_exports() } else { 0 }
    }

    /// Whether a mailbox waits here, which the member would never get if this process ended.
    pub fn has_unsent_offer(&self) -> bool {
        matches!(self, Self::Socket(queue) if queue.has_unsent_offer())
    }

    /// Returns whether the line has yet to be asked for.
    pub fn expect_line(&mut self) -> bool {
        let is_new = matches!(self, Self::Unused);
        if is_new {
            *self = Self::Connecting(Vec::new());
        }
        is_new
    }

    /// Like `expect_line`, but returns whether it is still missing.
    pub fn lacks_line(&mut self) -> bool {
        self.expect_line();
        matches!(self, Self::Connecting(_))
    }

    pub fn install(&mut self, mut line: Line) {
        self.expect_line();
        if let Self::Connecting(waiting) = self {
            waiting.iter().for_each(|message| line.send(message));
            *self = Self::Line(Box::new(line));
        }
    }
}
