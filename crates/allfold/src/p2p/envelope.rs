//! What a send and a receive are matched by: the peer and the tag.

use allfold_kernels::DType;
use allfold_proto::membership::Departure;

use crate::group::{Awaited, GroupState};
use crate::record::Subject;
use crate::stream::Label;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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
}

/// The absent rank to blame, if a transfer with `peer` cannot get what it awaits.
pub(super) fn absent_for(
    group: &GroupState,
    peer: Option<usize>,
    awaited: Awaited,
) -> Option<usize> {
    let Some(peer) = peer else {
        // Any rank may be the one to send, except those that left in good order.
        let is_over = |rank| group.is_absent(rank) && group.absent_for(rank, awaited) == Some(rank);
        return match group.others().all(|rank| has_left(group, rank) && is_over(rank)) {
            true => group.others().next(),
            false => group.others().find(|&rank| !has_left(group, rank) && is_over(rank)),
        };
    };
    group.absent_for(peer, awaited)
}

pub(super) fn has_left(group: &GroupState, rank: usize) -> bool {
    group.departure(rank).is_some_and(Departure::has_left)
}
