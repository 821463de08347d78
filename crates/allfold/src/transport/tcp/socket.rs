//! One TCP connection of a wire, with what it has read ahead and what it has yet to write.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use super::Reactor;
use crate::memory::Span;
use crate::net::{AuthStream, unless_blocked};

/// A short frame is read whole with its header, in one system call.
const READ_AHEAD_BYTES: usize = 17 << 10;

/// Up to this, a body is copied into one piece with its header, which the kernel takes sooner than two.
const JOINED_BYTES: usize = 2 << 10;

/// When a frame goes to the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Timing {
    /// With the next frame, or once it is released.
    Held,
    /// Now. What the socket has no room for is copied.
    Now,
    /// The same, but it is refused rather than copied whole.
    NowOrNot,
}

pub(super) struct Strand {
    auth_stream: AuthStream,
    token: u64,
    /// Whether the antenna listens for input, and for room.
    listens: [bool; 2],
    inbox: Box<[u8]>,
    unread: std::ops::Range<usize>,
    /// Frames that are held, and the rest of those that the socket had no room for, from
    /// `outbox_at` on.
    outbox: Vec<u8>,
    outbox_at: usize,
    is_jammed: bool,
    /// The bytes of all frames so far.
    pub position: u64,
    /// The other host has acknowledged at least those before this position.
    acknowledged: u64,
    /// Whether it is this end that may write on it.
    pub may_write: bool,
}

/// No bytes if the socket would block, and an error if it has closed.
fn count(outcome: io::Result<usize>) -> io::Result<usize> {
    match unless_blocked(outcome)? {
        Some(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it was closed")),
        count => Ok(count.unwrap_or(0)),
    }
}

impl Strand {
    pub fn new(auth_stream: AuthStream, token: u64, may_write: bool) -> Self {
        Self {
            auth_stream,
            token,
            listens: [false; 2],
            inbox: vec![0; READ_AHEAD_BYTES].into(),
            unread: 0..0,
            outbox: Vec::new(),
            outbox_at: 0,
            is_jammed: false,
            position: 0,
            acknowledged: 0,
            may_write,
        }
    }

    /// Makes a reset show that only the other end has seen. Without it, that takes a write.
    pub fn probe(&self) {
        self.auth_stream.keep_alive(Duration::from_secs(1));
    }

    /// If the kernel is waiting for an acknowledgement: how long ago it last got one.
    pub fn unacknowledged_for(&mut self) -> io::Result<Option<Duration>> {
        if self.acknowledged == self.position {
            return Ok(None);
        }
        if self.auth_stream.unacknowledged() > 0 {
            return self.auth_stream.unacknowledged_for();
        }
        if self.unwritten() == 0 {
            self.acknowledged = self.position;
        }
        Ok(None)
    }

    pub fn unread(&self) -> &[u8] {
        &self.inbox[self.unread.clone()]
    }

    /// Takes up to `most` of the unread bytes.
    pub fn take(&mut self, most: usize) -> &[u8] {
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len());
        &self.inbox[start..self.unread.start]
    }

    /// Adds to the unread bytes. Returns whether any came.
    pub fn read_ahead(&mut self) -> io::Result<bool> {
        self.inbox.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let len = count(self.auth_stream.read(&mut self.inbox[self.unread.end..]))?;
        self.unread.end += len;
        Ok(len > 0)
    }

    /// Fills the start of `to`, and returns how much of it.
    pub fn read_into(&mut self, to: Span<'_>) -> io::Result<usize> {
        if self.unread.is_empty() && self.auth_stream.is_plain() && to.is_contiguous() {
            let len = count(to.receive(self.auth_stream.as_fd(), &mut self.inbox))?;
            self.unread = 0..len.saturating_sub(to.len());
            return Ok(len.min(to.len()));
        }
        if self.unread.is_empty() {
            self.read_ahead()?;
        }
        let bytes = Span::of(self.take(to.len()));
        let copied = to.part(0, bytes.len()).and_then(|to| bytes.copy_to(to));
        copied.map(|()| bytes.len()).map_err(|_| io::ErrorKind::InvalidInput.into())
    }

    /// Whether something is waiting for room in the socket.
    pub fn is_jammed(&self) -> bool {
        self.is_jammed
    }

    /// At least the bytes that the kernel does not have yet. TLS may hold some of its own.
    pub fn unwritten(&self) -> usize {
        let is_hidden = self.is_jammed && !self.auth_stream.is_plain();
        if is_hidden { self.position as usize } else { self.outbox.len() - self.outbox_at }
    }

    pub fn unsent(&self) -> usize {
        self.auth_stream.unsent()
    }

    /// Takes a whole frame, or nothing.
    pub fn write(&mut self, head: &[u8], body: Span<'_>, timing: Timing) -> io::Result<bool> {
        if self.is_jammed && timing == Timing::NowOrNot {
            return Ok(false);
        }
        let is_direct = timing != Timing::Held
            && !self.is_jammed
            && self.auth_stream.is_plain()
            && body.is_contiguous()
            && body.len() > JOINED_BYTES;
        let held = self.outbox.len();
        self.outbox.extend(head);
        let mut skipped = 0;
        if is_direct {
            let sent = count(body.send(self.auth_stream.as_fd(), &self.outbox))
                .inspect_err(|_| self.outbox.truncate(held))?;
            self.outbox_at = sent.min(self.outbox.len());
            if sent <= held && timing == Timing::NowOrNot {
                self.outbox.truncate(held);
                return self.drain().map(|()| false);
            }
            skipped = sent - self.outbox_at;
        }
        let start = self.outbox.len();
        self.outbox.resize(start + body.len() - skipped, 0);
        let to = Span::of_mut(&mut self.outbox[start..]);
        let copied = body.part(skipped, to.len()).and_then(|rest| rest.copy_to(to));
        copied.map_err(|_| io::ErrorKind::InvalidInput)?;
        self.position += (head.len() + body.len()) as u64;
        if timing != Timing::Held {
            self.drain()?;
        }
        Ok(true)
    }

    /// Has the next flush write the frames that are held.
    pub fn release(&mut self) {
        self.is_jammed |= !self.outbox.is_empty();
    }

    /// Returns whether that has cleared a jam.
    pub fn flush(&mut self) -> io::Result<bool> {
        if !self.is_jammed {
            return Ok(false);
        }
        self.drain().map(|()| !self.is_jammed)
    }

    fn drain(&mut self) -> io::Result<()> {
        self.is_jammed = true;
        while self.outbox_at < self.outbox.len() {
            match count(self.auth_stream.write(&self.outbox[self.outbox_at..]))? {
                0 => return Ok(()),
                len => self.outbox_at += len,
            }
        }
        self.outbox.clear();
        self.outbox_at = 0;
        self.is_jammed = !self.auth_stream.flush()?;
        Ok(())
    }

    /// Discards the input, and says whether the other host has all the output.
    pub fn is_delivered(&mut self) -> bool {
        loop {
            self.unread = 0..0;
            match self.read_ahead() {
                Ok(true) => {}
                Ok(false) => return !self.is_jammed && self.auth_stream.unacknowledged() == 0,
                Err(_) => return true,
            }
        }
    }

    pub fn listen(&mut self, reactor: &Reactor, input: bool, room: bool) {
        let listens = [self.listens[0] || input, self.listens[1] || room];
        if std::mem::replace(&mut self.listens, listens) != listens {
            reactor.arm(&self.auth_stream, self.token, listens);
        }
    }

    pub fn note_heard(&mut self) {
        self.listens = [false; 2];
    }
}
