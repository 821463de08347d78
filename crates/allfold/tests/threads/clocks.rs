//! When the clock of a send or a receive runs.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::thread::sleep;
use std::time::{Duration, Instant};

use allfold::ErrorKind::{Aborted, Invalid, Late, TimedOut};
use allfold::{Buffer, Group, Source, Stream, Work};

use crate::support::{DEFAULT_TIMEOUT, assert_fails, builder, on_each, pair, read};

const TIMEOUT: Duration = Duration::from_millis(200);

/// Rank 0 has a short time-out, and a receive that rank 1 has not answered.
fn early_receive() -> ([Group; 2], Buffer<u8>, Work) {
    let ([a, b], data) = (pair(), Buffer::from(vec![0]));
    a.set_timeout(TIMEOUT);
    let work = a.queue().recv(&data, 1, 0).unwrap();
    ([a, b], data, work)
}

#[test]
fn transfers_that_nothing_waits_for_outlast_the_time_out() {
    let ([a, b], stop, receive) = early_receive();
    let large = Buffer::from(vec![3u8; 1 << 20]);
    let send = a.queue().send(&large, 1, 1).unwrap();
    let _event = a.stream().record().unwrap();
    for _ in 0..3 {
        assert_fails(receive.wait_timeout(Duration::ZERO), TimedOut, &["waiting for rank 1"]);
        assert!(!send.is_done());
        sleep(TIMEOUT);
    }
    a.set_timeout(DEFAULT_TIMEOUT);
    let groups = [a, b];
    on_each(&groups, |group| group.barrier().unwrap());
    groups[1].send(&[7u8], 0, 0).unwrap();
    groups[1].recv(&mut vec![0u8; 1 << 20], 0, 1).unwrap();
    receive.wait().and(send.wait()).unwrap();
    assert_eq!(read(&stop), [7]);
}

#[test]
fn the_clock_starts_when_a_thread_waits() {
    let (_groups, _data, work) = early_receive();
    sleep(2 * TIMEOUT);
    let start = Instant::now();
    assert_fails(work.wait(), Late, &["after 200ms", "rank 1"]);
    assert!(start.elapsed() >= TIMEOUT / 2);
}

#[test]
fn an_early_receive_does_not_hide_a_late_one() {
    let ([a, _b], _data, _work) = early_receive();
    assert_fails(a.recv(&mut [0], 1, 5), Late, &["after 200ms"]);
}

#[test]
fn a_future_or_a_closure_runs_the_clock() {
    for waiter in ["future", "closure", "closure behind an event"] {
        let ([a, _b], _data, mut work) = early_receive();
        let other = Stream::new().unwrap();
        match waiter {
            "future" => {
                let context = &mut Context::from_waker(Waker::noop());
                assert!(Pin::new(&mut work).poll(context).is_pending());
            }
            "closure" => _ = a.stream().run(|| Ok(())).unwrap(),
            _ => {
                other.wait_event(&a.stream().record().unwrap()).unwrap();
                other.run(|| Ok(())).unwrap();
            }
        }
        let (ended, outcome) = std::sync::mpsc::channel();
        work.on_done(move |outcome| ended.send(outcome).unwrap());
        assert_fails(crate::support::receive(&outcome), Late, &["rank 1"]);
    }
}

/// Rank 0 never sends the stop signal that the others have posted a receive for.
#[test]
fn an_idle_receive_fails_nothing_when_its_sender_leaves() {
    for hosts in [[0, 0, 0], [0, 1, 2]] {
        let groups = builder().threads_on_hosts(&hosts).unwrap();
        let stops = [1, 2].map(|rank| {
            let stop = Buffer::from(vec![0u8]);
            groups[rank].queue().recv(&stop, 0, 0).unwrap()
        });
        groups[0].shutdown().unwrap();
        sleep(TIMEOUT);
        assert!(!stops.iter().any(Work::is_done));
        on_each(&groups[1..], |group| {
            match group.rank() {
                1 => group.send(&vec![1u8; 1 << 20], 2, 0).unwrap(),
                _ => _ = group.recv(&mut vec![0u8; 1 << 20], 1, 0).unwrap(),
            }
            group.shutdown().unwrap();
        });
        stops.iter().for_each(|stop| _ = assert_fails(stop.wait(), Invalid, &["shut down"]));
    }
}

#[test]
fn a_receive_from_a_rank_that_has_left_fails_once_it_is_awaited_or_at_the_time_out() {
    for waiter in ["thread", "closure", "none"] {
        let ([a, b], _data, work) = early_receive();
        a.set_timeout(if waiter == "none" { TIMEOUT } else { 10 * DEFAULT_TIMEOUT });
        b.shutdown().unwrap();
        sleep(TIMEOUT / 2);
        match waiter {
            "thread" => _ = work.wait_timeout(DEFAULT_TIMEOUT),
            "closure" => _ = a.stream().run(|| Ok(())).unwrap(),
            _ => {}
        }
        let (ended, outcome) = std::sync::mpsc::channel();
        work.on_done(move |outcome| ended.send(outcome).unwrap());
        assert_fails(crate::support::receive(&outcome), Aborted, &["rank 1", "left"]);
    }
}

#[test]
fn ranks_that_have_idle_receives_from_each_other_shut_down_without_an_error() {
    on_each(&builder().sync_timeout(TIMEOUT).threads(2).unwrap(), |group| {
        let stop = Buffer::from(vec![0u8]);
        group.queue().recv(&stop, Source::Any, 0).unwrap();
        group.shutdown().unwrap();
    });
}

#[test]
fn shutdown_waits_for_a_receive_whose_sender_is_late() {
    let ([a, b], data, work) = early_receive();
    std::thread::scope(|scope| {
        scope.spawn(|| a.shutdown().unwrap());
        sleep(TIMEOUT / 2);
        b.send(&[7u8], 0, 0).unwrap();
    });
    work.wait().unwrap();
    assert_eq!(read(&data), [7]);
}
