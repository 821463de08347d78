//! A global record of all epochs and votes, which no member has. It checks that members agree.

use std::collections::BTreeMap;

use allfold_proto::consensus::Decision;

pub(super) struct EpochHistory {
    /// The processes, by rank.
    pub members: Vec<usize>,
    parent: Option<usize>,
    /// By the number of the vote.
    pub polls: BTreeMap<u64, Poll>,
    /// The vote after which its members call `grow`, and the processes that wait to be let in.
    pub growth: Option<(u64, Vec<usize>)>,
}

#[derive(Default)]
pub(super) struct Poll {
    pub votes: BTreeMap<usize, bool>,
    /// How many members have entered the barrier that follows a no.
    pub in_barrier: usize,
    /// What has been returned, and to which process. `None` if no consensus had a part in it.
    outcomes: Vec<(Option<usize>, bool)>,
}

pub(super) struct History {
    pub epochs: Vec<EpochHistory>,
}

impl History {
    pub fn new(size: usize) -> Self {
        let mut history = Self { epochs: Vec::new() };
        history.find_or_add(None, (0..size).collect());
        history
    }

    fn find_or_add(&mut self, parent: Option<usize>, members: Vec<usize>) -> usize {
        let is_it = |epoch: &EpochHistory| epoch.parent == parent && epoch.members == members;
        self.epochs.iter().position(is_it).unwrap_or_else(|| {
            self.epochs.push(EpochHistory {
                members,
                parent,
                polls: BTreeMap::new(),
                growth: None,
            });
            self.epochs.len() - 1
        })
    }

    pub fn after(&mut self, epoch: usize, decision: &Decision) -> usize {
        let EpochHistory { members, growth, .. } = &self.epochs[epoch];
        let joiners = growth.iter().filter(|_| decision.input.would_grow).flat_map(|it| &it.1);
        let members = decision.members.iter().map(|&rank| &members[rank]).chain(joiners);
        self.find_or_add(Some(epoch), members.copied().collect())
    }

    pub fn is_one_an_ancestor(&self, one: usize, other: usize) -> bool {
        let mut ancestors =
            std::iter::successors(Some(one.max(other)), |&it| self.epochs[it].parent);
        ancestors.any(|epoch| epoch == one.min(other))
    }

    /// Notes what `agree` has returned. An outcome that a consensus decided must hold for all
    /// members while the process that got it lives. Any other outcome must hold for ever.
    pub fn note_outcome(
        &mut self,
        (epoch, number): (usize, u64),
        (process, outcome): (Option<usize>, bool),
        is_alive: impl Fn(usize) -> bool,
    ) {
        let poll = self.epochs[epoch].polls.entry(number).or_default();
        let differs = |it: &&(Option<usize>, bool)| it.1 != outcome && it.0.is_none_or(&is_alive);
        let other = poll.outcomes.iter().find(differs);
        assert!(other.is_none(), "disagreement on vote {number} of epoch {epoch}: {other:?}");
        poll.outcomes.push((process, outcome));
    }
}
