//! Computes the steps of a call in which every two ranks exchange blocks, such as an all-to-all.
//!
//! After a peer has read a slot, its cache lines must move back to the owner's core before the
//! owner can fill it again. Here that move carries data too: a rank that takes a piece from a
//! peer's slot leaves a piece for that peer in its place. That halves the cache lines that cross
//! between cores. A slice is then two pieces of each block: the even one travels in its owner's
//! slot, and the odd one in its reader's.

use super::pipeline::SliceStage;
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
    /// The part of the input that this rank leaves in the slot.
    pub give: Block,
}

/// One stage of one slice.
#[derive(Clone, Copy)]
pub struct SwapRound<'a> {
    plan: &'a Plan,
    slice: usize,
    is_in_own_slot: bool,
    /// The numbers of the pieces, within their blocks.
    taken: Option<usize>,
    given: Option<usize>,
}

impl Plan {
    /// For a plan that [`swaps`](Self::swaps).
    pub fn round(&self, stage: SliceStage, slice: usize) -> SwapRound<'_> {
        let (even, odd) = (2 * slice, 2 * slice + 1);
        let (taken, given) = match stage {
            SliceStage::Publish => (None, Some(even)),
            SliceStage::Serve => (Some(even), Some(odd)),
            SliceStage::Collect => (Some(odd), None),
            SliceStage::Refill => (Some(odd), Some(even + 2 * DEPTH)),
        };
        SwapRound { plan: self, slice, is_in_own_slot: stage != SliceStage::Serve, taken, given }
    }
}

impl SwapRound<'_> {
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
        let (owner, reader) = if self.is_in_own_slot { (rank, peer) } else { (peer, rank) };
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
