//! The ways to learn that a call has ended, and to stop waiting for it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use allfold::ErrorKind::{Aborted, Closure, Interrupted, Invalid, TimedOut};
use allfold::{Buffer, Op, Stream, interruptible};

use crate::support::{
    DEFAULT_TIMEOUT, MOMENT, assert_fails, builder, hold, on_each, pair, read, receive, world,
};

/// Enough elements for several slices.
const LARGE: usize = 500_000;

#[test]
fn a_wait_that_runs_out_names_the_stuck_call_and_leaves_it_running() {
    let groups = builder().name("dp").sync_timeout(MOMENT).threads(3).unwrap();
    let data = [1, 2].map(|value| Buffer::from(vec![value]));
    let sum = |rank: usize| groups[rank].queue().all_reduce(&data[rank], &data[rank], Op::Sum);
    let works = [sum(0).unwrap(), sum(1).unwrap()];
    // Asking enters the call, if no thread has yet.
    assert!(!works[0].is_done() && !works[1].is_done());
    let behind = groups[0].queue().barrier().unwrap();

    let stall = "all_reduce #1 on group \"dp\" is waiting for rank 2";
    assert_fails(works[0].wait_timeout(Duration::ZERO), TimedOut, &[stall]);
    assert_fails(behind.wait_timeout(MOMENT), TimedOut, &["barrier #2", stall]);
    assert_fails(groups[0].stream().synchronize(), TimedOut, &["20ms", stall]);
    assert_fails(groups[0].stream().record().unwrap().synchronize(), TimedOut, &[stall]);
    assert!(data[0].try_borrow().is_err());

    groups[2].all_reduce(&mut [4], Op::Sum).unwrap();
    on_each(&groups[1..], |group| group.barrier().unwrap());
    behind.wait().unwrap();
    works[0].wait_timeout(Duration::ZERO).unwrap();
    assert_eq!(data.each_ref().map(read), [[7], [7]]);
}

#[test]
fn calls_behind_a_closure_that_never_returns_end_by_their_deadline() {
    let [group, _other] = pair();
    group.set_timeout(5 * MOMENT);
    let (blocker, (told, heard)) = (hold(group.stream()), channel());
    let queue = group.queue();
    let works =
        [queue.barrier(), queue.barrier(), queue.recv(&vec![0u8].into(), 1, 0)].map(Result::unwrap);
    works[1].on_done(move |outcome| told.send(outcome).unwrap());
    let phrases = ["held up by earlier work on its own stream"];
    assert_fails(works[2].wait(), allfold::ErrorKind::Late, &phrases);
    assert_fails(receive(&heard), allfold::ErrorKind::Late, &phrases);
    // The stream still waits for the closure.
    assert_fails(
        group.stream().synchronize_timeout(MOMENT),
        TimedOut,
        &["a closure is still running"],
    );
    drop(blocker);
}

#[test]
fn polling_sees_the_end() {
    let [a, b] = pair();
    let data = [1, 2].map(|value| Buffer::from(vec![value; LARGE]));
    let first = a.queue().all_reduce(&data[0], &data[0], Op::Sum).unwrap();
    assert!(!first.is_done());
    assert_eq!(format!("{first:?}"), "Work(all_reduce #1 on group \"world\", pending)");
    let second = b.queue().all_reduce(&data[1], &data[1], Op::Sum).unwrap();
    let start = Instant::now();
    while !(first.is_done() & second.is_done()) {
        assert!(start.elapsed() < DEFAULT_TIMEOUT);
        std::thread::yield_now();
    }
    assert!(data.iter().all(|data| read(data) == vec![3; LARGE]));
}

#[test]
fn calls_that_nobody_waits_for_end_by_themselves() {
    on_each(&world(2), |group| {
        let (done, ended) = channel();
        for round in 0..20 {
            // A rank that has been waiting at once is expected to do so again.
            for _ in 0..round {
                group.queue().barrier().unwrap().wait().unwrap();
            }
            let (data, peer) = (Buffer::from(vec![1u8; LARGE]), 1 - group.rank());
            let (inbox, done) = (Buffer::from(vec![0u8; LARGE]), done.clone());
            group.queue().all_reduce(&data, &data, Op::Sum).unwrap();
            group.queue().send(&data, peer, 0).unwrap();
            let last = group.queue().recv(&inbox, peer, 0).unwrap();
            last.on_done(move |outcome| done.send(outcome).unwrap());
            receive(&ended).unwrap();
            assert!(read(&inbox) == vec![2; LARGE]);
        }
    });
}

#[test]
fn callbacks_run_in_order_with_the_buffers_free() {
    on_each(&world(2), |group| {
        let ((log, logged), blocker) = (channel(), hold(group.stream()));
        for index in 0..50 {
            let (data, log) = (Buffer::from(vec![index]), log.clone());
            let work = group.queue().all_reduce(&data, &data, Op::Sum).unwrap();
            work.on_done(move |outcome| log.send(outcome.map(|()| read(&data))).unwrap());
        }
        drop(blocker);
        (0..50).for_each(|index| assert_eq!(receive(&logged), Ok(vec![2 * index])));
    });
}

#[test]
fn a_callback_gets_an_earlier_error_even_after_another_panicked() {
    let work = Stream::new().unwrap().run(|| Err("out of range".into())).unwrap();
    assert!(work.wait().is_err());
    let (tell, told) = channel();
    work.on_done(|_| panic!("this callback is broken"));
    work.on_done(move |outcome| tell.send(outcome).unwrap());
    assert_fails(receive(&told), Closure, &["out of range"]);
}

#[test]
fn a_callback_makes_calls_and_waits_for_them() {
    on_each(&world(3), |group| {
        let (data, own, (tell, told)) = (Buffer::from(vec![1; LARGE]), group.clone(), channel());
        let work = group.queue().all_reduce(&data, &data, Op::Sum).unwrap();
        work.on_done(move |outcome| {
            let go_on = |()| {
                own.queue().all_reduce(&data, &data, Op::Sum)?.wait()?;
                own.stream().run(|| Ok(()))?.wait()?;
                own.all_reduce(&mut data.try_borrow_mut()?, Op::Sum)?;
                Ok(read(&data))
            };
            tell.send(outcome.and_then(go_on)).unwrap();
        });
        assert!(receive(&told).unwrap() == vec![27; LARGE]);
    });
}

struct Alarm(Sender<()>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

#[test]
fn work_is_a_future_that_wakes_its_latest_waker() {
    let [a, b] = pair();
    let (data, (alarm, woken)) = (Buffer::from(vec![1; LARGE]), channel());
    let mut future = pin!(async {
        a.queue().all_reduce(&data, &data, Op::Sum)?.await?;
        assert!(read(&data) == vec![3; LARGE]);
        a.stream().run(|| Err("out of range".into()))?.await
    });
    let waker = Waker::from(Arc::new(Alarm(alarm)));
    let mut poll = |waker| future.as_mut().poll(&mut Context::from_waker(waker));
    assert!(poll(Waker::noop()).is_pending() && poll(&waker).is_pending());
    b.all_reduce(&mut vec![2; LARGE], Op::Sum).unwrap();
    let outcome = loop {
        receive(&woken);
        if let Poll::Ready(outcome) = poll(&waker) {
            break outcome;
        }
    };
    assert_fails(outcome, Closure, &["out of range"]);
}

#[test]
fn shutdown_and_drop_drain_every_stream() {
    for is_dropped in [false, true] {
        on_each(&world(3), |parent| {
            let group = parent.subgroup("brief", &[0, 1, 2]).unwrap();
            let side = Stream::new().unwrap();
            let data = [(); 2].map(|()| Buffer::from(vec![1; LARGE / 10]));
            for (stream, data) in [group.stream(), &side].into_iter().zip(&data) {
                for _ in 0..5 {
                    group.queue_on(stream).all_reduce(data, data, Op::Sum).unwrap();
                }
            }
            if is_dropped {
                drop(group);
            } else {
                group.shutdown().unwrap();
            }
            assert!(data.iter().all(|data| read(data) == vec![243; LARGE / 10]));
        });
    }
}

#[test]
fn a_group_that_is_shut_down_refuses_calls() {
    let group = &world(1)[0];
    group.clone().shutdown().unwrap();
    assert_fails(group.barrier(), Invalid, &["shut down"]);
    assert_fails(group.queue().barrier(), Invalid, &["shut down"]);
    assert_fails(group.send(&[1], 0, 0), Invalid, &["shut down"]);
    group.shutdown().unwrap();
}

#[test]
fn shutdown_gives_up_at_its_deadline_and_says_on_whom() {
    for is_on_own_stream in [true, false] {
        let groups = builder().sync_timeout(MOMENT).threads(2).unwrap();
        let (data, side) = (Buffer::from(vec![1]), Stream::new().unwrap());
        let stream = if is_on_own_stream { groups[0].stream() } else { &side };
        let work = groups[0].queue_on(stream).all_reduce(&data, &data, Op::Sum).unwrap();
        let phrases = ["shutdown", "all_reduce #1", "waiting for rank 1"];
        assert_fails(groups[0].shutdown(), TimedOut, &phrases);
        assert_fails(work.wait(), Aborted, &[]);
        assert!(data.try_borrow_mut().is_ok());
        assert_eq!(assert_fails(groups[1].recv(&mut [0], 0, 0), Aborted, &[]).ranks(), [0]);
    }
}

#[test]
fn shutdown_gives_up_on_a_closure_that_never_returns() {
    let group = &builder().sync_timeout(MOMENT).threads(1).unwrap()[0];
    let blocker = hold(group.stream());
    let work = group.queue().barrier().unwrap();
    assert_fails(group.shutdown(), TimedOut, &["a closure is still running"]);
    drop(blocker);
    assert_fails(work.wait(), Aborted, &[]);
}

#[test]
fn a_closure_may_drop_the_last_handle_of_its_group() {
    let [a, b] = pair();
    let (stream, data) = (a.stream().clone(), Buffer::from(vec![1]));
    let (blocker, last) = (hold(&stream), a.clone());
    let closure = move || {
        drop(last);
        Ok(())
    };
    stream.run(closure).unwrap();
    let work = a.queue().all_reduce(&data, &data, Op::Sum).unwrap();
    drop((a, blocker));
    b.all_reduce(&mut [2], Op::Sum).unwrap();
    work.wait().unwrap();
    assert_eq!(read(&data), [3]);
}

#[test]
fn an_interrupted_wait_leaves_the_call_running() {
    let [a, b] = pair();
    let work = a.queue().barrier().unwrap();
    interruptible(
        || true,
        || {
            assert_fails(work.wait(), Interrupted, &["barrier #1"]);
            let inner = interruptible(|| false, || work.wait_timeout(3 * MOMENT));
            assert_fails(inner, TimedOut, &[]);
            assert_fails(a.stream().synchronize(), Interrupted, &[]);
        },
    );
    assert_fails(work.wait_timeout(3 * MOMENT), TimedOut, &[]);
    b.barrier().unwrap();
    work.wait().unwrap();
}

#[test]
fn an_interrupted_blocking_call_aborts_the_group() {
    for is_collective in [true, false] {
        let [a, b] = pair();
        let call = || if is_collective { a.barrier() } else { a.recv(&mut [0], 1, 0).map(drop) };
        assert_fails(interruptible(|| true, call), Interrupted, &["aborts the group"]);
        assert_fails(a.barrier(), Aborted, &["interrupted"]);
        let error = assert_fails(b.recv(&mut [0], 0, 0), Aborted, &["interrupted"]);
        assert_eq!(error.ranks(), [0]);
    }
}

#[test]
fn forming_a_group_can_be_interrupted() {
    let [a, _b] = pair();
    let outcome = interruptible(|| true, || a.subgroup("half", &[0, 1]));
    assert_fails(outcome, Interrupted, &["forming group \"half\""]);
}
