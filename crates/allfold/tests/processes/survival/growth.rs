//! Processes that join a running group.

use allfold::{ErrorKind, Group};

use super::Trainer;
use crate::harness::{Job, Me, Ranks, STORE_PORT, cases, eventually, sleep_ms};
use crate::network::{ipv4_of, is_unavailable};
use crate::system::{socket_rows, sockets};

/// Tells of its rank and its state each time that the group reaches the next of these sizes.
fn train_through(me: &Me, group: Group, sizes: &[usize]) {
    let mut trainer = Trainer::new(group);
    for &size in sizes {
        trainer.step().unwrap();
        while trainer.group.size() != size {
            trainer.grow().unwrap();
            trainer.step().unwrap();
        }
        me.tell((trainer.group.rank(), trainer.state));
    }
    me.hold();
}

/// These processes have to report one state, and the ranks from 0 up. Returns the number of steps.
#[track_caller]
fn hear_one_state(ranks: &mut Ranks, order: &[usize]) -> u64 {
    let reports: Vec<(usize, [u64; 2])> = order.iter().map(|&it| ranks.hear(it)).collect();
    let state = reports[0].1;
    assert_eq!(reports, (0..order.len()).map(|rank| (rank, state)).collect::<Vec<_>>());
    state[0]
}

fn is_newcomer() -> bool {
    std::env::var_os("ALLFOLD_JOIN").is_some()
}

#[test]
fn rank_0_is_replaced_and_one_host_opens_no_port() {
    let mut ranks = Job::here(3).start(|me| {
        let group = me.join();
        if is_newcomer() {
            assert_eq!(group.former_ranks(), [Some(0), Some(1), None]);
        }
        train_through(me, group, if is_newcomer() { &[3] } else { &[3, 2, 3] });
    });
    hear_one_state(&mut ranks, &[0, 1, 2]);
    ranks.kill(0);
    hear_one_state(&mut ranks, &[1, 2]);
    ranks.replace(0);
    assert!(hear_one_state(&mut ranks, &[1, 2, 0]) > 2, "the steps before the join were lost");
    for inodes in ranks.all().map(|rank| sockets(ranks.pid(rank))) {
        assert_eq!(["tcp", "tcp6"].map(|table| socket_rows(table, &inodes).len()), [0, 0]);
    }
}

#[test]
fn a_new_host_joins_after_the_stores_host_was_lost_and_only_with_the_secret() {
    if is_unavailable() {
        return;
    }
    let mut job = Job::across(&[0, 1, 2, 3, 3]).env("WORLD_SIZE", "3");
    for rank in [3, 4] {
        let address = format!("{}:{STORE_PORT}", ipv4_of(2));
        job = job.env_of(rank, "RANK", "0").env_of(rank, "ALLFOLD_STORE", &address);
    }
    let mut ranks = job.env_of(4, "ALLFOLD_SECRET", "another").start(|me| {
        if me.rank < 3 {
            return train_through(me, me.join(), &[3, 2, 3]);
        }
        me.hold();
        match me.rank {
            3 => train_through(me, Group::builder().join().unwrap(), &[3]),
            _ => _ = me.report(Group::builder().join()),
        }
    });
    hear_one_state(&mut ranks, &[0, 1, 2]);
    ranks.kill(0);
    hear_one_state(&mut ranks, &[1, 2]);
    ranks.release([4]);
    ranks.expect([4], ErrorKind::Invalid, &[], &["joining group", "ALLFOLD_SECRET"]);
    ranks.release([3]);
    hear_one_state(&mut ranks, &[1, 2, 3]);
}

#[test]
fn a_newcomer_from_another_launch_needs_only_the_address_and_the_secret() {
    if is_unavailable() {
        return;
    }
    // With no secret there is no port, so the newcomer on the group's host needs the Unix socket.
    let here = Job::across(&[0, 0, 0]).env("ALLFOLD_SECRET", "");
    let here = here.env("ALLFOLD_STORE", &format!("localhost:{STORE_PORT}"));
    for job in cases([here, Job::across(&[0, 0, 1])]) {
        let job = job.env("WORLD_SIZE", "2").env("SLURM_JOB_ID", "7");
        let job = job.env_of(2, "RANK", "0").env_of(2, "ALLFOLD_JOIN", "1");
        let job = job.env_of(2, "SLURM_JOB_ID", "8");
        let mut ranks = job.start(|me| train_through(me, me.join(), &[3]));
        hear_one_state(&mut ranks, &[0, 1, 2]);
    }
}

#[test]
fn a_job_on_one_host_grows_to_two() {
    if is_unavailable() {
        return;
    }
    let job = Job::across(&[0, 0, 1, 0, 1]).env("WORLD_SIZE", "2");
    let job =
        (2..5).fold(job, |job, it| job.env_of(it, "RANK", "0").env_of(it, "ALLFOLD_JOIN", "1"));
    let mut ranks = job.start(|me| {
        if is_newcomer() {
            me.hold();
        }
        train_through(me, me.join(), if is_newcomer() { &[5] } else { &[2, 5] });
    });
    hear_one_state(&mut ranks, &[0, 1]);
    ranks.release(2..5);
    let reports = [0, 1, 2, 3, 4].map(|rank| ranks.hear::<(usize, [u64; 2])>(rank));
    assert!(reports.iter().all(|report| report.1 == reports[0].1), "{reports:?}");
}

#[test]
fn a_newcomer_that_dies_while_it_waits_to_join_does_not_disturb_the_group() {
    for is_killed in cases([true, false]) {
        let job = Job::here(3).env("WORLD_SIZE", "2").env_of(2, "RANK", "0");
        let mut ranks = job.start(|me| {
            if me.rank == 2 {
                me.pause();
                return drop(Group::builder().join());
            }
            let world = me.join();
            assert!(world.grow().unwrap().is_none());
            me.pause();
            assert!(world.grow().unwrap().is_none());
            world.barrier().unwrap();
        });
        ranks.meet();
        let before = sockets(ranks.pid(0)).len();
        ranks.release([2]);
        eventually("it has connected to the join listener", || {
            sockets(ranks.pid(0)).len() > before
        });
        sleep_ms(50);
        if is_killed {
            ranks.kill(2);
            ranks.await_exit(2);
        } else {
            ranks.stop(2);
        }
        ranks.release([0, 1]);
        ranks.finish_only([0, 1]);
    }
}

#[test]
fn a_newcomer_that_nobody_lets_in_says_why() {
    let job = Job::here(1).env("ALLFOLD_JOIN", "1").env("ALLFOLD_TIMEOUT", "100ms");
    let mut ranks = job.start(|me| _ = me.report(Group::from_env()));
    ranks.expect([0], ErrorKind::TimedOut, &[], &["no member on this host has called `grow`"]);
}

#[test]
fn a_newcomer_hears_of_a_member_that_has_no_descriptor_for_it() {
    let job = Job::here(3).env("WORLD_SIZE", "2").env_of(2, "RANK", "0");
    let mut ranks = job.start(|me| {
        if me.rank == 2 {
            return drop(me.report(Group::builder().join()));
        }
        let world = me.join();
        // Rank 0 has the join listener.
        let open = || (me.rank == 1).then(|| std::fs::File::open("/dev/null").ok()).flatten();
        let _all_descriptors: Vec<_> = std::iter::from_fn(open).collect();
        while world.grow().unwrap().is_none() {
            sleep_ms(10);
        }
    });
    let phrases = [&ranks.process_of(1), "Too many open files"];
    ranks.expect([2], ErrorKind::Invalid, &[], &phrases);
}
