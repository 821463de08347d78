//! More ranks than cores.

use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::ClockId;

use crate::cgroup::Quota;
use crate::harness::{Job, Me, Ranks, cases, is_rank, run_alone, say_skipped};
use crate::system::clock;
use crate::traffic::{self, Mix};

fn keep_cores(count: usize) {
    let (allowed, mut kept) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    cores.take(count).for_each(|core| kept.set(core));
    sched_setaffinity(None, &kept).unwrap();
}

fn burn(me: &Me) {
    let world = me.join();
    let burn = |salt| {
        let before = clock(ClockId::ThreadCPUTime);
        traffic::all_reduce(&world, salt, 2).unwrap();
        clock(ClockId::ThreadCPUTime) - before
    };
    me.tell((0..300).map(burn).collect::<Vec<_>>());
    Mix::new(&world, 10).run(40).unwrap();
}

/// A rank that held on to its core would spin for all of `ALLFOLD_SPIN`, 200 µs, in most calls.
#[track_caller]
fn assert_little_is_burnt(mut ranks: Ranks, place: &str) {
    let mut burnt: Vec<_> =
        ranks.all().flat_map(|rank| ranks.hear::<Vec<Duration>>(rank)).collect();
    ranks.finish();
    burnt.sort_unstable();
    let median = burnt[burnt.len() / 2];
    println!("5 ranks {place}: a call burns {median:.1?} of CPU time");
    assert!(median < Duration::from_micros(150));
}

#[test]
fn five_ranks_give_up_their_cores_while_they_wait() {
    run_alone();
    for cores in cases([1, 2]) {
        let ranks = Job::of(5).start(|me| {
            keep_cores(cores);
            burn(me);
        });
        assert_little_is_burnt(ranks, &format!("on {cores} of the cores"));
    }
}

#[test]
fn five_ranks_do_not_spin_a_cpu_quota_away() {
    run_alone();
    let quota = match (!is_rank()).then(Quota::of_one_core).transpose() {
        Ok(quota) => quota,
        Err(cause) => return say_skipped(&format!("cannot make a cgroup: {cause}")),
    };
    let ranks = Job::of(5).start(|me| {
        me.hold();
        assert_eq!(std::thread::available_parallelism().unwrap().get(), 1);
        burn(me);
    });
    let quota_admits = |rank| quota.as_ref().unwrap().admit(ranks.pid(rank));
    if let Err(cause) = ranks.all().try_for_each(quota_admits) {
        return say_skipped(&format!("cannot move a process to a cgroup: {cause}"));
    }
    ranks.release(ranks.all());
    assert_little_is_burnt(ranks, "under a quota of one core");
}
