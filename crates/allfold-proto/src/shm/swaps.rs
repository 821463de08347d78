//! The steps of a call in which every two ranks swap blocks.
//!
//! A slot's cache lines have to come back to their owner in any case. Here they don't come back
//! empty: a rank that takes a piece from a peer's slot leaves a piece for that peer in its place.
//! That halves the lines that cross between cores. A slice is then two pieces of each block: the
//! even one travels in its owner's slot, and the odd one in its reader's.

use super::pipeline::Stage;
use super::steps::{Block, Piece, Plan};
use super::tuning::DEPTH;

/// One visit to the part of a slot that this rank shares with one peer.
#[derive(Clone, Copy)]
pub struct Swap {
    /// Whose slot it is.
    pub owner: usize,
    /// Where the part lies in the owner's slots.
    pub at: usize,
    /// Where in the output its content goes. A reduction folds that of all peers into one place.
    pub take: Block,
    /// What of the input is left there.
    pub give: Block,
}

/// One stage of one slice.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    plan: &'a Plan,
    slice: usize,
    is_at_context: bool,
    /// The numbers of the pieces, within their blocks.
    taken: Option<usize>,
    given: Option<usize>,
}

impl Plan {
    /// For a plan that [`swaps`](Self::swaps).
    pub fn round(&self, stage: Stage, slice: usize) -> Round<'_> {
        let (even, odd) = (2 * slice, 2 * slice + 1);
        let (taken, given) = match stage {
            Stage::Publish => (None, Some(even)),
            Stage::Serve => (Some(even), Some(odd)),
            Stage::Collect => (Some(odd), None),
            Stage::Refill => (Some(odd), Some(even + 2 * DEPTH)),
        };
        Round { plan: self, slice, is_at_context: stage != Stage::Serve, taken, given }
    }
}

impl Round<'_> {
    fn cut(self, block: Block, number: Option<usize>) -> Block {
        let piece = number.map(|number| block.piece(number, self.plan.piece));
        piece.filter(|piece| piece.len > 0).unwrap_or_default()
    }

    /// What this rank takes from itself: the place in its input, and that in its output.
    pub fn own(self) -> [Block; 2] {
        let own = self.plan.exchanges[self.plan.rank];
        [own.take, Block { at: own.to, ..own.take }].map(|block| self.cut(block, self.taken))
    }

    pub fn with(self, peer: usize) -> Swap {
        let (rank, exchange) = (self.plan.rank, self.plan.exchanges[peer]);
        let (owner, reader) = if self.is_at_context { (rank, peer) } else { (peer, rank) };
        Swap {
            owner,
            at: self.plan.slot_offset(owner, Piece { at: 0, len: 0, slice: self.slice, reader }),
            take: self.cut(Block { at: exchange.to, ..exchange.take }, self.taken),
            give: self.cut(exchange.give, self.given),
        }
    }

    pub fn swaps(self) -> impl Iterator<Item = Swap> {
        self.plan.others().map(move |peer| self.with(peer))
    }
}
