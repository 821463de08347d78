//! Ranks that are killed, and ranks that exit with their data still on its way.

use std::time::Duration;

use allfold::ErrorKind;

use super::{LAYOUTS, THREE_BY_ONE, TWO_BY_ONE, TWO_BY_TWO, UNEQUAL, ranks_on};
use crate::harness::{Job, Ranks, cases, eventually, run_alone};
use crate::network::{UPLINK, is_unavailable};
use crate::system::{exit_at_once, fork, monotonic};
use crate::traffic::{self, Mix, assert_from, values};

/// Only a neighbour can see that a process has ended.
fn verdict_on(layout: &[usize], victim: usize) -> ErrorKind {
    match ranks_on(layout, layout[victim]).len() {
        1 => ErrorKind::Unreachable,
        _ => ErrorKind::Dead,
    }
}

/// Returns how long the last survivor took.
#[track_caller]
fn kill_and_expect_it_named(mut ranks: Ranks, layout: &[usize], victim: usize) -> Duration {
    let (killed_at, survivors) = (monotonic(), ranks.all_but(victim));
    ranks.kill(victim);
    let name = format!("rank {victim} (host host{}, {}", layout[victim], ranks.process_of(victim));
    let failures = ranks.expect(survivors.clone(), verdict_on(layout, victim), &[victim], &[&name]);
    ranks.finish_only(survivors);
    assert_eq!(ranks.await_exit(victim), None, "the victim had failed by itself");
    let slowest = failures.iter().map(|failure| failure.at - killed_at).max().unwrap();
    assert!(slowest < Duration::from_secs(1), "rank {victim} of {layout:?} took {slowest:?}");
    slowest
}

#[test]
fn a_killed_rank_gets_one_verdict_everywhere_within_1_s() {
    if is_unavailable() {
        return;
    }
    run_alone();
    let victims = LAYOUTS.into_iter().flat_map(|all| (0..all.len()).map(move |rank| (all, rank)));
    let mut worst = Duration::ZERO;
    for (layout, victim) in cases(victims) {
        let mut ranks = Job::across(layout).start(|me| {
            let world = me.join();
            let mut mix = Mix::new(&world, victim as u64);
            me.tell(());
            me.report_verdict(&world, mix.run(usize::MAX));
        });
        ranks.meet();
        std::thread::sleep(Duration::from_micros(fastrand::u64(..40_000)));
        worst = worst.max(kill_and_expect_it_named(ranks, layout, victim));
    }
    println!("from SIGKILL to the last survivor's error: at worst {worst:.1?}");
}

#[test]
fn a_forked_child_does_not_hide_a_kill() {
    if is_unavailable() {
        return;
    }
    run_alone();
    for (layout, victim) in cases([(UNEQUAL, 0), (THREE_BY_ONE, 2), (TWO_BY_TWO, 3)]) {
        let mut ranks = Job::across(layout).start(|me| {
            let world = me.join();
            // The child inherits the connections that these calls open.
            let mut mix = Mix::new(&world, 12);
            mix.run(20).unwrap();
            if me.rank == victim {
                fork(|| me.hold());
            }
            me.tell(());
            me.report_verdict(&world, mix.run(usize::MAX));
        });
        ranks.meet();
        kill_and_expect_it_named(ranks, layout, victim);
    }
}

#[test]
fn a_kill_is_named_in_time_while_a_slow_link_is_full() {
    if is_unavailable() {
        return;
    }
    run_alone();
    for (layout, victim) in cases([(TWO_BY_ONE, 1), (TWO_BY_TWO, 2)]) {
        let job = Job::across(layout).with_network(|network| network.slow_down("10mbit"));
        let mut ranks = job.start(|me| {
            let world = me.join();
            me.tell(());
            me.report_verdict(&world, traffic::all_reduce(&world, 0, 4 << 20));
        });
        ranks.meet();
        let sent = || ranks.network().hosts[1].traffic(UPLINK)[1];
        eventually("the data flows", || sent() > 300_000);
        kill_and_expect_it_named(ranks, layout, victim);
    }
}

#[test]
fn a_root_may_broadcast_over_a_slow_link_and_exit_at_once() {
    if is_unavailable() {
        return;
    }
    let large = [(TWO_BY_TWO, 0), (TWO_BY_TWO, 3), (THREE_BY_ONE, 1)].map(|job| (job, 2 << 20));
    let small = [((TWO_BY_TWO, 2), 2), ((UNEQUAL, 0), 2), ((THREE_BY_ONE, 2), 2_000)];
    for ((layout, root), len) in cases(large.into_iter().chain(small)) {
        Job::across(layout).with_network(|network| network.slow_down("100mbit")).run(|me| {
            let (world, mut data) = (me.join(), values(me.rank, 1, len));
            world.broadcast(&mut data, root).unwrap();
            if me.rank == root {
                exit_at_once(0);
            }
            assert_from(&data, root, 1);
            world.shutdown().unwrap();
        });
    }
}

#[test]
fn a_rank_may_send_over_a_slow_link_and_exit_at_once() {
    if is_unavailable() {
        return;
    }
    // The last of these small messages is still queued when the sender has gone.
    const MESSAGES: u32 = 4;
    let jobs = [(TWO_BY_ONE, 0, 1), (TWO_BY_ONE, 1, 0), (TWO_BY_TWO, 3, 0)];
    let with_and_without = |job| [(job, true), (job, false)];
    for ((layout, sender, receiver), is_answered) in cases(jobs.map(with_and_without).concat()) {
        let job = Job::across(layout).with_network(|network| network.slow_down("1mbit"));
        let ranks = job.start(|me| {
            let (world, mut data) = (me.join(), vec![0; 3_000]);
            if me.rank == sender {
                for salt in 0..MESSAGES {
                    world.send(&values(sender, salt, data.len()), receiver, 0).unwrap();
                }
                exit_at_once(0);
            }
            if me.rank != receiver {
                return me.hold();
            }
            // Bytes that reach a closed socket make its host reset the connection.
            if is_answered {
                world.queue().send(&data.clone().into(), sender, 1).unwrap();
            }
            for salt in 0..MESSAGES {
                world.recv(&mut data, sender, 0).unwrap();
                assert_from(&data, sender, salt);
            }
            let error = world.recv(&mut data, sender, 0).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (verdict_on(layout, sender), &[sender][..]));
        });
        ranks.finish_only([sender, receiver]);
    }
}
