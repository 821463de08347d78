//! Probes, which describe a message before it is received, and the receives that allocate.

use std::fmt;

use allfold_kernels::DType;

use super::{Group, Source, Tag};
use crate::element::Element;
use crate::error::{Error, ErrorKind, Result};
use crate::p2p::{Envelope, Probe, Selector, Status};

/// A message that a [matched probe](Group::matched_probe) has set aside. No other probe or receive
/// can see it.
///
/// If it is dropped before it has been received, it goes back among the waiting messages.
pub struct Message {
    group: Group,
    status: Status,
    is_received: bool,
}

impl Group {
    /// Waits for a message, and describes it without receiving it. A receive with its source and tag
    /// then gets that message, unless another thread's does first: threads that may want the same
    /// messages need [`matched_probe`](Self::matched_probe).
    ///
    /// It has the time-out and the verdicts of a receive.
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Status> {
        self.wait_for_message(Probe::Plain, from.into(), tag.into())
    }

    /// [`probe`](Self::probe), which returns `None` at once if no such message has arrived. It fails
    /// if the sender has died, but not if that has finished and left the group.
    pub fn try_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Option<Status>> {
        self.look_for_message(Probe::Plain, from.into(), tag.into())
    }

    /// Waits for a message and sets it aside for this caller, as `MPI_Mprobe` does.
    ///
    /// ```
    /// # use allfold::{Source, Tag};
    /// # let [group, worker] = allfold::Group::builder().threads(2)?.try_into().unwrap();
    /// worker.send(&[2u32, 3, 5], 0, 7)?;
    ///
    /// let message = group.matched_probe(Source::Any, Tag::Any)?;
    /// assert_eq!((message.status().source(), message.status().tag()), (1, 7));
    /// assert_eq!(message.recv_vec::<u32>(1 << 20)?, [2, 3, 5]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn matched_probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Message> {
        let status = self.wait_for_message(Probe::Matched, from.into(), tag.into())?;
        Ok(self.message(status))
    }

    /// [`matched_probe`](Self::matched_probe), which waits no more than
    /// [`try_probe`](Self::try_probe) does.
    pub fn try_matched_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Option<Message>> {
        let status = self.look_for_message(Probe::Matched, from.into(), tag.into())?;
        Ok(status.map(|status| self.message(status)))
    }

    /// Receives a message of any length up to `max_bytes`, as [`Message::recv_vec`] does.
    pub fn recv_vec<T: Element>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
        max_bytes: usize,
    ) -> Result<(Vec<T>, Status)> {
        let message = self.matched_probe(from, tag)?;
        let status = message.status;
        Ok((message.recv_vec(max_bytes)?, status))
    }

    fn message(&self, status: Status) -> Message {
        Message { group: self.clone(), status, is_received: false }
    }

    fn wait_for_message(&self, probe: Probe, from: Source, tag: Tag) -> Result<Status> {
        let (probe, transfers) =
            (self.probe_envelope(probe, from, tag)?, &self.0.runtime.transfers);
        transfers.probe(probe).inspect_err(|_| transfers.group.await_record())
    }

    fn look_for_message(&self, probe: Probe, from: Source, tag: Tag) -> Result<Option<Status>> {
        let probe = self.probe_envelope(probe, from, tag)?;
        self.0.runtime.transfers.try_probe(probe).inspect_err(Error::await_record)
    }
}

impl Message {
    /// Its sender, tag, element type and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it. As in any receive, another type or length is a mismatch.
    pub fn recv<T: Element>(mut self, data: &mut [T]) -> Result<()> {
        self.receive(T::dtype(), |group, envelope| group.recv_slice(envelope, data).map(drop))
    }

    /// Receives it into a new vector. Another element type is a mismatch.
    ///
    /// If it has more than `max_bytes`, or there is no memory for it, the call is refused. The group
    /// then keeps working, and the message goes back among the waiting ones.
    pub fn recv_vec<T: Element>(self, max_bytes: usize) -> Result<Vec<T>> {
        let Some(count) = self.status.count::<T>() else {
            return Err(self.mismatch(&format!("recv_vec({})", T::dtype())));
        };
        let refused = |kind, cause: &str| {
            let (call, status) = (self.group.0.runtime.group.label("recv_vec", None), self.status);
            let size = format!("the message ({status}) has {} bytes", status.bytes);
            Error::new(kind, format_args!("{call} was refused: {size}, {cause}"))
        };
        if self.status.bytes > max_bytes as u64 {
            return Err(refused(ErrorKind::Invalid, &format!("but max_bytes is {max_bytes}")));
        }
        let mut data = Vec::new();
        data.try_reserve_exact(count)
            .map_err(|_| refused(ErrorKind::System, "and there is no memory for them"))?;
        data.resize(count, T::zeroed());
        self.recv(&mut data).map(|()| data)
    }

    /// Runs `transfer` with the envelope that matches this message alone.
    pub(super) fn receive(
        &mut self,
        dtype: DType,
        transfer: impl FnOnce(&Group, Envelope) -> Result<()>,
    ) -> Result<()> {
        let Status { source, tag, arrival, .. } = self.status;
        let envelope = self.group.recv_envelope(dtype, source.into(), tag.into())?;
        if self.is_received {
            return Err(Error::invalid("recv was refused: the message has been received already"));
        }
        transfer(&self.group, Envelope { tag: Selector::Claimed(arrival), ..envelope })?;
        self.is_received = true;
        Ok(())
    }

    /// Fails the group, because the program has called `receive`, which this message does not fit.
    #[cold]
    pub(super) fn mismatch(&self, receive: &str) -> Error {
        let group = &self.group.0.runtime.group;
        if let Err(forked) = group.context.fork_guard.check() {
            return forked;
        }
        group.declare(self.status.mismatch(group, receive));
        let error = group.error(&group.label("recv", None));
        error.await_record();
        error
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if !self.is_received && !self.group.0.endpoint.fork_guard().is_inherited() {
            self.group.0.runtime.transfers.return_message(self.status);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({})", self.status)
    }
}
