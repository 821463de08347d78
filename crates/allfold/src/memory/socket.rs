//! Sends and receives spans on a TCP socket, with no intermediate copy.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::span::Span;

impl Span<'_> {
    /// Sends `head` and then this contiguous span. Returns how much of the two the socket took.
    pub fn send(self, socket: BorrowedFd<'_>, head: &[u8]) -> io::Result<usize> {
        let body = self.address().ok_or(io::ErrorKind::InvalidInput)?;
        let mut parts = [part(head.as_ptr().cast_mut(), head.len()), part(body, self.len())];
        // SAFETY: both parts are valid for reading.
        count(unsafe {
            libc::sendmsg(socket.as_raw_fd(), &message(&mut parts), libc::MSG_NOSIGNAL)
        })
    }

    /// Receives into this contiguous span and then into `tail`. Returns how much came in all.
    pub fn receive(self, socket: BorrowedFd<'_>, tail: &mut [u8]) -> io::Result<usize> {
        let body =
            self.address().filter(|_| self.is_writable()).ok_or(io::ErrorKind::InvalidInput)?;
        let mut parts = [part(body, self.len()), part(tail.as_mut_ptr(), tail.len())];
        // SAFETY: both parts are valid for writing.
        count(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message(&mut parts), 0) })
    }
}

fn part(start: *mut u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast(), iov_len: len }
}

fn message(parts: &mut [libc::iovec; 2]) -> libc::msghdr {
    // SAFETY: it holds only integers and pointers, and null stands for no name and no control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
    message
}

fn count(outcome: isize) -> io::Result<usize> {
    usize::try_from(outcome).map_err(|_| io::Error::last_os_error())
}
