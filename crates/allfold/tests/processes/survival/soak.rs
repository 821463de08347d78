//! Random kills and rejoins during a mix of calls. `TEST_KILLS=1000` makes it the full soak.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Trainer;
use crate::harness::{Job, Me, Ranks, sleep_ms};
use crate::network::is_unavailable;
use crate::system::{descriptors, shared_mappings, status};

fn kills(quick: usize) -> usize {
    std::env::var("TEST_KILLS").map_or(quick, |count| count.parse().unwrap())
}

/// Of a rank that is alone in a fresh group, so that two can be compared almost to the byte.
#[derive(Debug, Serialize, Deserialize)]
struct Footprint {
    descriptors: usize,
    mappings: usize,
    threads: usize,
    heap_bytes: usize,
    /// Without the pages that the C library keeps for later.
    resident_kib: usize,
}

impl Footprint {
    /// Re-forming first flushes what it remembers of its last 64 epochs, whose size varies.
    fn own(trainer: &mut Trainer) -> Self {
        (0..64).for_each(|_| trainer.shrink().unwrap());
        let pid = std::process::id();
        let look = |_| {
            // Old groups go at the watch thread's next tick, and their traces at the next forming.
            trainer.shrink().unwrap();
            sleep_ms(60);
            // SAFETY: both take no pointer, and work under the allocator's locks.
            let (_, books) = unsafe { (libc::malloc_trim(0), libc::mallinfo2()) };
            let (files, mappings) = (descriptors(pid).len(), shared_mappings(pid).len());
            [files, mappings, status("Threads"), books.uordblks + books.hblkhd, status("RssAnon")]
        };
        let looks: Vec<_> = (0..8).map(look).collect();
        let [descriptors, mappings, threads, heap_bytes, resident_kib] =
            std::array::from_fn(|index| looks.iter().map(|look| look[index]).min().unwrap());
        Self { descriptors, mappings, threads, heap_bytes, resident_kib }
    }

    /// All other ranks are killed for it, and then replaced.
    fn of(ranks: &mut Ranks, survivor: usize) -> Self {
        let others = ranks.all_but(survivor);
        ranks.release([survivor]);
        ranks.hear::<()>(survivor);
        others.iter().for_each(|&other| kill(ranks, other));
        ranks.release([survivor]);
        let footprint = ranks.hear(survivor);
        others.iter().for_each(|&other| ranks.replace(other));
        others.iter().for_each(|&other| ranks.hear::<()>(other));
        footprint
    }
}

/// For ever. A release begins the talk of [`Footprint::of`].
fn train(me: &Me) {
    let mut trainer = Trainer::new(me.join());
    trainer.step().unwrap();
    me.tell(());
    loop {
        let release = std::thread::spawn(|| std::io::stdin().read_line(&mut String::new()));
        while !release.is_finished() {
            trainer.grow().unwrap();
            trainer.step().unwrap();
        }
        me.pause();
        trainer.group.confirm_dead(&(1..trainer.group.size()).collect::<Vec<_>>()).unwrap();
        me.tell(Footprint::own(&mut trainer));
        // The mix has sends, which need a second rank.
        while trainer.group.size() == 1 {
            sleep_ms(1);
            trainer.grow().unwrap();
        }
        trainer.step().unwrap();
    }
}

fn sleep_a_little() {
    std::thread::sleep(Duration::from_micros(1 << fastrand::u32(..16)));
}

#[track_caller]
fn kill(ranks: &Ranks, victim: usize) {
    ranks.kill(victim);
    assert_eq!(ranks.await_exit(victim), None, "process {victim} had failed by itself");
}

/// Kills and replaces them in quick succession, and waits until all have taken a step.
fn replace(ranks: &mut Ranks, mut victims: Vec<usize>) -> usize {
    for &victim in &victims {
        sleep_a_little();
        kill(ranks, victim);
        ranks.replace(victim);
    }
    let kills = victims.len();
    victims.sort_unstable();
    victims.dedup();
    victims.into_iter().for_each(|victim| ranks.hear::<()>(victim));
    kills
}

/// One or two of them, but never both ranks of the store's host, which has to keep a join
/// listener open.
fn choose(mut victims: Vec<usize>, on_stores_host: &[usize]) -> Vec<usize> {
    fastrand::shuffle(&mut victims);
    let may_take_two = !victims[..2].iter().all(|victim| on_stores_host.contains(victim));
    victims.truncate(if may_take_two { fastrand::usize(1..=2) } else { 1 });
    // One in four replacements is killed in turn, on its way in.
    victims.extend((fastrand::u8(..4) == 0).then_some(victims[0]));
    victims
}

fn soak(job: Job, on_stores_host: &[usize], kills: usize) {
    // The C library then gives large buffers back, and keeps nothing for each thread.
    let tunables =
        "glibc.malloc.mmap_threshold=65536:glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1";
    let mut ranks = job.env("GLIBC_TUNABLES", tunables).start(train);
    ranks.meet();
    // At first any process is killed. Then one is spared, to be measured, and so becomes rank 0.
    let (survivor, mut killed) = (fastrand::usize(..2), 0);
    let (all, others): (Vec<_>, _) = (ranks.all().collect(), ranks.all_but(survivor));
    while killed < kills / 4 {
        killed += replace(&mut ranks, choose(all.clone(), on_stores_host));
    }
    others.iter().for_each(|&other| killed += replace(&mut ranks, vec![other]));
    let mut go_on_until = |most: usize| {
        while killed < most {
            killed += replace(&mut ranks, choose(others.clone(), on_stores_host));
        }
        let footprint = Footprint::of(&mut ranks, survivor);
        println!("after {killed} kills: {footprint:?}");
        footprint
    };
    let (before, after) = (go_on_until(kills / 2), go_on_until(kills));

    assert!(after.descriptors <= before.descriptors && after.mappings <= before.mappings);
    // Workers linger for a second, and some tables keep the largest size that they have had.
    assert!(after.threads <= before.threads + 2);
    // A process remembers the last 64 deaths that it has put on record, in under 256 bytes each.
    // Only a long soak has seen that many before it first measures.
    let remembered = if kills < 500 { 256 * (kills / 2).min(64) } else { 0 };
    assert!(after.heap_bytes <= before.heap_bytes + 4096 + remembered);
    assert!(after.resident_kib <= before.resident_kib + 512);
    ranks.all().for_each(|rank| kill(&ranks, rank));
}

#[test]
fn on_one_host() {
    soak(Job::here(4), &[], kills(40));
}

const LAYOUT: &[usize] = &[0, 0, 1, 1, 2];

#[test]
fn across_hosts() {
    if !is_unavailable() {
        // Ended groups are remembered for up to two heartbeat limits. With the default, their
        // number would still be growing when the heap is first measured.
        soak(Job::across(LAYOUT).env("ALLFOLD_HEARTBEAT_TIMEOUT", "5s"), &[0, 1], kills(16));
    }
}

#[test]
fn under_tls() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(LAYOUT).env("ALLFOLD_TLS", "1").start(train);
    ranks.meet();
    let mut killed = replace(&mut ranks, vec![0, 4]);
    while killed < kills(4) {
        let victims = choose(ranks.all().collect(), &[0, 1]);
        killed += replace(&mut ranks, victims);
    }
    ranks.all().for_each(|rank| kill(&ranks, rank));
}
