//! Random kills and rejoins during a mix of calls. `TEST_KILLS=1000` makes it the full soak.

use std::fs;
use std::time::Duration;

use super::{Trainer, job_on};
use crate::harness::{Ranks, sleep_ms};
use crate::network::is_unavailable;
use crate::system::{descriptors, shared_mappings};

fn kills(quick: usize) -> usize {
    std::env::var("TEST_KILLS").map_or(quick, |count| count.parse().unwrap())
}

/// Descriptors, shared mappings, threads and KiB of heap: the least of each over some steps.
fn footprint(pid: u32) -> [usize; 4] {
    let look = |_| {
        sleep_ms(10);
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let field = |name| {
            let line = status.lines().find(|line| line.starts_with(name)).unwrap();
            line.split_whitespace().nth(1).unwrap().parse().unwrap()
        };
        [descriptors(pid).len(), shared_mappings(pid).len(), field("Threads"), field("RssAnon")]
    };
    let looks: Vec<_> = (0..30).map(look).collect();
    std::array::from_fn(|index| looks.iter().map(|look| look[index]).min().unwrap())
}

fn sleep_a_little() {
    std::thread::sleep(Duration::from_micros(1 << fastrand::u32(..16)));
}

#[track_caller]
fn kill(ranks: &Ranks, victim: usize) {
    ranks.kill(victim);
    assert_eq!(ranks.await_exit(victim), None, "process {victim} had failed by itself");
}

/// `may_overlap` is for when all deaths are proven. Otherwise two at once could cost the quorum.
fn soak(layout: &[usize], size: usize, kills: usize, may_overlap: bool) {
    // With a fixed threshold, the C library gives large buffers back, and the heap shows leaks.
    let mut ranks = job_on(layout, size).env("MALLOC_MMAP_THRESHOLD_", "65536").start(|me| {
        let mut trainer = Trainer::new(me.join());
        trainer.step().unwrap();
        me.tell(());
        loop {
            trainer.grow().unwrap();
            trainer.step().unwrap();
        }
    });
    ranks.meet();
    // At first any process is killed. Then one is spared, to be measured, and so becomes rank 0.
    let (witness, mut killed, mut before) = (fastrand::usize(..size), 0, None);
    while killed < kills {
        let mut victims =
            if killed < kills / 4 { ranks.all().collect() } else { ranks.all_but(witness) };
        if killed >= kills / 2 {
            before.get_or_insert_with(|| footprint(ranks.pid(witness)));
        }
        fastrand::shuffle(&mut victims);
        victims.truncate(if may_overlap { fastrand::usize(1..=2) } else { 1 });
        // One in four replacements is killed in turn, on its way in.
        if may_overlap && fastrand::u8(..4) == 0 {
            victims.push(victims[0]);
        }
        for &victim in &victims {
            sleep_a_little();
            kill(&ranks, victim);
            ranks.replace(victim);
        }
        killed += victims.len();
        victims.sort_unstable();
        victims.dedup();
        victims.into_iter().for_each(|victim| ranks.hear::<()>(victim));
    }
    let (before, after) = (before.unwrap(), footprint(ranks.pid(witness)));
    println!("descriptors, mappings, threads and KiB of heap: {before:?}, then {after:?}");
    println!("after {} more of {killed} kills", killed - kills / 2);
    let slack = [if may_overlap { 2 } else { 8 }, 2, 2, 1024];
    assert!((0..4).all(|index| after[index] <= before[index] + slack[index]));
    ranks.all().for_each(|rank| kill(&ranks, rank));
}

#[test]
fn on_one_host() {
    soak(&[], 4, kills(40), true);
}

#[test]
fn across_hosts() {
    if !is_unavailable() {
        soak(&[0, 0, 1, 1, 2], 5, kills(16), false);
    }
}
