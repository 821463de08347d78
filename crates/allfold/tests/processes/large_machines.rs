//! Many ranks on one host, NUMA nodes, and the ways to copy between cores.

use std::ffi::CString;
use std::fs;
use std::time::Duration;

use allfold::{ErrorKind, Op, bf16};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::harness::{Job, cases, is_rank, say_skipped, sleep_ms};
use crate::system::mount_tmpfs;
use crate::traffic::{self, Mix};

/// Enough for a tree of two levels, with a leaf that is not full.
const RANKS: usize = 18;

fn pin_to(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).unwrap();
}

fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

/// Pins this rank, and has sysfs say that its CPU is in this cache and NUMA node.
fn fake_place(rank: usize, cache: usize, node: usize) {
    let cpus = allowed_cpus();
    let cpu = cpus[rank % cpus.len()];
    pin_to(cpu);
    let folder = format!("/sys/devices/system/cpu/cpu{cpu}");
    mount_tmpfs(&CString::new(&*folder).unwrap(), 0, c"").unwrap();
    fs::create_dir_all(format!("{folder}/node{node}")).unwrap();
    fs::create_dir_all(format!("{folder}/cache/index3")).unwrap();
    fs::write(format!("{folder}/cache/index3/shared_cpu_list"), format!("{cache}-999\n")).unwrap();
}

#[test]
fn the_shape_of_the_machine_changes_no_bit() {
    if !is_rank() && !rustix::process::geteuid().is_root() {
        return say_skipped("only root can fake a topology");
    }
    let mut sums = Vec::new();
    for per_cache in cases([RANKS, 2, 6]) {
        let mut ranks = Job::here(RANKS).privileged().overcrowded().start(|me| {
            fake_place(me.rank, me.rank / per_cache, me.rank / per_cache / 2);
            let (world, mut random) = (me.join(), fastrand::Rng::with_seed(me.rank as u64));
            let input: Vec<_> = (0..1000).map(|_| random.f32() * 1e3 - 500.0).collect();
            // The tree folds the short one, and not the long one.
            let (mut short, mut long) = (input[..200].to_vec(), input);
            world.all_reduce(&mut short, Op::Sum).unwrap();
            world.all_reduce(&mut long, Op::Sum).unwrap();
            assert_eq!(short, long[..200]);
            me.tell(short.iter().map(|sum| sum.to_bits()).collect::<Vec<_>>());
            Mix::new(&world, 3).run(10).unwrap();
        });
        sums.extend(ranks.all().map(|rank| ranks.hear::<Vec<u32>>(rank)));
        ranks.finish();
    }
    assert!(sums.iter().all(|it| *it == sums[0]));
}

/// The fold tree over these values, in the order that the manual promises.
fn fold(values: &[f32]) -> f32 {
    let [_, _, ..] = values else { return values[0] };
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    fold(left) + fold(right)
}

#[test]
fn a_tree_of_three_levels_folds_in_the_promised_order() {
    Job::here(128).overcrowded().run(|me| {
        let (world, mut random) = (me.join(), fastrand::Rng::with_seed(1));
        for len in [1, 8, 9, 256, 257] {
            let column =
                |_| (0..128).map(|_| bf16::from_f32((random.f32() * 20.0).exp())).collect();
            let columns: Vec<Vec<_>> = (0..len).map(column).collect();
            let mut halves: Vec<_> = columns.iter().map(|column| column[me.rank]).collect();
            let mut wide: Vec<_> = halves.iter().map(|half| half.to_f32()).collect();
            world.all_reduce(&mut halves, Op::Sum).unwrap();
            world.all_reduce(&mut wide, Op::Avg).unwrap();
            for (index, column) in columns.iter().enumerate() {
                let sum = fold(&column.iter().map(|half| half.to_f32()).collect::<Vec<_>>());
                assert_eq!((halves[index], wide[index]), (bf16::from_f32(sum), sum / 128.0));
            }
        }
        let mut word = [me.rank as u64];
        world.broadcast(&mut word, 77).unwrap();
        assert_eq!(word, [77]);
    });
}

#[test]
fn a_pinned_ranks_shared_memory_prefers_its_node() {
    if !is_rank() && !fs::exists("/proc/self/numa_maps").unwrap() {
        return say_skipped("this kernel knows no NUMA nodes");
    }
    Job::here(2).run(|me| {
        pin_to(allowed_cpus()[0]);
        let _buffer = me.join().alloc::<u8>(1 << 20).unwrap();
        let maps = fs::read_to_string("/proc/self/numa_maps").unwrap();
        let ours: Vec<_> = maps.lines().filter(|line| line.contains("memfd:allfold")).collect();
        assert!(!ours.is_empty() && ours.iter().all(|line| line.contains(" prefer:")), "{maps}");
    });
}

#[test]
fn among_many_ranks_a_mismatch_names_the_odd_one() {
    for odd in cases([0, RANKS - 1]) {
        let mut ranks = Job::here(RANKS).overcrowded().start(|me| {
            let world = me.join();
            traffic::all_reduce(&world, 0, 2).unwrap();
            me.report(world.all_reduce(&mut vec![1u32; 2 + usize::from(me.rank == odd)], Op::Sum));
        });
        let phrases = ["call #2", "all_reduce(sum, u32 x 3)"];
        ranks.expect(ranks.all(), ErrorKind::Mismatch, &[odd], &phrases);
        ranks.finish();
    }
}

#[test]
fn among_many_ranks_a_late_or_dead_one_is_named_and_not_its_neighbours() {
    for kind in cases([ErrorKind::Late, ErrorKind::Dead]) {
        let mut ranks = Job::here(RANKS).overcrowded().start(|me| {
            let world = me.join();
            me.pause();
            world.set_timeout(Duration::from_secs(if kind == ErrorKind::Late { 1 } else { 60 }));
            me.report(world.barrier());
        });
        ranks.meet();
        let others = ranks.all_but(9);
        ranks.release(others.clone());
        if kind == ErrorKind::Dead {
            ranks.kill(9);
        }
        ranks.expect(others.clone(), kind, &[9], &[]);
        ranks.finish_only(others);
    }
}

/// A rank that waits long reads the cells, while one that comes late uses the tree's result.
#[test]
fn many_ranks_get_the_same_results_however_long_they_wait() {
    Job::here(RANKS).overcrowded().run(|me| {
        let (world, mut random) = (me.join(), fastrand::Rng::with_seed(me.rank as u64));
        for salt in 0..30 {
            sleep_ms(if random.u8(..20) == 0 { random.u64(..40) } else { 0 });
            traffic::all_reduce(&world, salt, [1, 9, 256][salt as usize % 3]).unwrap();
        }
    });
}

#[test]
fn ranks_may_differ_in_their_ways_to_copy() {
    for [first, second] in
        cases([["strings", "hand-back"], ["vectors", "strings"], ["auto", "vectors"]])
    {
        let job = Job::here(2).env("ALLFOLD_CORES", "2");
        job.env_of(0, "ALLFOLD_COPY", first).env_of(1, "ALLFOLD_COPY", second).run(|me| {
            Mix::new(&me.join(), 7).run(60).unwrap();
        });
    }
}
