//! The sends and receives, for a language that knows its element types only at run time.

use allfold_kernels::DType;

use super::request::device_of;
use super::untyped::Caller;
use super::{Message, Source, Tag};
use crate::error::{Error, Result};
use crate::memory::foreign::{KeptBorrows, Lease, Region};
use crate::memory::{Access, Borrow, Span};
use crate::p2p::{Direction, Envelope, Status};
use crate::stream::{Stream, Work};

/// Where a message goes, or comes from.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub enum Address {
    /// The receiver and the tag.
    To(usize, u64),
    From(Source, Tag),
}

/// A send or a receive.
#[doc(hidden)]
pub struct TransferArguments<'a> {
    pub data: &'a Region,
    pub address: Address,
}

/// The type of a message's elements.
pub fn dtype_of(status: Status) -> DType {
    status.dtype
}

impl Caller<'_> {
    /// Makes a blocking send or receive, and returns the peer.
    pub fn transfer(self, message: &TransferArguments<'_>) -> Result<usize> {
        self.transfer_region(self.envelope_of(message)?, message.data)
    }

    /// [`transfer`](Self::transfer), in less time.
    #[inline]
    pub fn transfer_leased(self, data: Lease<'_>, address: Address) -> Result<usize> {
        let envelope = self.envelope(data.dtype, address)?;
        self.0.transfer(envelope, data.span()).map(|status| status.source)
    }

    /// Queues a send or a receive. `kept` is as for [`queue`](Self::queue).
    pub fn queue_transfer(
        self,
        message: &TransferArguments<'_>,
        stream: &Stream,
        kept: Option<&mut KeptBorrows>,
    ) -> Result<Work> {
        let (envelope, cuda) = (self.envelope_of(message)?, message.data.stream());
        self.0.queue_on(stream).post(envelope, &message.data.view, cuda.as_slice(), kept)
    }

    /// [`Group::sendrecv`](super::Group::sendrecv) with both halves. If either is refused, neither
    /// is made.
    pub fn sendrecv(
        self,
        send: &TransferArguments<'_>,
        recv: &TransferArguments<'_>,
    ) -> Result<()> {
        let envelopes = (self.envelope_of(send)?, self.envelope_of(recv)?);
        let group = &self.0.0.runtime.group;
        let refused = |error: Error| {
            error.within(format_args!("{} was refused", group.label("sendrecv", None)))
        };
        if send.data.aliases(recv.data) {
            return Err(refused(Error::invalid(
                "data and out overlap, so send a copy of the data",
            )));
        }
        if let (Some(data), Some(out)) =
            (borrow(envelopes.0, send.data), borrow(envelopes.1, recv.data))
        {
            return self.0.transfer_both((envelopes.0, data.span()), (envelopes.1, out.span()));
        }
        for (data, is_written) in [(send.data, false), (recv.data, true)] {
            device_of(data.dtype, [Some(&data.view), None]).map_err(refused)?;
            data.earlier_calls(self.0.stream(), is_written).map_err(refused)?;
        }
        let sent = self.queue_transfer(send, self.0.stream(), None)?;
        let received = self.transfer(recv).inspect_err(|error| {
            // The send cannot be taken back, and its receiver may be waiting for this rank's receive.
            if !group.is_over() {
                group.abort(&format!("made only half of a sendrecv: {error}"));
            }
        });
        let sent = self.wait(&sent);
        received.and(sent)
    }

    /// [`sendrecv`](Self::sendrecv), in less time.
    #[inline]
    pub fn sendrecv_leased(
        self,
        (data, to): (Lease<'_>, Address),
        (out, from): (Lease<'_>, Address),
    ) -> Result<()> {
        let (send, recv) = (self.envelope(data.dtype, to)?, self.envelope(out.dtype, from)?);
        self.0.transfer_both((send, data.span()), (recv, out.span()))
    }

    /// [`Message::recv`]. After a refusal, the message can still be received.
    pub fn recv_message(message: &mut Message, data: &Region) -> Result<()> {
        check_writable(data)?;
        message.receive(data.dtype, |group, envelope| {
            Caller(group).transfer_region(envelope, data).map(drop)
        })
    }

    /// [`recv_message`](Self::recv_message), in less time.
    pub fn recv_message_leased(message: &mut Message, data: Lease<'_>) -> Result<()> {
        message
            .receive(data.dtype, |group, envelope| group.transfer(envelope, data.span()).map(drop))
    }

    /// Receives the bytes of a pickled object, whose size the caller has checked.
    pub fn recv_pickle(mut message: Message) -> Result<Vec<u8>> {
        let mut bytes = vec![0; message.status().bytes as usize];
        let room = Span::of_mut(&mut bytes);
        message
            .receive(DType::PICKLE, |group, envelope| group.transfer(envelope, room).map(drop))?;
        Ok(bytes)
    }

    /// [`Group::send`](super::Group::send) for the bytes of a pickled object.
    pub fn send_pickle(self, bytes: &[u8], to: usize, tag: u64) -> Result<()> {
        self.0.transfer(self.0.send_envelope(DType::PICKLE, to, tag)?, Span::of(bytes)).map(drop)
    }

    /// Fails the group, because the program has called `receive`, which the message does not fit.
    pub fn mismatch(message: &Message, receive: &str) -> Error {
        message.mismatch(receive)
    }

    fn transfer_region(self, envelope: Envelope, data: &Region) -> Result<usize> {
        if let Some(borrow) = borrow(envelope, data) {
            return self.0.transfer(envelope, borrow.span()).map(|status| status.source);
        }
        let work = self.0.queue().post(envelope, &data.view, data.stream().as_slice(), None)?;
        self.wait(&work).map(|()| work.source().or(envelope.peer).unwrap_or(0))
    }

    fn envelope_of(self, message: &TransferArguments<'_>) -> Result<Envelope> {
        if let Address::From(..) = message.address {
            check_writable(message.data)?;
        }
        self.envelope(message.data.dtype, message.address)
    }

    #[inline]
    fn envelope(self, dtype: DType, address: Address) -> Result<Envelope> {
        match address {
            Address::To(to, tag) => self.0.send_envelope(dtype, to, tag),
            Address::From(from, tag) => self.0.recv_envelope(dtype, from, tag),
        }
    }
}

fn check_writable(data: &Region) -> Result<()> {
    let refusal = || Error::invalid("recv was refused: the array is read-only");
    data.is_writable.then_some(()).ok_or_else(refusal)
}

/// `None` if the call has to be queued, since its bytes are on a GPU or another call has them.
fn borrow(envelope: Envelope, data: &Region) -> Option<Borrow> {
    let access = if envelope.direction == Direction::Send { Access::Read } else { Access::Write };
    data.stream().is_none().then(|| Borrow::for_caller(&data.view, access, envelope.name()))?
}
