//! [`TcpTransport`], the transport to a rank on another host: one channel of a data connection.

use std::sync::Arc;

use super::channel::ChannelId;
use super::connection::DataConnection;
use super::outbound::MAX_BODY_BYTES;
use crate::memory::{BadRange, Span, StagingLease};
use crate::transport::framing::{RecvQueue, SendQueue, unmatched};
use crate::transport::interface::{Operation, Polled, Transport, Waker};

pub(crate) struct TcpTransport {
    connection: Arc<DataConnection>,
    channel: ChannelId,
    sends: SendQueue,
    recvs: RecvQueue,
    /// Whether the last frame may be waiting to share a packet with the next.
    is_corked: bool,
    discards_sends: bool,
}

impl TcpTransport {
    pub fn new(connection: Arc<DataConnection>, channel: ChannelId) -> Self {
        let (sends, recvs) = (SendQueue::with_capacity(0), RecvQueue::with_capacity(0));
        Self { connection, channel, sends, recvs, is_corked: false, discards_sends: false }
    }

    pub fn discard_sends(&mut self) {
        self.discards_sends = true;
    }

    pub fn add_receipt(&self, footprint: u64) {
        self.connection.add_receipt(self.channel, footprint);
    }

    pub fn has_receipts(&self, least: u64) -> bool {
        least == 0 || self.connection.has_receipts(self.channel, least)
    }

    fn uncork(&mut self) {
        if std::mem::take(&mut self.is_corked) {
            self.connection.flush(self.channel);
        }
    }
}

impl Transport for TcpTransport {
    fn post_send(&mut self, send: Operation) {
        self.sends.post(send);
    }

    fn post_recv(&mut self, recv: Operation) {
        self.recvs.post(recv);
    }

    fn poll_send<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange> {
        let Some(cursor) = self.sends.next() else {
            self.is_corked = false;
            self.connection.flush(self.channel);
            return Ok(Polled::Blocked);
        };
        if self.discards_sends {
            return self.sends.advance(cursor, cursor.left());
        }
        let len = cursor.left().min(MAX_BODY_BYTES);
        let body = buffer(cursor.operation.id)?.part(cursor.moved, len)?;
        let may_cork = self.sends.len() > 1;
        let is_written = match may_cork {
            true => self.connection.write_corked(self.channel, cursor.frame(), body)?,
            false => self.connection.write(self.channel, cursor.frame(), body)?,
        };
        if !is_written {
            self.uncork();
            return Ok(Polled::Blocked);
        }
        self.is_corked = may_cork;
        self.sends.advance(cursor, len)
    }

    fn poll_recv<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange> {
        let Some(frame) = self.connection.peek(self.channel) else { return Ok(Polled::Blocked) };
        let Some(cursor) = self.recvs.find(&frame)? else { return Ok(unmatched(&frame)) };
        let rest = buffer(cursor.operation.id)?.part(cursor.moved, cursor.left())?;
        let body = rest.part(0, frame.body_bytes as usize)?;
        match self.connection.read_body(self.channel, body)? {
            true => self.recvs.advance(cursor, body.len()),
            false => Ok(Polled::Blocked),
        }
    }

    fn is_flushed(&mut self) -> bool {
        self.uncork();
        self.discards_sends || self.connection.is_sent(self.channel)
    }

    fn register_waker(&self, waker: &Waker) -> bool {
        self.connection.register_waker(self.channel, waker)
    }

    fn cancel(&mut self) -> Vec<StagingLease> {
        self.uncork();
        (self.sends, self.recvs) = (SendQueue::with_capacity(0), RecvQueue::with_capacity(0));
        Vec::new()
    }
}
