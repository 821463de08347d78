//! Jobs near and past the limits that Linux sets an ordinary user.

use std::fs::File;

use allfold::{ErrorKind, Group, Op};
use rustix::process::Resource;

use crate::harness::{Failure, Job, Ranks, cases, eventually, run_alone};
use crate::system::{self, limit};
use crate::traffic::{self, LENGTHS};

/// Their greetings have 24 times as many descriptors as the user may have in flight.
#[test]
fn a_group_of_128_forms_within_1024_descriptors() {
    run_alone();
    let mut ranks = Job::here(128).overcrowded().start(|me| {
        me.pause();
        traffic::all_reduce(&me.join(), 0, 100).unwrap();
        me.tell(());
    });
    ranks.meet();
    ranks.release(ranks.all());
    ranks.meet();
    ranks.finish();
}

#[test]
fn a_frozen_rank_does_not_use_up_the_descriptors_in_flight() {
    let mut ranks = Job::here(12).env("ALLFOLD_HEARTBEAT_TIMEOUT", "2s").start(|me| {
        let world = me.join();
        me.pause();
        if me.rank == 11 {
            return drop(me.report(world.shrink()));
        }
        let _kept: Vec<_> = (0..120).map(|_| world.alloc::<u8>(1).unwrap()).collect();
        // Nor may buffers that are gone hold a descriptor each.
        if me.rank == 0 {
            (0..1100).for_each(|_| drop(world.alloc::<u8>(1).unwrap()));
        }
        me.report(world.barrier());
        let rest = world.shrink().unwrap();
        assert_eq!(rest.size(), 11);
        let shared = rest.alloc::<u32>(LENGTHS[2]).unwrap();
        shared.try_borrow_mut().unwrap().fill(1);
        rest.queue().all_reduce(&shared, &shared, Op::Sum).unwrap().wait().unwrap();
        assert!(shared.try_borrow().unwrap().iter().all(|&sum| sum == 11));
    });
    ranks.meet();
    ranks.stop(11);
    ranks.release(0..12);
    ranks.expect(0..11, ErrorKind::Unreachable, &[11], &[]);
    ranks.finish_only(0..11);
    ranks.resume(11);
    ranks.expect([11], ErrorKind::Excluded, &[11], &[]);
}

#[test]
fn a_rank_may_hold_more_buffers_than_descriptors() {
    Job::here(2).run(|me| {
        let world = me.join();
        let buffers: Vec<_> = (0..1500).map(|_| world.alloc::<u32>(LENGTHS[2]).unwrap()).collect();
        let last = buffers.last().unwrap();
        world.queue().all_reduce(last, last, Op::Sum).unwrap().wait().unwrap();
    });
}

/// Leaves this process `spare` more descriptors, for as long as the files are kept.
fn use_up_descriptors(spare: usize) -> Vec<File> {
    limit(Resource::Nofile, 100);
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - spare);
    files
}

/// The `starved` rank has to report its own trouble, and the others to name it.
#[track_caller]
fn expect_starved(ranks: &mut Ranks, starved: usize, advice: &str) {
    ranks.hear::<Failure>(starved).assert(ErrorKind::System, &[], &[advice]);
    let who = format!("rank {starved} ");
    ranks.expect(ranks.all_but(starved), ErrorKind::Aborted, &[starved], &[&who, advice]);
}

#[test]
fn a_rank_that_runs_out_of_descriptors_while_the_group_forms_is_named() {
    // From too few for an endpoint, to nearly enough for all five peers.
    for (starved, spare) in cases([(2, 4), (2, 10), (2, 13), (5, 17), (5, 22), (0, 12), (0, 18)]) {
        let mut ranks = Job::here(6).start(|me| {
            let _files = (me.rank == starved).then(|| use_up_descriptors(spare));
            me.pause();
            me.report(Group::from_env().and_then(|world| world.barrier()));
        });
        ranks.meet();
        ranks.release(ranks.all());
        expect_starved(&mut ranks, starved, "ulimit -n");
    }
}

#[test]
fn a_rank_that_runs_out_of_address_space_while_the_group_forms_is_named() {
    // Each rank maps the staging pools of all four.
    for pools in cases([0, 2]) {
        let mut ranks = Job::here(4).env("ALLFOLD_STAGING", "1G").start(|me| {
            if me.rank == 2 {
                let used = system::status("VmSize:") as u64 * 1024;
                limit(Resource::As, used + (pools << 30) + (768 << 20));
            }
            me.pause();
            me.report(Group::from_env().and_then(|world| world.barrier()));
        });
        ranks.meet();
        ranks.release(ranks.all());
        expect_starved(&mut ranks, 2, "ulimit -v");
    }
}

#[test]
fn a_rank_with_no_descriptor_for_a_subgroup_is_named_while_it_lives_on() {
    let mut ranks = Job::here(3).start(|me| {
        let world = me.join();
        me.pause();
        let files = (me.rank == 1).then(|| use_up_descriptors(0));
        me.pause();
        me.report(world.subgroup("all", &[0, 1, 2]).and_then(|all| all.barrier()));
        drop(files);
        me.hold();
    });
    for _ in 0..2 {
        ranks.meet();
        ranks.release(ranks.all());
    }
    expect_starved(&mut ranks, 1, "ulimit -n");
}

#[test]
fn a_rank_with_no_descriptor_for_its_tcp_connections_blames_no_peer() {
    for spare in cases([10, 12]) {
        let job = Job::here(6).env("ALLFOLD_LINK", "tcp").env("ALLFOLD_HEARTBEAT_TIMEOUT", "3s");
        let mut ranks = job.start(|me| {
            let _files = (me.rank == 2).then(|| use_up_descriptors(spare));
            me.pause();
            me.report(Group::from_env().and_then(|world| world.barrier()));
        });
        ranks.meet();
        ranks.release(ranks.all());
        ranks.hear::<Failure>(2).assert(ErrorKind::System, &[], &["ulimit -n"]);
        for rank in ranks.all_but(2) {
            let failure: Failure = ranks.hear(rank);
            assert_eq!(failure.ranks, [2], "rank {rank}: {}", failure.text);
        }
    }
}

#[test]
fn a_rank_with_no_descriptor_to_accept_a_peer_with_is_named() {
    let job = Job::here(2).env("ALLFOLD_LINK", "tcp").env("ALLFOLD_HEARTBEAT_TIMEOUT", "3s");
    let mut ranks = job.start(|me| {
        let world = me.join();
        let tcp_sockets = || system::socket_rows("tcp", &system::sockets(std::process::id()));
        eventually("only the listener and control connection remain", || tcp_sockets().len() == 2);
        let _files = (me.rank == 1).then(|| use_up_descriptors(0));
        me.pause();
        // Rank 1 makes no call, so it has no data connection to dial.
        if me.rank == 0 {
            me.report(world.send(&vec![0u8; 16 << 20], 1, 0));
        }
        me.hold();
    });
    ranks.meet();
    ranks.release(0..2);
    ranks.expect([0], ErrorKind::Aborted, &[1], &["ulimit -n"]);
}
