//! A TCP stream whose other end has been authenticated, with or without TLS.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::tls::TlsSession;
use crate::sys::tcp::{TcpStream, unless_blocked};

pub(crate) struct AuthStream {
    pub(super) stream: TcpStream,
    pub(super) tls: Option<Box<TlsSession>>,
}

impl AuthStream {
    /// Returns 0 once the other end has closed. Under TLS, bytes may be waiting here although the
    /// socket is not readable, so read until `WouldBlock` before polling.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(session) => session.read(&mut self.stream, buffer),
            None => self.stream.read(buffer),
        }
    }

    /// Under TLS, accepted bytes may stay buffered here until a [`flush`](Self::flush).
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(session) => session.write(&mut self.stream, bytes),
            None => self.stream.write(bytes),
        }
    }

    /// Returns whether the kernel has all that was written.
    pub fn flush(&mut self) -> io::Result<bool> {
        self.tls.as_mut().map_or(Ok(true), |session| session.flush(&mut self.stream))
    }

    /// See [`TcpStream::keep_alive`]. The connection also works where a sandbox refuses that.
    pub fn keep_alive(&self, interval: Duration) {
        let _ = self.stream.keep_alive(interval);
    }

    /// For questions to the kernel, such as what it has yet to send.
    pub fn socket(&self) -> &TcpStream {
        &self.stream
    }

    /// Whether the socket may be read and written directly.
    pub fn is_plain(&self) -> bool {
        self.tls.is_none()
    }
}

impl AsFd for AuthStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// Reads until `inbox` has `len` bytes, and no further. Returns whether it has.
pub(super) fn fill(
    auth_stream: &mut AuthStream,
    inbox: &mut Vec<u8>,
    len: usize,
) -> io::Result<bool> {
    while inbox.len() < len {
        // Grow with the bytes that have arrived, and not by the length that a peer claims.
        let start = inbox.len();
        inbox.resize(len.min(start + (64 << 10)), 0);
        let outcome = auth_stream.read(&mut inbox[start..]);
        inbox.truncate(start + outcome.as_ref().map_or(0, |&count| count));
        match unless_blocked(outcome)? {
            Some(0) => {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed"));
            }
            Some(_) => {}
            None => return Ok(false),
        }
    }
    Ok(true)
}

/// Writes from the front of `outbox`. Returns whether the kernel has it all.
pub(super) fn drain(auth_stream: &mut AuthStream, outbox: &mut Vec<u8>) -> io::Result<bool> {
    while !outbox.is_empty() {
        match unless_blocked(auth_stream.write(outbox))? {
            Some(count) => drop(outbox.drain(..count)),
            None => return Ok(false),
        }
    }
    auth_stream.flush()
}
