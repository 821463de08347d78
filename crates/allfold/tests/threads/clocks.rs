//! When the clock of a send or a receive runs.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::thread::sleep;
use std::time::{Duration, Instant};

use allfold::ErrorKind::{Late, TimedOut};
use allfold::{Buffer, Group, Stream, Work};

use crate::support::{DEFAULT_TIMEOUT, assert_fails, on_each, pair, read};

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
