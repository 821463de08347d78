//! The shape of one measured call on one rank. Sizes follow nccl-tests.

use std::ops::Range;
use std::time::Duration;

use super::args::{Args, Collective, Reduction};

/// The root of the collectives that have one. If it rotates, that of a batch's first call.
pub const ROOT: usize = 0;

pub struct Case {
    pub collective: Collective,
    pub op: Option<Reduction>,
    pub in_place: bool,
    pub rotates_root: bool,
    /// The caller's own work in each call, which needs no core.
    pub pause: Option<Duration>,
    pub rank: usize,
    pub ranks: usize,
    /// The length of the whole array: the longer of a call's input and output.
    pub len: usize,
}

impl Case {
    /// Each collective at each size, in the order in which they are measured.
    pub fn all<T>(args: &Args, rank: usize, ranks: usize) -> Vec<Self> {
        let at_each_size = |&collective: &Collective| {
            let sizes = args.sizes_for(collective).iter();
            sizes.map(move |&bytes| Self::new::<T>(args, collective, bytes, rank, ranks))
        };
        args.collectives.iter().flat_map(at_each_size).collect()
    }

    /// Rounds `bytes` down to what the collective can divide evenly, but not down to nothing.
    fn new<T>(
        args: &Args,
        collective: Collective,
        bytes: usize,
        rank: usize,
        ranks: usize,
    ) -> Self {
        let blocks = if has_blocks(collective) { ranks } else { 1 };
        let block_len = (bytes / size_of::<T>() / blocks).max(usize::from(bytes > 0));
        Self {
            collective,
            op: args.op_for(collective),
            in_place: args.is_in_place(collective),
            rotates_root: args.rotate_root,
            pause: args.pause,
            rank,
            ranks,
            len: block_len * blocks,
        }
    }

    /// An in-place call without any other option.
    #[cfg(test)]
    pub fn plain(collective: Collective, op: Option<Reduction>, rank: usize, ranks: usize) -> Self {
        let (in_place, rotates_root, pause) = (true, false, None);
        Self { collective, op, in_place, rotates_root, pause, rank, ranks, len: 4096 }
    }

    /// The part of the whole array that belongs to `rank`.
    pub fn block(&self, rank: usize) -> Range<usize> {
        let block_len = self.len / self.ranks;
        rank * block_len..(rank + 1) * block_len
    }

    /// The part of the whole array that this rank passes as input.
    pub fn input(&self) -> Range<usize> {
        match self.collective {
            Collective::AllGather | Collective::Gather => self.block(self.rank),
            Collective::Scatter if self.rank != ROOT => self.block(self.rank),
            _ => 0..self.len,
        }
    }

    /// The part of the whole array that this rank passes as output.
    pub fn output(&self) -> Range<usize> {
        match self.collective {
            Collective::ReduceScatter | Collective::Scatter => self.block(self.rank),
            Collective::Gather if self.rank != ROOT => self.block(self.rank),
            _ => 0..self.len,
        }
    }

    /// The rank that this one sends to in send-recv.
    pub fn next(&self) -> usize {
        (self.rank + 1) % self.ranks
    }

    /// The rank that this one receives from in send-recv.
    pub fn previous(&self) -> usize {
        (self.rank + self.ranks - 1) % self.ranks
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.collective {
            Collective::AllReduce => 2.0 * others,
            collective if has_blocks(collective) => others,
            _ => 1.0,
        }
    }
}

/// Whether the array is made of one block for each rank.
fn has_blocks(collective: Collective) -> bool {
    use Collective::{AllGather, AllToAll, Gather, ReduceScatter, Scatter};
    matches!(collective, ReduceScatter | AllGather | Gather | Scatter | AllToAll)
}
