//! The short check of uneven blocks, against the comparison of all pairs of ranks.

use allfold_kernels::DType;
use allfold_proto::call::Collective::{self, *};
use allfold_proto::call::{
    Call, Posted, Side, Signature, Summarised, Summary, blocks_agree, compare,
};

use crate::seeds::{for_each_seed, pick};

/// Each rank's signature and table of block lengths.
struct Calls(Vec<(Signature, Vec<u64>)>);

impl Calls {
    /// `blocks` has the lengths in each rank's input and output. The root is rank 0.
    fn new(collective: Collective, blocks: &[[Vec<usize>; 2]]) -> Self {
        let post = |(rank, [input, output]): (usize, &[Vec<usize>; 2])| {
            let len =
                |counts: &[usize], is_cut| if is_cut { counts.iter().sum() } else { counts[rank] };
            let gathers =
                matches!(collective, AllGather | AllToAll) || collective == Gather && rank == 0;
            let lens = [len(input, collective.cuts_input()), len(output, gathers)];
            let call = Call::new(collective, DType::F32, 4).splits(Some(input), Some(output));
            let checked = call.check(lens, rank, blocks.len()).unwrap();
            (checked.signature, call.tables(&checked, blocks.len()).collect())
        };
        Self(blocks.iter().enumerate().map(post).collect())
    }
}

impl Posted for Calls {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn signature(&self, rank: usize) -> Option<Signature> {
        Some(self.0[rank].0)
    }

    fn table(&self, rank: usize, side: Side, peer: usize) -> u64 {
        self.0[rank].1[side as usize * self.size() + peer]
    }
}

impl Summarised for Calls {
    fn summary(&self, rank: usize) -> Summary {
        Summary::of(self.0[rank].0, rank, self.size(), |side, peer| self.table(rank, side, peer))
    }

    fn input_before(&self, rank: usize, peer: usize) -> u64 {
        self.0[rank].1[..peer].iter().sum()
    }
}

#[test]
fn balances_find_exactly_the_mismatches_that_all_pairs_show() {
    let mut outcomes = [0; 2];
    for_each_seed(2000, |rng| {
        let collective = pick(rng, &[AllToAll, AllGather, ReduceScatter, Gather, Scatter]);
        let (size, most) = (rng.usize(2..8), pick(rng, &[1, 3, 1000]));
        let mut draw = || (0..size).map(|_| rng.usize(..=most)).collect::<Vec<_>>();
        let matrix: Vec<_> = (0..size).map(|_| draw()).collect();
        let mut blocks: Vec<[Vec<usize>; 2]> = (0..size)
            .map(|rank| match collective {
                AllToAll => [matrix[rank].clone(), matrix.iter().map(|row| row[rank]).collect()],
                _ => [matrix[0].clone(), matrix[0].clone()],
            })
            .collect();
        // Small faults, some of which would cancel in a plain sum.
        for _ in 0..rng.usize(..3) {
            let (rank, peer, side) = (rng.usize(..size), rng.usize(..size), rng.usize(..2));
            let sides = if collective == AllToAll && rank != peer { side..=side } else { 0..=1 };
            sides.for_each(|side| blocks[rank][side][peer] ^= 1);
        }
        let calls = Calls::new(collective, &blocks);
        let is_match = compare(&calls).is_ok();
        for (rank, &(signature, _)) in calls.0.iter().enumerate() {
            assert_eq!(
                blocks_agree(&calls, rank, signature),
                is_match,
                "{collective:?} {blocks:?}"
            );
        }
        outcomes[usize::from(is_match)] += 1;
    });
    assert!(outcomes.iter().sum::<usize>() < 100 || !outcomes.contains(&0), "{outcomes:?}");
}
