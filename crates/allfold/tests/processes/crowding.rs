//! More ranks than cores.

use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::ClockId;

use crate::harness::{Job, cases, run_alone};
use crate::system::clock;
use crate::traffic::{self, Mix};

fn keep_cores(count: usize) {
    let (allowed, mut kept) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    cores.take(count).for_each(|core| kept.set(core));
    sched_setaffinity(None, &kept).unwrap();
}

/// A rank that held on to its core would spin for all of `ALLFOLD_SPIN`, 200 µs, in most calls.
#[test]
fn five_ranks_give_up_their_cores_while_they_wait() {
    run_alone();
    for cores in cases([1, 2]) {
        let mut ranks = Job::of(5).start(|me| {
            keep_cores(cores);
            let world = me.join();
            let burn = |salt| {
                let before = clock(ClockId::ThreadCPUTime);
                traffic::all_reduce(&world, salt, 2).unwrap();
                clock(ClockId::ThreadCPUTime) - before
            };
            me.tell((0..300).map(burn).collect::<Vec<_>>());
            Mix::new(&world, 10).run(40).unwrap();
        });
        let mut burnt: Vec<_> =
            ranks.all().flat_map(|rank| ranks.hear::<Vec<Duration>>(rank)).collect();
        ranks.finish();
        burnt.sort_unstable();
        let median = burnt[burnt.len() / 2];
        println!("5 ranks on {cores} of the cores: a call burns {median:.1?} of CPU time");
        assert!(median < Duration::from_micros(150));
    }
}
