//! What the members of a council say to each other, and what they decide.

use serde::{Deserialize, Serialize};

use super::connectivity::Report;

/// Where a member stands with `agree`.
///
/// A vote is an all-reduce, and a *yes* is returned as soon as that ends. A *no* is returned only
/// after a barrier, before which each member has turned its own vote to no. So if any member has
/// returned from a vote, the least `Vote` of any set of members that are still in it says the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Vote {
    /// The last vote that it has entered, from 1.
    pub number: u64,
    pub is_yes: bool,
}

/// What a member brings to the council.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stance {
    pub vote: Vote,
    /// It is in `grow`, and knows the newcomers.
    pub would_grow: bool,
}

impl Stance {
    pub(super) fn meet(self, other: Self) -> Self {
        Self { vote: self.vote.min(other.vote), would_grow: self.would_grow && other.would_grow }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Decision {
    /// The ranks that go on, in their new order.
    pub members: Vec<usize>,
    /// What their stances have in common.
    pub stance: Stance,
    /// A caller has chosen the members. No vote is settled, and they form their group themselves.
    pub is_dictated: bool,
}

impl Decision {
    /// For a vote that a member had not seen the end of.
    pub fn outcome(&self, number: u64) -> bool {
        self.stance.vote == Vote { number, is_yes: true }
    }

    pub fn new_rank_of(&self, rank: usize) -> Option<usize> {
        self.members.iter().position(|&member| member == rank)
    }

    /// The ranks that it leaves out, of a group of this size.
    pub fn outcasts(&self, size: usize) -> impl Iterator<Item = usize> + use<> {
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
pub(super) enum Word {
    /// To a lower rank, or to one that the sender has lost touch with: the sender has joined.
    Call,
    /// The sender is alive, but has not joined.
    Busy,
    /// The answer to a call, with the ranks that are missing for a quorum.
    Here(Vec<usize>),
    Prepare(Ballot),
    Promise(Ballot, Stance, Option<(Ballot, Decision)>, Report),
    Accept(Ballot, Decision),
    Accepted(Ballot, Stance),
    Outbid(Ballot),
    Decided(Decision),
    /// The sender has left for good, which is as good as a death.
    Resigned,
}

impl Word {
    pub fn is_request(&self) -> bool {
        matches!(self, Self::Call | Self::Prepare(_) | Self::Accept(..))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsensusMessage {
    /// The ranks that the sender knows to be dead.
    pub(super) dead: Vec<usize>,
    pub(super) word: Word,
}

impl ConsensusMessage {
    /// How a member that is past the council answers all requests: with the decree, or else that it
    /// has resigned.
    pub fn last_word(decision: Option<Decision>) -> Self {
        Self { dead: Vec::new(), word: decision.map_or(Word::Resigned, Word::Decided) }
    }

    /// Whether it needs an answer. Only such a letter is worth a new connection.
    pub fn is_request(&self) -> bool {
        self.word.is_request()
    }

    /// Whether the ranks that it names exist.
    pub(super) fn fits(&self, size: usize) -> bool {
        let exist = |ranks: &[usize]| ranks.iter().all(|&rank| rank < size);
        exist(&self.dead)
            && match &self.word {
                Word::Call | Word::Busy | Word::Resigned | Word::Accepted(..) => true,
                Word::Here(missing) => exist(missing),
                Word::Prepare(ballot) | Word::Outbid(ballot) => ballot.leader < size,
                Word::Promise(.., accepted, report) => {
                    report.fits(size) && accepted.iter().all(|(_, it)| it.fits(size))
                }
                Word::Accept(ballot, decision) => ballot.leader < size && decision.fits(size),
                Word::Decided(decision) => decision.fits(size),
            }
    }
}
