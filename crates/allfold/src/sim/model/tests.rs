//! The model against closed forms, and our plans against the model's baselines and floors.

use std::sync::Arc;

use super::allfold::{self, STEADY_BYTES, all_reduce_time, extrapolate};
use super::table::{Times, markdown};
use super::tree::DoubleTree;
use super::wire::{LATENCY, SENDER_TIME, time_inside_host, time_on_link};
use super::{RANKS_A_HOST, ring};
use crate::Op;
use crate::element::DType;
use crate::plan::Collective::*;
use crate::plan::hosts::HostMap;
use crate::sim::case::Case;
use crate::sim::{STAGING_BYTES, layout};

const MIB: usize = 1 << 20;

/// How much slower than the better baseline we may be.
const MOST_RATIO: f64 = 1.1;

#[track_caller]
fn assert_just_above(time: u64, floor: u64, percent: u64) {
    assert!((floor..=floor + floor * percent / 100).contains(&time), "{time} against {floor}");
}

#[test]
fn the_ring_matches_its_closed_forms() {
    for hosts in [2, 5, 32] {
        let (steps, chunk) = (2 * (hosts as u64 - 1), 4096);
        let unsliced = steps * (SENDER_TIME + LATENCY + time_on_link(chunk));
        assert_eq!(ring::time(hosts, hosts * chunk, 1), unsliced + 2 * time_inside_host(chunk));
        assert_just_above(
            ring::best_time(hosts, hosts * 8 * MIB),
            steps * time_on_link(8 * MIB),
            2,
        );
    }
}

#[test]
fn the_double_tree_matches_its_closed_forms() {
    for hosts in [4usize, 16] {
        let (tree, hops) = (DoubleTree::new(hosts), 2 * u64::from(hosts.ilog2()));
        let [short, long] = tree.best_times(&[8, 16 * MIB])[..] else { unreachable!() };
        assert_just_above(short, hops * (SENDER_TIME + LATENCY), 10);
        assert_just_above(long, 2 * time_on_link(16 * MIB), 5);
    }
}

#[test]
fn a_long_call_keeps_its_steady_rate() {
    for hosts in [2, 17] {
        let steady = STEADY_BYTES.map(|bytes| all_reduce_time(hosts, bytes));
        let ratio =
            extrapolate(steady, 128 * MIB) as f64 / all_reduce_time(hosts, 128 * MIB) as f64;
        println!("{hosts} hosts: extrapolated over simulated is {ratio:.4}");
        assert!((ratio - 1.0).abs() < 0.01);
    }
}

#[test]
fn all_reduce_keeps_up_with_the_baselines() {
    let sizes = [1 << 10, 32 << 10, 256 << 10, MIB, 4 * MIB];
    for hosts in [2, 3, 17, 32] {
        for (bytes, times) in sizes.iter().zip(Times::of(hosts, &sizes)) {
            assert!(times.ratio() <= MOST_RATIO, "{hosts} hosts, {bytes} bytes: {}", times.ratio());
        }
    }
}

#[test]
#[ignore = "takes minutes"]
fn print_the_table() {
    let sizes: Vec<usize> = (10..=30).map(|power| 1 << power).collect();
    let hosts = [2, 3, 4, 8, 9, 16, 17, 25, 32, 64, 65, 100, 128, 129, 256, 512];
    let columns = hosts.map(|hosts| (hosts, Times::of(hosts, &sizes)));
    println!("{}\n", markdown(&sizes, &columns.each_ref(), |it| format!("{:.2}", it.ratio())));
    let some: Vec<_> = columns.iter().filter(|column| [2, 32, 512].contains(&column.0)).collect();
    println!("{}", markdown(&sizes, &some, Times::in_microseconds));
    assert!(columns.iter().flat_map(|column| &column.1).all(|times| times.ratio() <= MOST_RATIO));
}

/// Up to 16 hosts, a host sends or receives no byte of data twice. Beyond, blocks go by way of the
/// tree's owners, which share the work evenly only over many slices.
#[test]
fn gathers_scatters_and_broadcasts_cross_each_uplink_once() {
    for (hosts, ranks_each) in [(2, 8), (5, 3), (16, 2), (17, 2), (32, 2)] {
        let map = layout::regular(hosts, ranks_each);
        let (block, all) = (128 << 10, map.size() * (128 << 10));
        for collective in [AllGather, ReduceScatter, Broadcast] {
            let (len, floor) = match collective {
                Broadcast => (all, all),
                _ => (block, all - all / hosts),
            };
            let usage = allfold::run(&map, &Case::new(collective, DType::U8, len));
            let most = usage.sent_bytes.into_iter().chain(usage.received_bytes).max().unwrap();
            let excess = most as f64 / floor as f64 - 1.0;
            println!("{collective:?} on {hosts} x {ranks_each}: {:.1}% more", 100.0 * excess);
            // A broadcast's owners take turns, and the last round may not be full.
            let allowed = match (hosts > 16, collective) {
                (true, _) => 0.25,
                (false, Broadcast) => 0.01,
                (false, _) => 0.0,
            };
            assert!((0.0..=allowed).contains(&excess));
            assert!(usage.time < time_on_link(all) * 5 / 3, "it is far from the wire's speed");
        }
    }
}

#[test]
fn a_reduce_between_two_hosts_crosses_once() {
    for ranks_each in [1, 2, 8] {
        let (map, bytes) = (layout::regular(2, ranks_each), 4 * MIB);
        let usage = allfold::run(&map, &Case::new(Reduce, DType::U8, bytes));
        assert_eq!(usage.sent_bytes.iter().sum::<usize>(), bytes);
    }
}

#[test]
fn a_reductions_scratch_is_bounded_by_the_staging() {
    let with_a_lone_rank = |hosts: usize| {
        let ranks = 0..(hosts - 1) * RANKS_A_HOST + 1;
        Arc::new(HostMap::new(ranks.map(|rank| rank / RANKS_A_HOST)))
    };
    let maps = [layout::regular(2, 2), layout::regular(32, 1), with_a_lone_rank(2)];
    for map in maps.into_iter().chain([with_a_lone_rank(18)]) {
        let sums = [AllReduce, Reduce, ReduceScatter].map(|collective| (collective, Op::Sum));
        let others =
            [(Reduce, Op::Avg), (Reduce, Op::Product), (ReduceScatter, Op::PremulSum(1.0))];
        for (collective, op) in sums.into_iter().chain(others) {
            for dtype in [DType::BF16, DType::F16] {
                let len = 2 * MIB / if collective.has_blocks() { map.size() } else { 1 };
                let usage = allfold::run(&map, &Case { op, ..Case::new(collective, dtype, len) });
                let (ranks, hosts, bytes) = (map.size(), map.hosts(), usage.scratch_bytes);
                let kib = bytes >> 10;
                println!("{collective:?}, {dtype} {op}, {ranks} ranks on {hosts} hosts: {kib} KiB");
                assert!(bytes <= STAGING_BYTES);
            }
        }
    }
}

#[test]
fn the_range_of_half_floats_costs_few_bytes() {
    use DType::{BF16, F16};
    let sent = |ranks_each, dtype, op| {
        let case = Case { op, ..Case::new(ReduceScatter, dtype, MIB) };
        allfold::run(&layout::regular(4, ranks_each), &case).sent_bytes[0]
    };
    // The bits that cross for each element, where hosts have one rank and where they have two.
    let rows = [
        (BF16, Op::Sum, [16, 16]),
        (BF16, Op::Avg, [16, 17]),
        (BF16, Op::Product, [16, 17]),
        (BF16, Op::PremulSum(1.0), [17, 17]),
        (F16, Op::Sum, [16, 17]),
        (F16, Op::Avg, [16, 17]),
        (F16, Op::Product, [16, 32]),
        (F16, Op::PremulSum(1.0), [32, 32]),
    ];
    for (dtype, op, bits) in rows {
        for (ranks_each, bits) in (1..).zip(bits) {
            let elements = 3 * ranks_each * MIB;
            assert_eq!(8 * sent(ranks_each, dtype, op), bits * elements, "{dtype} {op}");
        }
    }
}
