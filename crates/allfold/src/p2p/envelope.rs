//! What a send and a receive are matched by: the peer and the tag.

use allfold_kernels::DType;

use crate::group::GroupState;
use crate::record::Subject;
use crate::stream::Label;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Recv,
}

/// The arguments of a send or a receive, apart from its buffer.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub direction: Direction,
    /// `None` for a receive from any rank, until a message matches it.
    pub peer: Option<usize>,
    pub tag: u64,
    pub dtype: DType,
}

impl Envelope {
    pub fn label(&self, group: &GroupState) -> Label {
        group.label(if self.direction == Direction::Send { "send" } else { "recv" }, None)
    }

    #[inline]
    pub(super) fn subject(&self, id: u64, bytes: usize) -> Subject {
        let is_send = self.direction == Direction::Send;
        Subject::transfer(id, is_send, (self.peer, self.tag), (self.dtype, bytes))
    }

    /// Whether one message could match both calls, so that their order matters.
    pub fn competes_with(&self, other: &Self) -> bool {
        (self.direction, self.tag) == (other.direction, other.tag)
            && self.peer.zip(other.peer).is_none_or(|(a, b)| a == b)
    }
}
