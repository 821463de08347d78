//! The messages of the consensus protocol, and the decision that it reaches.

use serde::{Deserialize, Serialize};

use super::connectivity::HeartbeatReport;

/// A member's latest vote in `agree`, which the consensus settles if a failure interrupted it.
///
/// A vote is an all-reduce. `agree` returns *yes* as soon as that ends. It returns *no* only after
/// a barrier, before which each member has changed its own vote to no. So if any member has
/// returned from a vote, the least `Vote` of any set of members that are still in that vote has the
/// same outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Vote {
    /// The number of the last vote that the member has entered, counted from 1.
    pub number: u64,
    pub is_yes: bool,
}

/// What a member contributes to the decision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MemberInput {
    pub vote: Vote,
    /// The member is in `grow`, and knows the joiners.
    pub would_grow: bool,
}

impl MemberInput {
    pub(super) fn combine(self, other: Self) -> Self {
        Self { vote: self.vote.min(other.vote), would_grow: self.would_grow && other.would_grow }
    }
}

/// What the members agree on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Decision {
    /// The ranks that go on, in their new order.
    pub members: Vec<usize>,
    /// The members' inputs, combined: the least vote, and whether all of them would grow.
    pub input: MemberInput,
    /// The caller of `shrink_to` has chosen the members. No vote is settled, and the members form
    /// their group themselves.
    pub is_chosen_by_caller: bool,
}

impl Decision {
    /// The outcome of vote `number`, for a member that had not seen that vote end.
    pub fn outcome(&self, number: u64) -> bool {
        self.input.vote == Vote { number, is_yes: true }
    }

    pub fn new_rank_of(&self, rank: usize) -> Option<usize> {
        self.members.iter().position(|&member| member == rank)
    }

    /// The ranks of a group of `size` that are not among the new members.
    pub fn excluded_ranks(&self, size: usize) -> impl Iterator<Item = usize> + use<> {
        let mut is_out = vec![true; size];
        self.members.iter().for_each(|&rank| is_out[rank] = false);
        (0..size).filter(move |&rank| is_out[rank])
    }

    fn fits(&self, size: usize) -> bool {
        let mut is_free = vec![true; size];
        self.members.iter().all(|&rank| is_free.get_mut(rank).is_some_and(std::mem::take))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ballot {
    pub number: u64,
    pub leader: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Body {
    /// Says that the sender has joined. It goes to lower ranks, and to ranks that the sender has
    /// lost touch with.
    Ping,
    /// The sender is alive, but has not joined.
    NotJoined,
    /// The answer to a ping, with the ranks that are missing for a quorum.
    Pong(Vec<usize>),
    Prepare(Ballot),
    Promise(Ballot, MemberInput, Option<(Ballot, Decision)>, HeartbeatReport),
    Accept(Ballot, Decision),
    Accepted(Ballot, MemberInput),
    /// The sender has promised this higher ballot.
    Rejected(Ballot),
    Decided(Decision),
    /// The sender has left for good, which counts as proof of its death.
    Resigned,
}

impl Body {
    pub fn is_request(&self) -> bool {
        matches!(self, Self::Ping | Self::Prepare(_) | Self::Accept(..))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsensusMessage {
    /// The ranks that the sender knows to be dead.
    pub(super) dead: Vec<usize>,
    pub(super) body: Body,
}

impl ConsensusMessage {
    /// The answer to every request once a member has left the consensus: the decision, or if it has
    /// none, that it has resigned.
    pub fn final_answer(decision: Option<Decision>) -> Self {
        Self { dead: Vec::new(), body: decision.map_or(Body::Resigned, Body::Decided) }
    }

    /// Whether the message needs an answer. Only a request is worth opening a connection for.
    pub fn is_request(&self) -> bool {
        self.body.is_request()
    }

    /// Whether the ranks that it names exist.
    pub(super) fn fits(&self, size: usize) -> bool {
        let exist = |ranks: &[usize]| ranks.iter().all(|&rank| rank < size);
        exist(&self.dead)
            && match &self.body {
                Body::Ping | Body::NotJoined | Body::Resigned | Body::Accepted(..) => true,
                Body::Pong(missing) => exist(missing),
                Body::Prepare(ballot) | Body::Rejected(ballot) => ballot.leader < size,
                Body::Promise(.., accepted, report) => {
                    report.fits(size) && accepted.iter().all(|(_, it)| it.fits(size))
                }
                Body::Accept(ballot, decision) => ballot.leader < size && decision.fits(size),
                Body::Decided(decision) => decision.fits(size),
            }
    }
}
