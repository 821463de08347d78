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

/// Returns the outcome of a call without waiting for it.
fn outcome_by_callback(work: &Work) -> allfold::Result<()> {
    let (ended, outcome) = std::sync::mpsc::channel();
    work.on_done(move |outcome| ended.send(outcome).unwrap());
    crate::support::receive(&outcome)
}

/// Rank 0 never sends the stop signal that the others have posted a receive for.
#[test]
fn an_idle_receive_fails_alone_when_its_sender_finishes() {
    for hosts in [[0, 0, 0], [0, 1, 2]] {
        let groups = builder().threads_on_hosts(&hosts).unwrap();
        let stops = [1, 2].map(|rank| {
            let stop = Buffer::from(vec![0u8]);
            groups[rank].queue().recv(&stop, 0, 0).unwrap()
        });
        groups[0].shutdown().unwrap();
        for stop in &stops {
            assert_fails(outcome_by_callback(stop), Aborted, &["rank 0", "without sending"]);
        }
        on_each(&groups[1..], |group| {
            let data = Buffer::from(vec![1u8; 1 << 20]);
            let work = match group.rank() {
                1 => group.queue().send(&data, 2, 0),
                _ => group.queue().recv(&data, 1, 0),
            };
            work.unwrap().wait().unwrap();
            group.shutdown().unwrap();
        });
    }
}

#[test]
fn nothing_goes_on_with_the_buffer_of_a_cancelled_receive() {
    for user in ["send", "closure", "synchronize"] {
        let (groups, data) = (builder().threads(3).unwrap(), Buffer::from(vec![0u8]));
        let receive = groups[1].queue().recv(&data, 0, 0).unwrap();
        groups[0].shutdown().unwrap();
        outcome_by_callback(&receive).unwrap_err();
        let outcome = match user {
            "synchronize" => groups[1].stream().synchronize(),
            "send" => groups[1].queue().send(&data, 2, 0).and_then(|_| groups[1].shutdown()),
            _ => groups[1].stream().run(|| Ok(())).and_then(|_| groups[1].shutdown()),
        };
        assert_fails(outcome, Aborted, &["rank 0", "without sending"]);
    }
}

#[test]
fn a_sender_that_panics_or_is_waited_for_fails_the_group_by_leaving() {
    for how in ["panics", "is waited for"] {
        let ([a, b], _data, work) = early_receive();
        a.set_timeout(10 * DEFAULT_TIMEOUT);
        if how == "panics" {
            let rank = std::thread::spawn(move || {
                let _group = b;
                panic!("on purpose")
            });
            rank.join().unwrap_err();
        } else {
            a.stream().run(|| Ok(())).unwrap();
            b.shutdown().unwrap();
        }
        assert_fails(outcome_by_callback(&work), Aborted, &["rank 1", "while it was needed"]);
        assert_fails(a.shutdown(), Aborted, &["rank 1"]);
    }
}

#[test]
fn a_receive_that_shutdown_cancels_leaves_its_stream_usable() {
    let groups = builder().sync_timeout(TIMEOUT).threads(2).unwrap();
    let (other, stream) = (builder().threads(1).unwrap(), Stream::new().unwrap());
    let stop = groups[0].queue_on(&stream).recv(&Buffer::from(vec![0u8]), 1, 0).unwrap();
    groups[0].shutdown().unwrap();
    other[0].queue_on(&stream).barrier().unwrap();
    stream.synchronize().unwrap();
    assert_fails(stop.wait(), Invalid, &["shut down"]);
}

#[test]
fn shutdown_reports_its_stream_s_error_despite_an_idle_receive() {
    let groups = builder().sync_timeout(TIMEOUT).threads(2).unwrap();
    let elsewhere = Stream::new().unwrap();
    groups[0].queue_on(&elsewhere).recv(&Buffer::from(vec![0u8]), 1, 0).unwrap();
    // The error reaches the group's stream through a call of a group that then fails.
    let other = builder().threads(2).unwrap();
    let failed = other[0].queue_on(groups[0].stream()).barrier().unwrap();
    other[1].abort("on purpose");
    outcome_by_callback(&failed).unwrap_err();
    assert_fails(groups[0].shutdown(), Aborted, &["on purpose"]);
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
