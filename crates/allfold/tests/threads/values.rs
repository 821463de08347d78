//! Every collective gives the bits of the reference, and changes nothing else.

use std::ops::Range;

use allfold::Split::Even;
use allfold::{Group, Op, bf16, f16};
use fastrand::Rng;

use crate::case::{COLLECTIVES, Case, Collective, Memory, Recipe, TYPES};
use crate::reference::OPS;
use crate::support::{builder, in_threads, on_each, seed, world};

const KIB: usize = 1 << 10;

/// Its slots are shorter than any that the library asks for.
const TINY_POOL: usize = 100 * KIB;

/// Runs a few cases at a time, so that calls follow each other closely and async ones queue up.
pub fn check(groups: &[Group], rng: &mut Rng, recipes: &[Recipe]) {
    for batch in recipes.chunks(6) {
        let cases: Vec<_> = batch.iter().map(|&recipe| Case::new(rng, recipe)).collect();
        on_each(groups, |group| {
            let started: Vec<_> = cases.iter().map(|case| case.start(group)).collect();
            for (finish, case) in started.into_iter().zip(&cases) {
                if let Err(fault) = finish() {
                    panic!("TEST_SEED={}, rank {}: {fault}\n{case}", seed(), group.rank());
                }
            }
        });
    }
}

/// The sizes at which a method changes, in bytes of a whole operand.
fn thresholds(size: usize) -> Vec<usize> {
    let others = (size - 1).max(1);
    let (inline, shard, least_shared, cell) = (32, 64 * size, 4 * KIB, 32 * KIB);
    let folded_whole = [2 * KIB / others, 32 * KIB / others];
    let traded = [2 * KIB, 2 * KIB * size];
    let one_slice_without_a_pool = 16 * KIB / others / 64 * 64 * size;
    [
        &[inline, shard, least_shared, cell, one_slice_without_a_pool, 3 * cell],
        &folded_whole[..],
        &traded,
    ]
    .concat()
}

/// A recipe whose whole operand is `step` elements (for each block) away from `bytes`.
pub fn recipe_near_size(
    rng: &mut Rng,
    size: usize,
    collective: Collective,
    bytes: usize,
    step: isize,
) -> Recipe {
    let recipe = Recipe::random(rng, size, collective);
    // In a gather, the threshold applies to the one block that a rank gives.
    let is_cut = collective.has_blocks()
        && !matches!(collective, Collective::AllGather | Collective::Gather);
    let len = bytes / recipe.element.size / if is_cut { size } else { 1 };
    Recipe { len: len.saturating_add_signed(step), ..recipe }
}

fn around_thresholds(staging_bytes: usize) {
    let rng = &mut Rng::with_seed(seed() ^ staging_bytes as u64);
    for size in 1..=9 {
        let mut recipes = Vec::new();
        for collective in COLLECTIVES {
            for bytes in thresholds(size) {
                // Large groups cost the most, so they take one side of each threshold.
                let side = rng.isize(-1..=1);
                let steps = if size <= 3 { -1..=1 } else { side..=side };
                recipes
                    .extend(steps.map(|step| recipe_near_size(rng, size, collective, bytes, step)));
            }
        }
        rng.shuffle(&mut recipes);
        // Sizes differ between ranks that share cores and ranks that do not, so try both.
        for (cores, half) in [1, size].into_iter().zip(recipes.chunks(recipes.len().div_ceil(2))) {
            let groups = builder().staging_bytes(staging_bytes).cores(cores).threads(size);
            check(&groups.unwrap(), rng, half);
        }
    }
}

#[test]
fn around_thresholds_with_the_default_pool() {
    around_thresholds(8 * KIB * KIB);
}

#[test]
fn around_thresholds_with_a_tiny_pool() {
    around_thresholds(TINY_POOL);
}

#[test]
fn around_thresholds_without_a_pool() {
    around_thresholds(0);
}

#[test]
fn blocks_of_one_piece_and_of_several() {
    let rng = &mut Rng::with_seed(seed());
    let crowded = [(2, 256), (3, 256), (3, 600), (5, 256)].map(|(size, kib)| (size, 1, kib));
    // Ranks that have a core each use shorter pieces.
    let roomy = [(2, 32), (2, 64), (2, 128), (2, 400), (3, 16), (3, 200), (5, 48), (7, 100)]
        .map(|(size, kib)| (size, size, kib));
    let pooled = crowded.into_iter().chain(roomy).map(|row| (row, Memory::Mixed));
    for ((size, cores, kib), memory) in pooled.chain([((2, 2, KIB), Memory::Shared)]) {
        let bytes = kib * KIB;
        let mut recipes = Vec::new();
        for collective in COLLECTIVES {
            for step in -1..=1 {
                let recipe = Recipe::random(rng, size, collective);
                let shards =
                    if collective.reduces() && !collective.has_blocks() { size } else { 1 };
                let len = (shards * bytes / recipe.element.size).saturating_add_signed(step);
                recipes.push(Recipe { len, memory, ..recipe });
            }
        }
        check(&builder().cores(cores).threads(size).unwrap(), rng, &recipes);
    }
}

#[test]
fn helper_threads_change_no_bit() {
    let rng = &mut Rng::with_seed(seed());
    for (size, threads) in [(1, 2), (2, 2), (2, 5), (3, 3)] {
        let mut recipes = Vec::new();
        for bytes in [64 * KIB * size, 333 * KIB, 1500 * KIB] {
            recipes.extend(COLLECTIVES.map(|it| recipe_near_size(rng, size, it, bytes, 1)));
        }
        check(
            &builder().cores(size).threads_per_rank(threads).threads(size).unwrap(),
            rng,
            &recipes,
        );
    }
}

#[test]
fn an_all_gather_too_large_for_the_caches() {
    let block = (8 << 20) / size_of::<u32>() + 3;
    on_each(&builder().cores(2).threads(2).unwrap(), |group| {
        let own: Vec<_> = (0..block).map(|at| (group.rank() * block + at) as u32).collect();
        let mut all = vec![0; 2 * block];
        group.all_gather_into(&own, &mut all, Even).unwrap();
        assert!(all.iter().copied().eq(0..2 * block as u32));
        all[(1 - group.rank()) * block..][..block].fill(0);
        group.all_gather(&mut all, Even).unwrap();
        assert!(all.iter().copied().eq(0..2 * block as u32));
    });
}

/// From 16 ranks, signatures go through a tree, which folds all-reduces of up to 1 KiB.
#[test]
fn many_ranks() {
    let rng = &mut Rng::with_seed(seed());
    for (size, cores) in [(16, 16), (17, 1), (26, 1)] {
        let mut recipes = Vec::new();
        for element in &TYPES {
            for op in OPS.into_iter().filter(|&op| (element.supports)(op)) {
                let len = [0, 1, 32, 33, KIB, KIB + 16][rng.usize(..6)].div_ceil(element.size);
                let recipe = Recipe::random(rng, size, Collective::AllReduce);
                recipes.push(Recipe { element, op, len, ..recipe });
            }
        }
        for bytes in [8, 4 * KIB, 40 * KIB] {
            let len = |it| recipe_near_size(rng, size, it, bytes, 0);
            recipes.extend(COLLECTIVES.map(len).into_iter().filter(|it| it.len * size < 100_000));
        }
        rng.shuffle(&mut recipes);
        check(&builder().cores(cores).threads(size).unwrap(), rng, &recipes);
    }
}

/// Ranks that keep in step take the short cut for small calls, and fall out of it now and then.
#[test]
fn small_calls_in_a_tight_loop() {
    for size in [2, 3] {
        on_each(&builder().cores(size).threads(size).unwrap(), |group| {
            let (rng, rank) = (&mut Rng::with_seed(seed()), group.rank());
            for round in 0..1500 / size.pow(2) {
                let (len, root) = ([1, 4, 9, 512, 513, 2000][rng.usize(..6)], rng.usize(..size));
                let value = |rank: usize, at: usize| (round << 18 | rank << 14 | at) as u32;
                let of = |rank, range: Range<usize>| range.map(move |at| value(rank, at));
                let sums = |range: Range<usize>| {
                    range.map(|at| (0..size).map(|rank| value(rank, at)).sum::<u32>())
                };
                let (own, input) =
                    (rank * len..(rank + 1) * len, of(rank, 0..size * len).collect::<Vec<_>>());
                let [mut swapped, mut scattered, mut gathered, mut copied, mut reduced] =
                    [(); 5].map(|()| input.clone());

                group.all_to_all(&mut swapped, Even).unwrap();
                group.reduce_scatter(&mut scattered, Op::Sum, Even).unwrap();
                group.all_gather(&mut gathered, Even).unwrap();
                group.broadcast(&mut copied, root).unwrap();
                group.reduce(&mut reduced, Op::Sum, root).unwrap();

                assert!(swapped.into_iter().eq((0..size).flat_map(|from| of(from, own.clone()))));
                assert!(scattered[own.clone()].iter().copied().eq(sums(own)));
                assert!(gathered.into_iter().eq((0..size * len).map(|at| value(at / len, at))));
                assert!(copied.into_iter().eq(of(root, 0..size * len)));
                assert!(
                    reduced == if rank == root { sums(0..size * len).collect() } else { input }
                );
            }
        });
    }
}

#[test]
fn ranks_with_unlike_pools_agree_on_the_slices() {
    let rng = &mut Rng::with_seed(seed());
    let job = format!("allfold-test-pools-{}", std::process::id());
    let groups = in_threads(3, |rank| {
        let pool = [0, TINY_POOL, 8 * KIB * KIB][rank];
        builder().job(&job).rank(rank).size(3).staging_bytes(pool).build().unwrap()
    });
    let recipes =
        COLLECTIVES.repeat(4).into_iter().map(|kind| recipe_near_size(rng, 3, kind, 200 * KIB, 1));
    let recipes: Vec<_> = recipes.collect();
    check(&groups, rng, &recipes);
}

#[test]
fn every_type_with_every_op() {
    let rng = &mut Rng::with_seed(seed());
    for size in 1..=9 {
        let mut recipes = Vec::new();
        for element in &TYPES {
            for op in OPS.into_iter().filter(|&op| (element.supports)(op)) {
                let collective = COLLECTIVES[rng.usize(..3)];
                let recipe = Recipe::random(rng, size, collective);
                recipes.push(Recipe { element, op, len: rng.usize(100..700), ..recipe });
            }
        }
        check(&world(size), rng, &recipes);
    }
}

#[test]
fn no_element_one_and_a_few_with_every_root() {
    let rng = &mut Rng::with_seed(seed());
    for size in 1..=9 {
        let mut recipes = Vec::new();
        for collective in COLLECTIVES {
            for root in 0..size {
                for len in [0, 1, rng.usize(2..40)] {
                    recipes.push(Recipe { root, len, ..Recipe::random(rng, size, collective) });
                }
            }
        }
        rng.shuffle(&mut recipes);
        check(&world(size), rng, &recipes);
    }
}

#[test]
fn subgroups_fold_in_their_own_rank_order() {
    let rng = &mut Rng::with_seed(seed());
    let (parents, ranks) = (world(6), [4, 1, 5, 0, 2]);
    let groups =
        in_threads(ranks.len(), |rank| parents[ranks[rank]].subgroup("shuffled", &ranks).unwrap());
    let mut recipes = Vec::new();
    for bytes in [100, 10 * KIB, 100 * KIB] {
        recipes
            .extend(COLLECTIVES.map(|collective| recipe_near_size(rng, 5, collective, bytes, 1)));
    }
    check(&groups, rng, &recipes);
}

#[test]
fn bf16_rounds_once() {
    on_each(&world(8), |group| {
        for (large, len) in [(0, 1), (3, 1000), (7, 50_000)] {
            let own = if group.rank() == large { 256.0 } else { 1.0 };
            let mut data = vec![bf16::from_f32(own); len];
            group.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|sum| sum.to_f32() == 264.0), "{:?}", data[0]);
        }
    });
}

#[test]
fn averages_of_half_floats_do_not_overflow() {
    on_each(&world(4), |group| {
        let (mut half, mut brain) = ([f16::MAX], [bf16::MAX]);
        group.all_reduce(&mut half, Op::Avg).unwrap();
        group.all_reduce(&mut brain, Op::Avg).unwrap();
        assert_eq!((half, brain), ([f16::MAX], [bf16::MAX]));
    });
}

#[test]
fn a_thread_that_flushes_to_zero_gets_the_same_bits() {
    use std::hint::black_box;

    fn flush_to_zero() {
        // SAFETY: this sets the defined bits FTZ and DAZ on top of the default mode.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("ldmxcsr [{}]", in(reg) &0x9fc0_u32);
        }
        // SAFETY: this sets the defined bit FZ on top of the default mode.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("msr fpcr, {}", in(reg) 1_u64 << 24);
        }
    }

    on_each(&world(3), |group| {
        let flushes = group.rank() == 1;
        if flushes {
            flush_to_zero();
        }
        for len in [1, 1000, 100_000] {
            for (op, bits) in [(Op::Sum, 12), (Op::Avg, 4), (Op::Max, 6), (Op::PremulSum(0.5), 6)] {
                let mut data = vec![f32::from_bits(2 + 2 * group.rank() as u32); len];
                group.all_reduce(&mut data, op).unwrap();
                assert!(data.iter().all(|value| value.to_bits() == bits), "{op} of {len}");
            }
        }
        let tiny = f32::from_bits(1);
        let sum = black_box(black_box(tiny) + black_box(tiny));
        assert_eq!(sum.to_bits() == 0, flushes, "the thread's own mode has changed");
    });
}
