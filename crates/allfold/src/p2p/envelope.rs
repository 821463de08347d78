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
        // Any rank may be the one to send, except those that have left.
        let is_over = |rank| group.is_absent(rank) && group.absent_for(rank, awaited) == Some(rank);
        let has_left = |rank| group.departure(rank).is_some_and(Departure::has_left);
        return match group.others().all(|rank| has_left(rank) && is_over(rank)) {
            true => group.others().min_by_key(|&rank| has_finished(group, rank)),
            false => group.others().find(|&rank| !has_left(rank) && is_over(rank)),
        };
    };
    group.absent_for(peer, awaited)
}

/// Whether a rank has left of its own accord, and not after a verdict, a panic or an exception.
pub(super) fn has_finished(group: &GroupState, rank: usize) -> bool {
    group.departure(rank).is_some_and(|it| it.has_left() && it.cause.is_none())
}
