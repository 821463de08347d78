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

/// Which of a peer's messages a receive takes. A send always has a tag.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Selector {
    Tag(u64),
    AnyTag,
    /// The message with this `arrival`, which a matched probe has set aside.
    Claimed(u64),
}

impl Selector {
    #[inline]
    pub fn number(self) -> Option<u64> {
        if let Self::Tag(tag) = self { Some(tag) } else { None }
    }
}

/// A probe is matched as a receive is, and then ends without moving the message's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probe {
    /// It leaves the message to any receive.
    Plain,
    /// It sets the message aside for a receive with [`Selector::Claimed`].
    Matched,
}

/// The arguments of a send, a receive or a probe, apart from its buffer. A match fills in what a
/// receive or a probe has left open.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub direction: Direction,
    /// `None` for a receive from any rank.
    pub peer: Option<usize>,
    pub tag: Selector,
    pub dtype: DType,
    pub probe: Option<Probe>,
}

impl Envelope {
    /// What errors call it. A matched probe is the first half of a receive.
    pub fn name(&self) -> &'static str {
        match (self.direction, self.probe) {
            (Direction::Send, _) => "send",
            (Direction::Recv, Some(Probe::Plain)) => "probe",
            (Direction::Recv, _) => "recv",
        }
    }

    pub fn label(&self, group: &GroupState) -> Label {
        group.label(self.name(), None)
    }

    #[inline]
    pub(super) fn subject(&self, id: u64, bytes: usize) -> Subject {
        let is_send = self.direction == Direction::Send;
        let payload = self.probe.is_none().then_some((self.dtype, bytes));
        Subject::transfer(id, is_send, (self.peer, self.tag.number()), payload)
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
