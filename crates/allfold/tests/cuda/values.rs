//! Every collective gives the bits of the reference, as it does on the host, and changes nothing
//! else.

use std::time::Duration;

use allfold::{Group, Op, Split};
use fastrand::Rng;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::case::{COLLECTIVES, Case, Collective, Memory, Recipe, TYPES};
use crate::harness::Job;
use crate::machine::{Freeze, beside_others, is_double, lacks_double, lacks_driver};
use crate::rank::{KIB, MIB, Rank, builder, on_each, wait_all};
use crate::reference::OPS;
use crate::routes::*;
use crate::support::{read, seed};
use crate::traffic::{assert_from, assert_sum, values};
use crate::transfers::exchange;

/// Bytes of a whole operand: one slice on any route, and several on those with little staging.
const SIZES: [usize; 3] = [40, 20 * KIB, 400 * KIB];

/// Cases run a few at a time, so that calls queue up.
const BATCH: usize = 6;

fn recipe(rng: &mut Rng, size: usize, collective: Collective, bytes: usize) -> Recipe {
    let recipe = Recipe::random(rng, size, collective);
    let blocks = if collective.has_blocks() { size } else { 1 };
    let len = rng.usize(bytes / 2..=bytes).div_ceil(recipe.element.size * blocks);
    Recipe { len, memory: Memory::Device, ..recipe }
}

/// Each collective at each size, and among them a few in host memory, which share slots with them.
pub fn mix(rng: &mut Rng, size: usize, hosts: &'static [usize], sizes: &[usize]) -> Vec<Case> {
    let mut recipes = Vec::new();
    for &bytes in sizes {
        recipes.extend(COLLECTIVES.map(|collective| recipe(rng, size, collective, bytes)));
        let collective = COLLECTIVES[rng.usize(..COLLECTIVES.len())];
        recipes.push(Recipe { memory: Memory::Heap, ..recipe(rng, size, collective, bytes) });
    }
    rng.shuffle(&mut recipes);
    recipes.into_iter().map(|recipe| Case::new(rng, Recipe { hosts, ..recipe })).collect()
}

/// Large enough that each rank folds one shard.
pub fn sharded(rng: &mut Rng, size: usize, hosts: &'static [usize]) -> Vec<Case> {
    let draw = |collective| {
        let recipe = recipe(rng, size, collective, 0);
        let len = (4 * MIB / (size - 1) / recipe.element.size) + rng.usize(1..1000);
        Case::new(rng, Recipe { len, hosts, ..recipe })
    };
    [Collective::AllReduce, Collective::Reduce].map(draw).into()
}

pub fn each_type_and_op(rng: &mut Rng, size: usize, hosts: &'static [usize]) -> Vec<Case> {
    let mut cases = Vec::new();
    for element in &TYPES {
        for op in OPS.into_iter().filter(|&op| (element.supports)(op)) {
            let (collective, len) = (COLLECTIVES[rng.usize(..3)], rng.usize(300..900));
            // The device folds only what is too long for the signature exchange.
            let len = len + 16 * KIB / element.size;
            let recipe = Recipe { element, op, len, hosts, ..recipe(rng, size, collective, 0) };
            cases.push(Case::new(rng, recipe));
        }
    }
    cases
}

/// It goes on past a wrong result, since which cases fail says much about why.
pub fn run(rank: &Rank, cases: &[Case]) {
    let mut faults = Vec::new();
    for batch in cases.chunks(BATCH) {
        let started: Vec<_> = batch.iter().map(|case| case.start(rank)).collect();
        for (finish, case) in started.into_iter().zip(batch) {
            let Err(fault) = finish() else { continue };
            faults.push(match faults.is_empty() {
                true => format!("{fault}\n{case}"),
                false => format!("{fault}: {:?}", case.recipe),
            });
        }
    }
    let (count, shown) = (faults.len(), faults[..faults.len().min(12)].join("\n"));
    let (seed, rank, all) = (seed(), rank.rank(), cases.len());
    assert!(count == 0, "TEST_SEED={seed}, rank {rank}: {count} of {all} cases failed\n{shown}");
}

fn check(groups: &[Group], cases: &[Case]) {
    on_each(groups, |rank| run(rank, cases));
}

#[test]
fn every_collective_on_1_to_9_ranks() {
    let Some(_turn) = beside_others() else { return };
    let rng = &mut Rng::with_seed(seed());
    for size in 1..=9 {
        check(&builder().threads(size).unwrap(), &mix(rng, size, &[], &[200, 50 * KIB]));
    }
}

#[test]
fn reductions_in_shards() {
    let Some(_turn) = beside_others() else { return };
    let rng = &mut Rng::with_seed(seed());
    for size in [3, rng.usize(4..=8), 9] {
        check(&builder().threads(size).unwrap(), &sharded(rng, size, &[]));
    }
}

#[test]
fn every_type_with_every_op() {
    let Some(_turn) = beside_others() else { return };
    let rng = &mut Rng::with_seed(seed());
    for size in [rng.usize(1..=2), rng.usize(3..=9)] {
        check(&builder().threads(size).unwrap(), &each_type_and_op(rng, size, &[]));
    }
    let hosts = &[0, 1, 0, 0, 2, 1];
    check(&builder().threads_on_hosts(hosts).unwrap(), &each_type_and_op(rng, 6, hosts));
}

/// The kernels keep a deeper stack of partial sums for them.
#[test]
fn dozens_of_ranks() {
    if lacks_driver() {
        return;
    }
    SMALL_POOL.job(1).privileged().run(|_| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let rng = &mut Rng::with_seed(seed());
        // Every rank maps every other's staging, which takes a real driver long. And each pair
        // of threads has a dozen descriptors, so 58 of them would come close to a limit of 20,000.
        for size in if is_double() { vec![23, 47] } else { vec![17] } {
            let case = |element| {
                let recipe = recipe(rng, size, Collective::AllReduce, 0);
                Case::new(rng, Recipe { element, op: Op::Sum, len: 5000, ..recipe })
            };
            let cases: Vec<_> = TYPES[1..3].iter().map(case).collect();
            check(&builder().threads(size).unwrap(), &cases);
        }
        if is_double() {
            // A kernel takes 64 sources, so the CPU folds these.
            on_each(&builder().threads(65).unwrap(), |rank| rank.all_reduce(0, 5000).unwrap());
        }
    });
}

#[test]
fn no_element_and_one() {
    let Some(_turn) = beside_others() else { return };
    let rng = &mut Rng::with_seed(seed());
    for hosts in [&[0][..], &[0, 0], &[0, 0, 0, 0, 0], &[0, 1, 0]] {
        let mut cases = Vec::new();
        for (collective, len) in COLLECTIVES.into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
            let recipe = Recipe { len, hosts, ..recipe(rng, hosts.len(), collective, 0) };
            cases.push(Case::new(rng, recipe));
        }
        check(&builder().threads_on_hosts(hosts).unwrap(), &cases);
    }
}

#[test]
fn hosts_with_several_ranks() {
    let Some(_turn) = beside_others() else { return };
    let rng = &mut Rng::with_seed(seed());
    for (hosts, pool) in [(&[0, 0, 1, 1][..], 8 * MIB), (&[5, 2, 5, 7, 5], 0)] {
        let groups = builder().slice_bytes(40_000).staging_bytes(pool).threads_on_hosts(hosts);
        check(&groups.unwrap(), &mix(rng, hosts.len(), hosts, &SIZES));
    }
}

#[test]
fn messages_larger_than_all_the_staging() {
    let Some(_turn) = beside_others() else { return };
    on_each(&builder().threads(2).unwrap(), |rank| {
        rank.all_reduce(1, 70 * MIB / 4 + 3).unwrap();
        if !is_double() {
            rank.all_gather(2, 70 * MIB / 4 + 1).unwrap();
            rank.pass_on(3, 70 * MIB / 4 + 1).unwrap();
        }
    });
}

fn threads_on(route: Route) {
    route.job(1).run(|_| {
        let rng = &mut Rng::with_seed(seed());
        let size = rng.usize(3..=6);
        let mut cases = mix(rng, size, route.hosts(size), &SIZES);
        cases.extend(sharded(rng, size, route.hosts(size)));
        let groups = match route.hosts(size) {
            [] => builder().threads(size),
            hosts => builder().threads_on_hosts(hosts),
        };
        check(&groups.unwrap(), &cases);
    });
}

fn processes_on(route: Route, size: usize) {
    route.job(size).run(|me| {
        let (rank, rng) = (Rank::join(me), &mut Rng::with_seed(seed() + 1));
        run(&rank, &mix(rng, size, route.hosts(size), &SIZES));
        if size > 2 {
            run(&rank, &sharded(rng, size, route.hosts(size)));
        }
        exchange(&rank);
        rank.group.shutdown().unwrap();
    });
}

/// One test for each, so that a route that fails hides no other.
macro_rules! tests {
    ($is_skipped:ident: $($name:ident: $body:expr,)*) => {$(
        #[test]
        fn $name() {
            if !$is_skipped() {
                $body;
            }
        }
    )*};
}

tests! { lacks_driver:
    threads_with_a_small_pool: threads_on(SMALL_POOL),
    threads_through_pinned_memory: threads_on(PINNED),
    threads_with_no_staging: threads_on(NO_STAGING),
    threads_over_tcp: threads_on(TCP),
    two_processes: processes_on(DEVICE, 2),
    two_processes_with_a_small_pool: processes_on(SMALL_POOL, 2),
    two_processes_through_pinned_memory: processes_on(PINNED, 2),
    two_processes_with_no_staging: processes_on(NO_STAGING, 2),
    two_processes_over_tcp: processes_on(TCP, 2),
    five_processes_on_two_hosts: processes_on(HOSTS, 5),
    four_processes: processes_on(DEVICE, 4),
    four_processes_through_pinned_memory: processes_on(PINNED, 4),
}

tests! { lacks_double:
    threads_on_gpus_with_peer_access: threads_on(PEERS),
    threads_on_gpus_without_peer_access: threads_on(NO_PEERS),
    threads_on_a_gpu_that_cannot_share: threads_on(NO_SHARING),
    threads_on_hosts_with_peer_access: threads_on(HOSTS_WITH_PEERS),
    two_processes_on_gpus_with_peer_access: processes_on(PEERS, 2),
    two_processes_on_gpus_without_peer_access: processes_on(NO_PEERS, 2),
    two_processes_on_a_gpu_that_cannot_share: processes_on(NO_SHARING, 2),
}

#[test]
fn ranks_with_unlike_staging_agree() {
    if lacks_driver() {
        return;
    }
    let job = Job::here(4)
        .env_of(1, "ALLFOLD_CUDA_STAGING", "256K")
        .env_of(2, "ALLFOLD_CUDA_STAGING", "0")
        .env_of(3, "ALLFOLD_CUDA_STAGING", "0")
        .env_of(3, "ALLFOLD_STAGING", "0");
    job.run(|me| {
        let rank = Rank::join(me);
        run(&rank, &mix(&mut Rng::with_seed(seed()), 4, &[], &SIZES));
        exchange(&rank);
    });
}

/// The first host has a rank without a device pool, and the last has one whose slots don't fit.
#[test]
fn hosts_with_unlike_staging_agree() {
    if lacks_driver() {
        return;
    }
    const ROUTE: Route = Route(&[("ALLFOLD_SLICE", "100K")], &[0, 1, 2, 0, 1, 2]);
    let job = ROUTE.job(6).env_of(3, "ALLFOLD_CUDA_STAGING", "0");
    job.env_of(2, "ALLFOLD_CUDA_STAGING", "128K").run(|me| {
        run(&Rank::join(me), &mix(&mut Rng::with_seed(seed()), 6, ROUTE.1, &SIZES[2..]));
    });
}

#[test]
fn many_queued_calls_reuse_a_buffer() {
    let Some(_turn) = beside_others() else { return };
    const BLOCK: usize = 10_001;
    for hosts in [[0, 0, 0], [0, 1, 0]] {
        on_each(&builder().threads_on_hosts(&hosts).unwrap(), |rank| {
            let (data, queue) = (rank.values(0, 3 * BLOCK).unwrap(), rank.queue());
            let own = data.slice(rank.rank() * BLOCK..(rank.rank() + 1) * BLOCK).unwrap();
            for round in 0..15 {
                queue.all_reduce(&data, &data, Op::Sum).unwrap();
                queue.reduce_scatter(&data, &own, Op::Sum, Split::Even).unwrap();
                queue.all_gather(&own, &data, Split::Even).unwrap();
                queue.reduce(&data, &data, Op::Sum, round % 3).unwrap();
                queue.broadcast(&data, &data, round % 3).unwrap();
            }
            rank.stream.synchronize().unwrap();
            // The first sum gives six times rank 0's values, and each later one triples them.
            let factor = 3u32.wrapping_pow(3 * 15).wrapping_mul(2);
            let expected = values(0, 0, 3 * BLOCK).into_iter().map(|x| x.wrapping_mul(factor));
            assert!(read(&data).into_iter().eq(expected), "on hosts {hosts:?}");
        });
    }
}

/// Rank 0's device wakes with both stages queued, and either stream may then be the quicker.
#[test]
fn a_fold_in_place_does_not_overtake_the_publishing_of_its_input() {
    if lacks_double() {
        return;
    }
    DEVICE.job(2).run(|me| {
        let rank = Rank::join(me);
        for salt in 0..50 {
            let data = rank.values(salt, 100).unwrap();
            let freeze = (me.rank == 0).then(Freeze::begin);
            let work = rank.group.queue().all_reduce(&data, &data, Op::Sum).unwrap();
            let _ = work.wait_timeout(Duration::from_millis(3));
            drop(freeze);
            work.wait().unwrap();
            assert_sum(&read(&data), 2, salt);
        }
    });
}

#[test]
fn groups_that_exhaust_the_pools_all_finish() {
    if lacks_driver() {
        return;
    }
    const LEN: usize = 60_001;
    SMALL_POOL.job(2).env("ALLFOLD_STAGING", "256K").run(|me| {
        let world = Rank::join(me);
        let subgroup = |_| Rank::new(world.group.subgroup("one of many", &[0, 1]).unwrap());
        let mut ranks: Vec<_> = (0..8u32).zip((0..8).map(subgroup)).collect();
        // Each rank then gives its pools to groups that the other has none for.
        if me.rank == 1 {
            ranks.reverse();
        }
        for _ in 0..2 {
            let start = |(salt, rank): &(u32, Rank)| {
                let [sum, copy] = [(); 2].map(|()| rank.values(*salt, LEN).unwrap());
                let summed = rank.queue().all_reduce(&sum, &sum, Op::Sum).unwrap();
                let copied = rank.queue().broadcast(&copy, &copy, 1).unwrap();
                (*salt, sum, copy, [summed, copied])
            };
            for (salt, sum, copy, works) in ranks.iter().map(start).collect::<Vec<_>>() {
                wait_all(&works);
                assert_sum(&read(&sum), 2, salt);
                assert_from(&read(&copy), 1, salt);
            }
        }
    });
}
