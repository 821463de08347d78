//! [`Status`], which describes one message.

use std::fmt;

use allfold_kernels::DType;
use allfold_proto::call::describe_payload;
use allfold_proto::membership::{Verdict, VerdictKind};

use super::envelope::Envelope;
use super::protocol::Announcement;
use crate::element::Element;
use crate::group::GroupState;

/// A message's sender, tag, element type and length, as a [probe](crate::Group::probe) finds them.
///
/// It displays as `f32 x 3 from rank 1 with tag 7`.
#[derive(Clone, Copy)]
pub struct Status {
    pub(crate) source: usize,
    pub(crate) tag: u64,
    pub(crate) dtype: DType,
    pub(crate) bytes: u64,
    /// After a matched probe: the `arrival` of the message that it has set aside.
    pub(crate) arrival: u64,
}

impl Status {
    pub(super) fn of(source: usize, message: Announcement) -> Self {
        let Announcement { tag, dtype, bytes, arrival, .. } = message;
        Self { source, tag, dtype, bytes, arrival }
    }

    /// The outcome of a call that has ended. For a send, its `source` is the receiver.
    #[inline]
    pub(super) fn of_call(envelope: Envelope, bytes: usize, arrival: u64) -> Self {
        let (source, tag) = (envelope.peer.unwrap_or(0), envelope.tag.number().unwrap_or(0));
        Self { source, tag, dtype: envelope.dtype, bytes: bytes as u64, arrival }
    }

    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// The tag that it was sent with.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The number of its elements, or `None` if they are not of type `T`.
    pub fn count<T: Element>(&self) -> Option<usize> {
        let count = self.bytes.checked_div(size_of::<T>() as u64).unwrap_or(0);
        (self.dtype == T::dtype()).then(|| usize::try_from(count).unwrap_or(usize::MAX))
    }

    /// Its length in bytes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The verdict on a `receive`, such as `recv(f32 x 3)`, that this message does not fit.
    #[cold]
    pub(crate) fn mismatch(&self, group: &GroupState, receive: impl fmt::Display) -> Verdict {
        let reason = format!(
            "the message with tag {} on group {:?} differs between ranks:\n  rank {}  \
             send({})\n  rank {}  {receive}",
            self.tag,
            group.name,
            self.source,
            describe_payload(self.dtype, self.bytes),
            group.rank,
        );
        let culprits = vec![group.peers[self.source].id(), group.context.me.id()];
        Verdict::against(VerdictKind::Mismatch, culprits, reason)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let payload = describe_payload(self.dtype, self.bytes);
        write!(f, "{payload} from rank {} with tag {}", self.source, self.tag)
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Status({self})")
    }
}
