//! [`AnyTransport`], which lets one collection hold transports of every kind.

use super::interface::{Operation, Polled, Transport, Waker};
use super::shm::transport::ShmTransport;
use super::tcp::TcpTransport;
use crate::memory::{BadRange, Span, StagingLease};

#[expect(clippy::large_enum_variant, reason = "a box would add a cache miss to each small message")]
pub(crate) enum AnyTransport {
    Shm(ShmTransport),
    Tcp(TcpTransport),
}

/// Evaluates `$body` with the transport that `$any` holds.
macro_rules! dispatch {
    ($any:expr, $transport:ident => $body:expr) => {
        match $any {
            AnyTransport::Shm($transport) => $body,
            AnyTransport::Tcp($transport) => $body,
        }
    };
}

impl AnyTransport {
    /// Call this once the peer has left. If it is on another host, sends to it then complete at
    /// once, and count as flushed. That peer may have forgotten the group, and would keep our
    /// frames for a group that has yet to form.
    pub fn discard_sends(&mut self) {
        match self {
            Self::Shm(_) => {}
            Self::Tcp(tcp) => tcp.discard_sends(),
        }
    }
}

impl Transport for AnyTransport {
    fn post_send(&mut self, send: Operation) {
        dispatch!(self, transport => transport.post_send(send));
    }

    fn post_recv(&mut self, recv: Operation) {
        dispatch!(self, transport => transport.post_recv(recv));
    }

    fn poll_send<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange> {
        dispatch!(self, transport => transport.poll_send(buffer))
    }

    fn poll_recv<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange> {
        dispatch!(self, transport => transport.poll_recv(buffer))
    }

    fn is_flushed(&mut self) -> bool {
        dispatch!(self, transport => transport.is_flushed())
    }

    fn register_waker(&self, waker: &Waker) -> bool {
        dispatch!(self, transport => transport.register_waker(waker))
    }

    fn cancel(&mut self) -> Vec<StagingLease> {
        dispatch!(self, transport => transport.cancel())
    }
}
