//! Waiting for any or all of several `Work`s.

use std::thread::{scope, sleep};
use std::time::Duration;

use allfold::ErrorKind::{Aborted, Invalid, Late, TimedOut};
use allfold::{Buffer, Group, Stream, Work};

use crate::support::{MOMENT, assert_fails, hold, pair, read, world};

fn receive_on(group: &Group, tag: u64) -> Work {
    group.queue().recv(&Buffer::from(vec![0u8]), 1, tag).unwrap()
}

#[test]
fn any_returns_the_one_that_ends_whatever_runs_it() {
    for ending in 0..3 {
        let ([a, b], stream) = (pair(), Stream::new().unwrap());
        let mut blocker = Some(hold(&stream));
        let closure = stream.run(|| Ok(())).unwrap();
        let works = [receive_on(&a, 0), a.queue().barrier().unwrap(), closure];
        let phrases = ["none of 3 calls has ended", "waiting for rank 1"];
        assert_fails(Work::wait_any_timeout(&works, MOMENT), TimedOut, &phrases);
        let mut end = |index| match index {
            0 => b.send(&[1u8], 0, 0).unwrap(),
            1 => b.barrier().unwrap(),
            _ => drop(blocker.take()),
        };
        scope(|scope| {
            let waiter = scope.spawn(|| Work::wait_any(&works));
            end(ending);
            assert_eq!(waiter.join().unwrap().unwrap(), ending);
        });
        assert_fails(Work::wait_all_timeout(&works, MOMENT), TimedOut, &["did not end"]);
        (0..3).filter(|&index| index != ending).for_each(end);
        Work::wait_all(&works).unwrap();
        assert!(works.iter().all(Work::is_done));
    }
}

#[test]
fn any_starves_none() {
    let [a, b] = pair();
    (0..6).for_each(|index| b.send(&[1u8], 0, index % 2).unwrap());
    let mut works = [0, 1].map(|tag| receive_on(&a, tag));
    for turn in 0..4 {
        Work::wait_all(&works).unwrap();
        assert_eq!(Work::wait_any(&works).unwrap(), turn % 2);
        works[turn % 2] = receive_on(&a, turn as u64 % 2);
    }
    Work::wait_all(&works).unwrap();
}

#[test]
fn any_passes_over_a_sender_that_has_finished() {
    let [master, early, last] = world(3).try_into().unwrap();
    let receive = |from: usize| master.queue().recv(&Buffer::from(vec![0u8]), from, 0).unwrap();
    let mut works = [receive(1), receive(2)];
    scope(|scope| {
        scope.spawn(|| {
            sleep(MOMENT);
            early.shutdown().unwrap();
            (0..2).for_each(|_| {
                sleep(MOMENT);
                last.send(&[1u8], 0, 0).unwrap();
            });
            last.shutdown().unwrap();
        });
        for _ in 0..2 {
            assert_eq!(Work::wait_any(&works).unwrap(), 1);
            works[1] = receive(2);
        }
        assert_fails(Work::wait_any(&works), Aborted, &["rank 1", "left the group"]);
    });
    master.shutdown().unwrap();
}

#[test]
fn all_waits_beyond_an_error_and_returns_the_first() {
    let streams = [(); 3].map(|()| Stream::new().unwrap());
    let fail = |stream: &Stream, text: &'static str| stream.run(move || Err(text.into())).unwrap();
    let data = Buffer::from(vec![0]);
    let target = data.clone();
    let slow = move || {
        sleep(MOMENT);
        Ok(target.copy_from(&[1])?)
    };
    let works =
        [fail(&streams[0], "first"), streams[1].run(slow).unwrap(), fail(&streams[2], "second")];
    assert!(Work::wait_all(&works).unwrap_err().to_string().contains("first"));
    assert_eq!(read(&data), [1]);
    assert!(Work::wait_any(&works[2..]).unwrap_err().to_string().contains("second"));
    Work::wait_all(&[]).unwrap();
    assert_fails(Work::wait_any(&[]), Invalid, &["no work"]);
}

#[test]
fn a_receive_is_late_only_if_nothing_that_is_awaited_with_it_ends() {
    const TIMEOUT: Duration = Duration::from_millis(600);
    let [a, b] = pair();
    a.set_timeout(TIMEOUT);
    let stop = receive_on(&a, 9);
    scope(|scope| {
        scope.spawn(|| {
            for _ in 0..30 {
                sleep(TIMEOUT / 15);
                b.send(&[1u8], 0, 0).unwrap();
            }
        });
        for _ in 0..30 {
            assert_eq!(Work::wait_any(&[stop.clone(), receive_on(&a, 0)]).unwrap(), 1);
        }
    });
    assert_fails(Work::wait_any(&[stop, receive_on(&a, 0)]), Late, &["rank 1"]);
}
