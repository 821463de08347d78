//! Computes the copies and folds that one rank does in each stage of each slice.

use super::pipeline::SliceStage;
use super::tuning;
use super::tuning::DEPTH;
use crate::call::balance::Summarised;
use crate::call::check::Checked;
use crate::call::matching::Side;
use crate::call::{Collective, shard};

/// Part of some rank's input.
#[derive(Clone, Copy)]
pub struct Piece {
    pub at: usize,
    pub len: usize,
    pub slice: usize,
    /// The rank that it is meant for, which picks its column in a slot.
    pub reader: usize,
}

/// Which ranks have results to collect from their slots after their peers have served them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Returns {
    None,
    All,
    Root(usize),
}

impl Returns {
    #[inline]
    pub fn include(self, rank: usize) -> bool {
        self == Self::All || self == Self::Root(rank)
    }
}

/// One copy or fold.
#[derive(Clone, Copy)]
pub enum Step {
    Publish(Piece),
    /// Copy a piece of `owner`, which may be this rank, to the output.
    Fetch {
        owner: usize,
        piece: Piece,
        to: usize,
    },
    /// Fold this piece of every rank. `to` is its place in this rank's output, if it gets it.
    Fold {
        piece: Piece,
        to: Option<usize>,
    },
    /// Copy the result that came back over this piece to the same place in the output.
    Collect(Piece),
    /// Collect the first, and publish the second in its place.
    Refill(Piece, Piece),
}

/// A range of bytes in an input or an output.
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub at: usize,
    pub len: usize,
}

impl Block {
    /// The piece with this number, which is empty past the end.
    #[inline]
    pub fn piece(self, number: usize, piece: usize) -> Self {
        let skip = number.saturating_mul(piece);
        Self { at: self.at.saturating_add(skip), len: self.len.saturating_sub(skip).min(piece) }
    }
}

/// What the slots of a call allow. It is the same on all ranks.
#[derive(Clone, Copy)]
pub struct Slots {
    /// The longest piece that every rank's slots can hold.
    pub piece: usize,
    /// Whether every rank has slots.
    pub may_swap: bool,
    /// Whether one core fills them while another empties them.
    pub overlap: bool,
}

/// What this rank and one other exchange.
#[derive(Clone, Copy, Default)]
pub struct Exchange {
    /// In our input, for them.
    pub give: Block,
    /// In their input, for us.
    pub take: Block,
    /// Where `take` goes in our output.
    pub to: usize,
}

/// One rank's part in a matched call. It is reused, so that planning allocates nothing.
pub struct Plan {
    pub rank: usize,
    pub exchanges: Vec<Exchange>,
    is_reduction: bool,
    has_one_block: bool,
    writes_output: bool,
    pub piece: usize,
    /// The longest block or shard that any rank gives to any other.
    pub longest: usize,
    /// Whether its stages are [rounds](Self::round), and not [steps](Self::steps).
    pub swaps: bool,
    /// Whether no two ranks read the same piece.
    pub is_pairwise: bool,
    pub returns: Returns,
    /// The same on every rank.
    pub slices: usize,
}

impl Plan {
    pub fn new(rank: usize, size: usize) -> Self {
        Self {
            rank,
            exchanges: vec![Exchange::default(); size],
            is_reduction: false,
            has_one_block: false,
            writes_output: false,
            piece: 1,
            longest: 0,
            swaps: false,
            is_pairwise: false,
            returns: Returns::None,
            slices: 0,
        }
    }

    /// How many pieces a slot holds.
    pub fn columns(collective: Collective, folds_whole: bool, size: usize) -> usize {
        match folds_whole || collective.has_one_block() {
            true => 1,
            false => (size - 1).max(1),
        }
    }

    /// Plans a call that all ranks have entered. `posted` has their signatures and block lengths.
    pub fn prepare(
        &mut self,
        call: &Checked,
        folds_whole: bool,
        slots: Slots,
        posted: &impl Summarised,
    ) {
        use Collective::*;
        let piece = slots.piece;
        let (root, size) = (call.signature.root(), self.exchanges.len());
        self.is_reduction = call.fold.is_some();
        self.has_one_block = folds_whole || call.collective.has_one_block();
        self.writes_output = call.writes_output;
        self.is_pairwise = call.collective.is_pairwise(size, folds_whole);
        self.swaps = slots.may_swap
            && self.is_pairwise
            && matches!(call.collective, AllGather | AllToAll | ReduceScatter);
        self.returns = match call.collective {
            _ if self.swaps => Returns::All,
            AllReduce if !folds_whole => Returns::All,
            Reduce if !folds_whole => Returns::Root(root),
            _ => Returns::None,
        };
        let longest = match call.collective {
            AllReduce | Reduce => self.plan_shards(call, folds_whole),
            _ => self.plan_blocks(call.collective, root, posted),
        };
        self.piece = match self.returns {
            _ if self.swaps => piece.min(tuning::swapped_piece(longest)),
            Returns::None if slots.overlap => piece.min(tuning::overlapping_piece(longest)),
            _ => piece,
        };
        self.longest = longest;
        self.slices = longest.div_ceil(self.piece * if self.swaps { 2 } else { 1 });
    }

    /// Returns the longest shard.
    fn plan_shards(&mut self, call: &Checked, folds_whole: bool) -> usize {
        let (bytes, size) = (call.signature.bytes as usize, self.exchanges.len());
        let folds =
            |rank| call.collective == Collective::AllReduce || rank == call.signature.root();
        let shard_of = |rank| {
            let range = match folds_whole {
                true => 0..if folds(rank) { bytes } else { 0 },
                false => shard(bytes, rank, size),
            };
            Block { at: range.start, len: range.len() }
        };
        let take = shard_of(self.rank);
        for (peer, exchange) in self.exchanges.iter_mut().enumerate() {
            let (give, to) = (shard_of(peer), take.at);
            *exchange = Exchange { give, take, to };
        }
        if folds_whole { bytes } else { shard_of(0).len }
    }

    /// Returns the longest block that any rank gives to any other.
    fn plan_blocks(
        &mut self,
        collective: Collective,
        root: usize,
        posted: &impl Summarised,
    ) -> usize {
        let rank = self.rank;
        let given = |from: usize, to: usize| match collective {
            Collective::Broadcast | Collective::Scatter if from != root => 0,
            Collective::Gather if to != root => 0,
            Collective::AllGather | Collective::Gather => {
                posted.block(from, Side::Input, from) as usize
            }
            _ => posted.block(from, Side::Input, to) as usize,
        };
        let is_even = |rank| posted.signature(rank).is_some_and(|call| call.is_even());
        let (mut give_at, mut to, mut longest) = (0usize, 0usize, 0);
        for (peer, exchange) in self.exchanges.iter_mut().enumerate() {
            let (give_len, take_len) = (given(rank, peer), given(peer, rank));
            let (take_at, their_longest) = if collective.has_one_block() {
                (0, given(peer, root))
            } else if is_even(peer) {
                (take_len.saturating_mul(rank), take_len)
            } else {
                let longest = posted.summary(peer).longest as usize;
                (posted.input_before(peer, rank) as usize, longest.max(take_len))
            };
            *exchange = Exchange {
                give: Block { at: give_at, len: give_len },
                take: Block { at: take_at, len: take_len },
                to,
            };
            longest = longest.max(their_longest);
            if !collective.has_one_block() {
                give_at = give_at.saturating_add(give_len);
            }
            if !self.is_reduction {
                to = to.saturating_add(take_len);
            }
        }
        longest
    }

    /// The other ranks, starting with the next higher one, so that not all ranks read the same peer
    /// at once.
    #[inline]
    pub fn others(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.rank + 1..self.exchanges.len()).chain(0..self.rank)
    }

    /// Where a piece of `owner` lies in its slots.
    #[inline]
    pub fn slot_offset(&self, owner: usize, piece: Piece) -> usize {
        let (columns, column) = match self.has_one_block {
            true => (1, 0),
            false => (self.exchanges.len() - 1, piece.reader - usize::from(piece.reader > owner)),
        };
        (piece.slice % DEPTH * columns + column) * self.piece
    }

    /// Passes each step to `run`. Empty ones are left out.
    #[inline]
    pub fn steps<E>(
        &self,
        stage: SliceStage,
        slice: usize,
        mut run: impl FnMut(Step) -> Result<(), E>,
    ) -> Result<(), E> {
        let (rank, size, skip) = (self.rank, self.exchanges.len(), slice * self.piece);
        let cut_at = |slice: usize, block: Block, reader| {
            let Block { at, len } = block.piece(slice, self.piece);
            (len > 0).then_some(Piece { at, len, slice, reader })
        };
        let cut = |block, reader| cut_at(slice, block, reader);
        let others = self.others();
        let given = others.clone().filter_map(|peer| cut(self.exchanges[peer].give, peer));
        match stage {
            SliceStage::Publish => {
                let distinct = if self.has_one_block { 1 } else { size };
                given.take(distinct).try_for_each(|piece| run(Step::Publish(piece)))
            }
            SliceStage::Collect => given.map(Step::Collect).try_for_each(run),
            SliceStage::Refill => {
                let next =
                    |old: Piece| cut_at(slice + DEPTH, self.exchanges[old.reader].give, old.reader);
                given
                    .map(|old| next(old).map_or(Step::Collect(old), |new| Step::Refill(old, new)))
                    .try_for_each(run)
            }
            SliceStage::Serve if self.is_reduction => {
                let own = self.exchanges[rank];
                let to = self.writes_output.then_some(own.to + skip);
                cut(own.take, rank).map_or(Ok(()), |piece| run(Step::Fold { piece, to }))
            }
            SliceStage::Serve => std::iter::once(rank).chain(others).try_for_each(|owner| {
                let exchange = self.exchanges[owner];
                let to = exchange.to.saturating_add(skip);
                cut(exchange.take, rank)
                    .map_or(Ok(()), |piece| run(Step::Fetch { owner, piece, to }))
            }),
        }
    }
}
