//! The way for messages to one member. Sending never blocks, so a frozen peer holds nobody up.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::net::Line;
use crate::sys::socket::Socket;

pub(crate) type SharedFd = Arc<dyn AsFd + Send + Sync>;

pub(crate) enum Outbox {
    /// To this host, with the messages that wait for room.
    Socket(Arc<Socket>, VecDeque<(Vec<u8>, Option<SharedFd>)>),
    /// To another host, for a member that is nobody's neighbour here.
    Unused,
    /// With the messages that wait for the line.
    Connecting(Vec<Vec<u8>>),
    Line(Box<Line>),
    Closed,
}

impl Outbox {
    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Unused | Self::Closed)
    }

    pub(super) fn send(&mut self, message: Vec<u8>, fd: Option<SharedFd>) {
        match self {
            Self::Socket(_, waiting) => waiting.push_back((message, fd)),
            Self::Connecting(waiting) => waiting.push(message),
            Self::Line(line) => return line.send(&message),
            Self::Unused | Self::Closed => {}
        }
        self.flush();
    }

    /// Returns false if something waits for room in the socket.
    pub(super) fn flush(&mut self) -> bool {
        let (socket, waiting) = match self {
            Self::Socket(socket, waiting) => (socket, waiting),
            Self::Line(line) => return line.flush(),
            Self::Unused | Self::Connecting(_) | Self::Closed => return true,
        };
        while let Some((bytes, fd)) = waiting.front() {
            let fd = fd.as_ref().map(|fd| fd.as_fd());
            // An error means that the peer has gone, which the watch thread finds out by itself.
            if let Ok(false) = socket.send(bytes, fd.as_slice()) {
                return false;
            }
            waiting.pop_front();
        }
        true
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
