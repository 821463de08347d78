//! A collective's arguments: for the whole group, and as one rank passes them.

use Collective::*;
use allfold_kernels::reference::supports;
use allfold_kernels::{DType, Op};
use allfold_proto::call::{Call, Collective, Variant};
use fastrand::Rng;

use crate::seeds::{any_magnitude, pick};

pub(super) const COLLECTIVES: [Collective; 9] =
    [AllReduce, Reduce, ReduceScatter, AllGather, Broadcast, Gather, Scatter, AllToAll, Barrier];

#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub collective: Collective,
    /// Plain, or one of the scans.
    pub variant: Variant,
    pub dtype: DType,
    pub op: Op,
    pub root: usize,
    /// The elements in the buffer, or on average in each block.
    pub len: usize,
    pub is_uneven: bool,
    /// Out of four, how many ranks call in place.
    pub in_place: u8,
    /// Picks the uneven blocks, the factors, and who calls in place.
    pub salt: u64,
}

/// One rank's side of a case.
#[derive(Clone, Debug)]
pub(super) struct Arguments {
    pub collective: Collective,
    pub variant: Variant,
    pub dtype: DType,
    pub op: Option<Op>,
    pub root: usize,
    /// The elements in each block of the input and of the output. What has no blocks has one.
    pub counts: [Vec<usize>; 2],
    pub is_uneven: bool,
    pub is_in_place: bool,
    pub is_refused: bool,
}

impl Case {
    pub fn new(collective: Collective, dtype: DType, len: usize) -> Self {
        let (variant, op) = (Variant::Plain, Op::Sum);
        Self {
            collective,
            variant,
            dtype,
            op,
            root: 0,
            len,
            is_uneven: false,
            in_place: 2,
            salt: 0,
        }
    }

    /// No rank's buffer is much longer than `most_bytes`.
    pub fn random(rng: &mut Rng, size: usize, most_bytes: usize) -> Self {
        let collective = match rng.u8(..4) {
            0 => AllReduce,
            _ => pick(rng, &COLLECTIVES),
        };
        let (dtype, op) = loop {
            let dtype = match rng.bool() {
                true => pick(rng, &[DType::F16, DType::BF16, DType::F32]),
                false => pick(rng, &DType::ALL),
            };
            let op = pick(rng, &Op::ALL);
            if supports(dtype, op) || !reduces(collective) {
                break (dtype, op);
            }
        };
        let blocks = if collective.has_blocks() { size } else { 1 };
        let most = most_bytes / blocks / dtype.size();
        // Every threshold is a power of two, or a small multiple of one.
        let round = (pick(rng, &[1, 1, 1, 2, 3]) << any_magnitude(rng, most_bytes / 1024).ilog2())
            * 1024
            / (blocks * dtype.size());
        let len = match rng.u8(..10) {
            _ if collective == Barrier => 0,
            0 => 0,
            1..3 => any_magnitude(rng, most),
            3..7 => (round + rng.usize(..3)).saturating_sub(1),
            _ => rng.usize(..=most),
        };
        Self {
            op,
            root: if collective.has_root() { rng.usize(..size) } else { 0 },
            is_uneven: collective.has_blocks() && rng.bool(),
            in_place: pick(rng, &[0, 2, 4]),
            salt: rng.u64(..),
            ..Self::new(collective, dtype, len)
        }
    }

    fn rng_for(&self, topic: [usize; 3]) -> Rng {
        Rng::with_seed(xxhash_rust::xxh3::xxh3_64_with_seed(bytemuck::bytes_of(&topic), self.salt))
    }

    /// The elements that one rank has for another, where the collective moves any between them.
    pub fn count(&self, from: usize, to: usize) -> usize {
        let mut rng = match self.collective {
            _ if !self.is_uneven => return self.len,
            AllGather | Gather => self.rng_for([0, from, 0]),
            ReduceScatter | Scatter => self.rng_for([0, to, 0]),
            _ if self.in_place > 0 => self.rng_for([0, from.min(to), from.max(to)]),
            _ => self.rng_for([0, from, to]),
        };
        if rng.u8(..4) == 0 { 0 } else { rng.usize(..=2 * self.len + 1) }
    }

    pub fn factor(&self, rank: usize) -> f64 {
        self.rng_for([1, rank, 0]).f64() * 4.0 - 2.0
    }

    pub fn arguments(&self, rank: usize, size: usize) -> Arguments {
        let gives = || (0..size).map(|to| self.count(rank, to)).collect();
        let takes = || (0..size).map(|from| self.count(from, rank)).collect();
        let own = || vec![self.count(rank, rank)];
        let counts = match (self.collective, rank == self.root) {
            (AllToAll, _) => [gives(), takes()],
            (AllGather, _) | (Gather, true) => [own(), takes()],
            (ReduceScatter, _) | (Scatter, true) => [gives(), own()],
            (Gather | Reduce, false) => [own(), vec![]],
            (Scatter | Broadcast, false) => [vec![], own()],
            _ => [own(), own()],
        };
        let op = match self.op {
            Op::PremulSum(_) => Op::PremulSum(self.factor(rank)),
            op => op,
        };
        Arguments {
            collective: self.collective,
            variant: self.variant,
            dtype: self.dtype,
            op: reduces(self.collective).then_some(op),
            root: self.root,
            counts,
            is_uneven: self.is_uneven,
            is_in_place: self.rng_for([2, rank, 0]).u8(..4) < self.in_place,
            is_refused: false,
        }
    }

    pub fn on_all(&self, size: usize) -> Vec<Arguments> {
        (0..size).map(|rank| self.arguments(rank, size)).collect()
    }
}

pub(super) fn reduces(collective: Collective) -> bool {
    matches!(collective, AllReduce | Reduce | ReduceScatter)
}

impl Arguments {
    /// Of the input and the output, in elements.
    pub fn lens(&self) -> [usize; 2] {
        self.counts.each_ref().map(|counts| counts.iter().sum())
    }

    pub fn call(&self) -> Call<'_> {
        let split = |side: usize| match self.is_uneven {
            true => Some(self.counts[side].as_slice()),
            false => None,
        };
        let splits = match self.collective {
            AllToAll => [split(0), split(1)],
            AllGather | Gather => [split(1); 2],
            _ => [split(0); 2],
        };
        let (dtype, unit, op, root) = (self.dtype, self.dtype.size(), self.op, self.root);
        Call { op, root, splits, ..Call::new(self.variant.of(self.collective), dtype, unit) }
    }
}
