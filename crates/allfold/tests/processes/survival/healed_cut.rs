//! A host is cut off for about the heartbeat's limit, and comes back.
//!
//! TCP retransmits ever more rarely during the cut, so its connections recover one by one. Each run
//! takes about 4 s. `TEST_CUTS` is the number of runs, and `TEST_CUTS_AT_ONCE` how many overlap.

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use allfold::{Error, ErrorKind, Group, Op};

use crate::harness::{Job, Me, is_rank, sleep_ms};
use crate::network::{BOTH_WAYS, is_unavailable};

const LAYOUT: &[usize] = &[0, 0, 1, 1, 2, 2, 3, 3, 4];
const NEVER_CUT_OFF: Range<usize> = 2..9;
const LIMIT_MS: u64 = 1500;

/// Heartbeats are retransmitted for the third time at about 1.4 s. After these cuts some of them
/// get through then, and the others only at 3 s.
const CUT_MS: Range<u64> = 1200..1550;

/// By this long after the cut began, TCP has retransmitted on every connection.
const RECOVERED_MS: u64 = 3400;

fn count(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |count| count.parse().unwrap())
}

/// The loop of `docs/survival.md`, until the parent releases the ranks. Returns those that are left.
fn train(me: &Me) -> Result<Vec<usize>, Error> {
    let is_loss = |error: &Error, group: &Group| match error.kind() {
        ErrorKind::Mismatch => false,
        ErrorKind::Aborted => error.ranks() != [group.rank()],
        kind => kind.is_verdict(),
    };
    let mut group = Group::from_env()?;
    group.barrier()?;
    me.tell(());
    let release = thread::spawn(|| std::io::stdin().read_line(&mut String::new()));
    loop {
        // Each member marks its own place: 1 to go on, and 2 to stop.
        let mut marks = [0u8; LAYOUT.len()];
        marks[me.rank] = 1 + u8::from(release.is_finished());
        sleep_ms(20);
        let outcome = group.all_reduce(&mut marks, Op::Max);
        if !group.agree(outcome.is_ok())? {
            match outcome {
                Err(error) if !is_loss(&error, &group) => return Err(error),
                _ => group = group.shrink()?,
            }
            continue;
        }
        if !marks.contains(&1) {
            return Ok((0..marks.len()).filter(|&rank| marks[rank] == 2).collect());
        }
        match group.grow() {
            Ok(next) => group = next.unwrap_or(group),
            Err(error) if is_loss(&error, &group) => group = group.shrink()?,
            Err(error) => return Err(error),
        }
    }
}

fn run_once() {
    let job = Job::across(LAYOUT).env("ALLFOLD_HEARTBEAT_TIMEOUT", &format!("{LIMIT_MS}ms"));
    let mut ranks = job.env("ALLFOLD_RECORDS", "off").start(|me| {
        me.tell(train(me).map_err(|error| format!("{error:?}")));
        // The parent still writes to a rank that has dropped out, and ends all ranks itself.
        loop {
            thread::park();
        }
    });
    ranks.meet();
    let cut_ms = fastrand::u64(CUT_MS);
    sleep_ms(fastrand::u64(100..200));
    ranks.network().cut(0, BOTH_WAYS);
    sleep_ms(cut_ms);
    ranks.network().mend_bridge();
    sleep_ms(RECOVERED_MS - cut_ms);
    ranks.release(ranks.all());

    let ends: Vec<Result<Vec<usize>, String>> = NEVER_CUT_OFF.map(|it| ranks.hear(it)).collect();
    let has_all = |members: &Vec<usize>| NEVER_CUT_OFF.into_iter().all(|it| members.contains(&it));
    let is_sound = ends[0].as_ref().is_ok_and(has_all) && ends.iter().all(|end| *end == ends[0]);
    assert!(is_sound, "after a cut of {cut_ms} ms: {ends:#?}");
    println!("after a cut of {cut_ms} ms, the members are {:?}", ends[0].as_ref().unwrap());
}

#[test]
fn only_the_host_that_was_cut_off_may_be_lost() {
    if is_unavailable() {
        return;
    }
    if is_rank() {
        return run_once();
    }
    let (runs, begun, failed) = (count("TEST_CUTS", 2), AtomicUsize::new(0), AtomicUsize::new(0));
    let run_some = || {
        while begun.fetch_add(1, Ordering::Relaxed) < runs {
            failed.fetch_add(usize::from(catch_unwind(run_once).is_err()), Ordering::Relaxed);
        }
    };
    thread::scope(|scope| {
        for _ in 0..count("TEST_CUTS_AT_ONCE", 2) {
            // The harness finds the test by its thread's name.
            let named = thread::Builder::new().name(thread::current().name().unwrap().to_owned());
            named.spawn_scoped(scope, run_some).unwrap();
        }
    });
    assert_eq!(failed.into_inner(), 0, "runs of {runs} have lost a rank that was never cut off");
}
