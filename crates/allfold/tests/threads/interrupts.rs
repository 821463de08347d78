//! Calls that an interrupt check makes, as a signal handler does, while its thread is in another.

use std::cell::Cell;
use std::sync::mpsc::channel;

use allfold::ErrorKind::Aborted;
use allfold::{Buffer, Group, Op, interruptible};

use crate::support::{assert_fails, builder, hold, pair, read, receive};

/// Enough elements for several slices.
const LARGE: usize = 500_000;

/// Runs `handler` once, from the first check during `body`.
fn with_handler<R>(handler: impl FnOnce() + 'static, body: impl FnOnce() -> R) -> R {
    thread_local!(static HANDLER: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) });
    fn check() -> bool {
        HANDLER.take().into_iter().for_each(|handler| handler());
        false
    }
    HANDLER.set(Some(Box::new(handler)));
    interruptible(check, body)
}

fn assert_sums(group: &Group, value: u32, len: usize) {
    let mut data = vec![value; len];
    group.all_reduce(&mut data, Op::Sum).unwrap();
    assert!(data.iter().all(|&sum| sum == 2 * value));
}

/// Rank 0 is in `first` when it makes `second`. Rank 1 makes one after the other, once rank 0 is there.
fn nest(hosts: [usize; 2], first: impl Fn(&Group) + Sync, second: fn(&Group)) {
    let [a, b]: [Group; 2] = builder().threads_on_hosts(&hosts).unwrap().try_into().unwrap();
    let ((entered, has_entered), first) = (channel(), &first);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            receive(&has_entered);
            first(&b);
            second(&b);
            b.barrier().unwrap();
        });
        let own = a.clone();
        let handler = move || {
            entered.send(()).unwrap();
            second(&own);
        };
        with_handler(handler, || first(&a));
        a.barrier().unwrap();
    });
}

#[test]
fn a_blocking_collective_in_a_check_comes_after_the_suspended_one() {
    for hosts in [[0, 0], [0, 1]] {
        for len in [1, LARGE] {
            nest(hosts, |group| assert_sums(group, 1, len), |group| assert_sums(group, 100, 1));
        }
    }
}

#[test]
fn a_queued_collective_in_a_check_ends_without_being_waited_for() {
    nest(
        [0, 0],
        |group| assert_sums(group, 1, LARGE),
        |group| {
            let (data, (ended, outcome)) = (Buffer::from(vec![100]), channel());
            let work = group.queue().all_reduce(&data, &data, Op::Sum).unwrap();
            work.on_done(move |outcome| ended.send(outcome).unwrap());
            receive(&outcome).unwrap();
            assert_eq!(read(&data), [200]);
        },
    );
}

#[test]
fn a_suspended_send_goes_on_while_the_check_waits_in_a_collective() {
    let transfer = |group: &Group| match group.rank() {
        0 => group.send(&vec![5u32; LARGE], 1, 0).unwrap(),
        _ => {
            let mut data = vec![0u32; LARGE];
            group.recv(&mut data, 0, 0).unwrap();
            assert!(data.iter().all(|&value| value == 5));
        }
    };
    nest([0, 0], transfer, |group| assert_sums(group, 100, 1));
}

#[test]
fn shutting_down_in_a_check_aborts_a_collective_that_has_not_ended() {
    let [a, b] = pair();
    let own = a.clone();
    let handler = move || _ = assert_fails(own.shutdown(), Aborted, &["during a blocking call"]);
    assert_fails(with_handler(handler, || a.barrier()), Aborted, &["during a blocking call"]);
    assert_fails(b.recv(&mut [0], 0, 0), Aborted, &["during a blocking call"]);
}

#[test]
fn a_collective_in_a_check_never_overtakes_one_that_waits_for_its_stream() {
    let [a, _b] = pair();
    let (own, blocker) = (a.clone(), hold(a.stream()));
    let handler = move || {
        drop(blocker);
        assert_fails(own.barrier(), Aborted, &["while another waited for its stream"]);
    };
    assert_fails(with_handler(handler, || a.barrier()), Aborted, &["from an interrupt check"]);
}
