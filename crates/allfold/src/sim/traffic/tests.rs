use super::cells::Cells;
use super::count::{Traffic, count};
use crate::plan::Collective::{self, *};
use crate::plan::{blocks_agree, compare};
use crate::sim::seeds::{for_each_seed, pick};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Of the rank to which the most lines come, for a whole array of `bytes`.
fn busiest(collective: Collective, size: usize, bytes: usize, is_even: bool) -> Traffic {
    let each = bytes / 4 / if collective.has_blocks() { size } else { 1 };
    // Half as long or half as long again, and the same in both directions.
    let block =
        |from: usize, to: usize| if is_even { each } else { each / 2 + each * ((from + to) % 2) };
    let cells = Cells::new(collective, size, |rank| {
        [(); 2].map(|()| (0..size).map(|peer| block(rank, peer)).collect())
    });
    let all = (0..size).map(|rank| count(&cells, rank));
    all.max_by_key(|traffic| traffic.data_lines + traffic.control_lines).unwrap()
}

#[test]
fn the_lines_of_a_large_call_do_not_grow_with_the_ranks() {
    let bytes = 4 * MIB;
    // How often the whole array has to reach the busiest core.
    let calls = [
        (AllReduce, 2),
        (Reduce, 2),
        (ReduceScatter, 1),
        (AllGather, 1),
        (Broadcast, 1),
        (AllToAll, 1),
    ];
    for (collective, times) in calls {
        for size in [2, 8, 64] {
            let traffic = busiest(collective, size, bytes, true);
            let lines = (traffic.data_lines + traffic.control_lines) as f64 / (bytes / 64) as f64;
            let case = format!("{collective:?} on {size} ranks: {traffic:?}");
            assert!((0.49..1.07).contains(&(lines / f64::from(times))), "{case}");
            assert!(traffic.bytes <= 3 * bytes, "{case}");
        }
    }
}

#[test]
fn a_small_call_reads_a_few_lines_of_each_peer() {
    for size in [8, 64] {
        for (collective, bytes) in [(Barrier, 0), (AllReduce, 8), (Broadcast, 8)] {
            let traffic = busiest(collective, size, bytes, true);
            assert_eq!((traffic.control_lines, traffic.data_lines), (size - 1, 0));
        }
        let uneven = busiest(AllToAll, size, 16 * KIB, false);
        assert!((3 * (size - 1)..=4 * (size - 1)).contains(&uneven.control_lines), "{uneven:?}");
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
        let cells = Cells::new(collective, size, |rank| blocks[rank].clone());
        let is_match = compare(&cells).is_ok();
        for (rank, call) in cells.calls.iter().enumerate() {
            assert_eq!(
                blocks_agree(&cells, rank, call.signature),
                is_match,
                "{collective:?} {blocks:?}"
            );
        }
        outcomes[usize::from(is_match)] += 1;
    });
    assert!(outcomes.iter().sum::<usize>() < 100 || !outcomes.contains(&0), "{outcomes:?}");
}

#[test]
#[ignore = "only prints"]
fn print_the_counts() {
    let rows = [
        ("Barrier", Barrier, 0),
        ("All-reduce, 8 B", AllReduce, 8),
        ("All-reduce, 16 KiB", AllReduce, 16 * KIB),
        ("All-reduce, 4 MiB", AllReduce, 4 * MIB),
        ("Reduce, 4 MiB", Reduce, 4 * MIB),
        ("Reduce-scatter, 4 MiB", ReduceScatter, 4 * MIB),
        ("All-gather, 4 MiB", AllGather, 4 * MIB),
        ("Broadcast, 4 MiB", Broadcast, 4 * MIB),
        ("All-to-all, 4 MiB", AllToAll, 4 * MIB),
        ("All-to-all, uneven, 16 KiB", AllToAll, 16 * KIB),
    ];
    for (name, collective, bytes) in rows {
        let [few, many] =
            [8, 64].map(|size| busiest(collective, size, bytes, !name.contains("uneven")));
        let pair = |of: fn(Traffic) -> usize| format!("{} | {}", of(few), of(many));
        let columns = [
            pair(|it| it.control_lines),
            pair(|it| it.data_lines),
            pair(|it| it.bytes.div_ceil(KIB)),
        ];
        println!("| {name} | {} |", columns.join(" | "));
    }
}
