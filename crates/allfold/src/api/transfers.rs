//! The blocking sends and receives. They run on the caller's thread, and allocate nothing.

use super::{Group, Source, Tag};
use crate::element::Element;
use crate::error::Result;
use crate::memory::Span;
use crate::p2p::{Envelope, Status};
use crate::runtime::BlockingTransfer;

impl Group {
    /// Sends `data` to a rank. A small message is posted at once while its budget lasts; any other
    /// waits for the receive. Messages with the same ranks and `tag` keep their order.
    pub fn send<T: Element>(&self, data: &[T], to: usize, tag: u64) -> Result<()> {
        self.transfer(self.send_envelope(T::dtype(), to, tag)?, Span::of(data)).map(drop)
    }

    /// Receives a message of exactly this type and length, and returns who sent it.
    pub fn recv<T: Element>(
        &self,
        data: &mut [T],
        from: impl Into<Source>,
        tag: u64,
    ) -> Result<usize> {
        let envelope = self.recv_envelope(T::dtype(), from.into(), tag.into())?;
        self.recv_slice(envelope, data).map(|status| status.source)
    }

    /// [`recv`](Self::recv) for a sender's oldest message, whatever its tag.
    pub fn recv_any_tag<T: Element>(
        &self,
        data: &mut [T],
        from: impl Into<Source>,
    ) -> Result<Status> {
        self.recv_slice(self.recv_envelope(T::dtype(), from.into(), Tag::Any)?, data)
    }

    /// Sends `data` to one rank while it receives `out` from another, or from the same. Ranks that
    /// all call it cannot deadlock, however long the messages are.
    ///
    /// `None` skips that half, as at the edge of a grid. Each half is an ordinary message, so the
    /// peer may use [`send`](Self::send) or [`recv`](Self::recv).
    ///
    /// ```
    /// # let groups = allfold::Group::builder().threads(3)?;
    /// # std::thread::scope(|scope| for group in &groups { scope.spawn(move || {
    /// // Each rank passes a value to the next.
    /// let next = Some(group.rank() + 1).filter(|&rank| rank < group.size());
    /// let mut value = [0];
    /// group.sendrecv(&[group.rank() + 10], next, &mut value, group.rank().checked_sub(1), 0, 0)?;
    /// assert_eq!(value, [[0], [10], [11]][group.rank()]);
    /// # Ok::<(), allfold::Error>(()) }); });
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn sendrecv<T: Element, U: Element>(
        &self,
        data: &[T],
        to: Option<usize>,
        out: &mut [U],
        from: Option<usize>,
        send_tag: u64,
        recv_tag: impl Into<Tag>,
    ) -> Result<()> {
        let send = to.map(|to| self.send_envelope(T::dtype(), to, send_tag)).transpose()?;
        let recv = from.map(|from| self.recv_envelope(U::dtype(), from.into(), recv_tag.into()));
        // SAFETY: a receive makes `bool`s valid when it ends.
        let (data, out) = (Span::of(data), unsafe { Span::of_mut_elements(out) });
        match (send, recv.transpose()?) {
            (Some(send), Some(recv)) => self.transfer_both((send, data), (recv, out)),
            (Some(send), None) => self.transfer(send, data).map(drop),
            (None, Some(recv)) => self.transfer(recv, out).map(drop),
            (None, None) => Ok(()),
        }
    }

    /// The envelope must have the slice's element type.
    #[inline]
    pub(super) fn recv_slice<T: Element>(
        &self,
        envelope: Envelope,
        data: &mut [T],
    ) -> Result<Status> {
        // SAFETY: a receive makes `bool`s valid when it ends.
        self.transfer(envelope, unsafe { Span::of_mut_elements(data) })
    }

    #[inline]
    pub(super) fn transfer(&self, envelope: Envelope, data: Span<'_>) -> Result<Status> {
        let transfers = &self.0.runtime.transfers;
        transfers.call(envelope, data).inspect_err(|_| transfers.group.await_record())
    }

    #[inline]
    pub(super) fn transfer_both(
        &self,
        send: BlockingTransfer<'_>,
        recv: BlockingTransfer<'_>,
    ) -> Result<()> {
        let transfers = &self.0.runtime.transfers;
        transfers.sendrecv(send, recv).map(drop).inspect_err(|_| transfers.group.await_record())
    }
}
