//! The order of a stream's items, what a failure does to it, and events between streams.

use std::sync::mpsc::channel;
use std::time::Instant;

use allfold::ErrorKind::{Closure, Conflict, Invalid, TimedOut};
use allfold::{Buffer, Op, Stream, Work};

use crate::support::{MOMENT, assert_fails, hold, on_each, pair, read, receive, world};

/// Queues a closure that maps every element.
fn update(stream: &Stream, data: &Buffer<u64>, map: impl Fn(u64) -> u64 + Send + 'static) -> Work {
    let data = data.clone();
    let closure = move || {
        data.try_borrow_mut()?.iter_mut().for_each(|value| *value = map(*value));
        Ok(())
    };
    stream.run(closure).unwrap()
}

#[test]
fn closures_run_in_order_on_another_thread() {
    let (stream, (log, logged)) = (Stream::new().unwrap(), channel());
    for index in 0..200 {
        let log = log.clone();
        let closure = move || Ok(log.send((index, std::thread::current().id()))?);
        stream.clone().run(closure).unwrap();
    }
    stream.synchronize().unwrap();
    let (order, threads): (Vec<_>, Vec<_>) = logged.try_iter().unzip();
    assert_eq!(order, Vec::from_iter(0..200));
    assert!(!threads.contains(&std::thread::current().id()));
}

#[test]
fn closures_borrow_the_buffers_of_calls_behind_them() {
    on_each(&world(3), |group| {
        for is_held in [true, false] {
            let data = group.alloc(2000).unwrap();
            let blocker = is_held.then(|| hold(group.stream()));
            for _ in 0..30 {
                update(group.stream(), &data, |value| value + 1);
                group.queue().all_reduce(&data, &data, Op::Sum).unwrap();
            }
            drop(blocker);
            group.stream().synchronize().unwrap();
            assert!(read(&data) == [(0..30).fold(0, |value, _| 3 * (value + 1)); 2000]);
        }
    });
}

#[test]
fn a_blocking_call_comes_after_what_is_queued() {
    on_each(&world(2), |group| {
        let data = Buffer::from(vec![1]);
        update(group.stream(), &data, |value| value + 1);
        group.queue().all_reduce(&data, &data, Op::Sum).unwrap();
        group.barrier().unwrap();
        assert_eq!(read(&data), [4]);
        update(group.stream(), &data, |value| value + 1);
        group.barrier().unwrap();
        assert_eq!(read(&data), [5]);
    });
}

#[test]
fn a_closure_waits_for_transfers_before_it() {
    let [a, b] = pair();
    let data = Buffer::from(vec![0]);
    a.queue().recv(&data, 1, 0).unwrap();
    let doubled = update(a.stream(), &data, |value| value * 2);
    a.queue().send(&data, 1, 0).unwrap();
    assert_fails(doubled.wait_timeout(MOMENT), TimedOut, &["recv", "waiting for rank 1"]);
    let mut back = [0u64];
    b.send(&[21u64], 0, 0).unwrap();
    b.recv(&mut back, 0, 0).unwrap();
    assert_eq!(back, [42]);
}

#[test]
fn a_failure_skips_what_is_behind_it_until_it_is_seen() {
    on_each(&world(2), |group| {
        let stream = group.stream();
        for (panics, phrase) in [(false, "failed: out of range"), (true, "panicked: out of range")]
        {
            let data = Buffer::from(vec![1]);
            let before = update(stream, &data, |value| value + 1);
            let fail = move || if panics { panic!("out of range") } else { Err("out of range")? };
            let works = [
                stream.run(fail).unwrap(),
                group.queue().all_reduce(&data, &data, Op::Sum).unwrap(),
                group.queue().recv(&data, 1 - group.rank(), 0).unwrap(),
                update(stream, &data, |_| 0),
            ];
            assert_fails(stream.synchronize(), Closure, &[phrase]);
            for work in works {
                assert_fails(work.wait(), Closure, &[phrase]);
            }
            before.wait().unwrap();
            assert_eq!(read(&data), [2]);

            group.queue().all_reduce(&data, &data, Op::Sum).unwrap();
            stream.synchronize().unwrap();
            assert_eq!(read(&data), [4]);
        }
    });
}

#[test]
fn a_failure_that_nobody_saw_fails_the_next_blocking_call() {
    on_each(&world(2), |group| {
        let failed = group.stream().run(|| Err("out of range".into())).unwrap();
        let (done, is_done) = channel();
        failed.on_done(move |_| done.send(()).unwrap());
        receive(&is_done);
        let mut data = [1];
        assert_fails(group.all_reduce(&mut data, Op::Sum), Closure, &["out of range"]);
        group.all_reduce(&mut data, Op::Sum).unwrap();
        assert_eq!(data, [2]);
    });
}

#[test]
fn a_closure_cannot_wait_for_its_own_stream() {
    let group = world(1).remove(0);
    let (own, (tell, told)) = (group.clone(), channel());
    let closure = move || Ok(tell.send([own.stream().synchronize(), own.barrier()])?);
    group.stream().run(closure).unwrap().wait().unwrap();
    for outcome in receive(&told) {
        assert_fails(outcome, Invalid, &["cannot wait for the stream that it runs on"]);
    }
    group.barrier().unwrap();
}

#[test]
fn a_closure_on_another_stream_makes_blocking_calls() {
    on_each(&world(2), |group| {
        let data = Buffer::from(vec![3]);
        let (own, alias) = (group.clone(), data.clone());
        let closure = move || Ok(own.all_reduce(&mut alias.try_borrow_mut()?, Op::Product)?);
        Stream::new().unwrap().run(closure).unwrap().wait().unwrap();
        assert_eq!(read(&data), [9]);
    });
}

#[test]
fn events_order_the_use_of_a_buffer_across_streams() {
    on_each(&world(2), |group| {
        let [first, relay, second, third] = [(); 4].map(|()| Stream::new().unwrap());
        let (data, blocker) = (Buffer::from(vec![1]), hold(&first));
        update(&first, &data, |value| value + 1);
        group.queue_on(&first).all_reduce(&data, &data, Op::Sum).unwrap();
        relay.wait_event(&first.record().unwrap()).unwrap();
        second.wait_event(&relay.record().unwrap()).unwrap();
        group.queue_on(&second).all_reduce(&data, &data, Op::Product).unwrap();
        third.wait_event(&second.record().unwrap()).unwrap();
        let last = update(&third, &data, |value| value + 1);
        assert_fails(last.wait_timeout(MOMENT), TimedOut, &["a closure is still running"]);
        drop(blocker);
        last.wait().unwrap();
        assert_eq!(read(&data), [17]);
    });
}

#[test]
fn unordered_calls_that_conflict_are_refused() {
    on_each(&world(2), |group| {
        let (side, blocker) = (Stream::new().unwrap(), hold(group.stream()));
        let [input, output, other] = [1u64, 0, 0].map(|value| Buffer::from(vec![value]));
        let too_early = group.stream().record().unwrap();
        group.queue().all_reduce(&input, &output, Op::Sum).unwrap();

        let holder = "by all_reduce #1";
        let aside = group.queue_on(&side);
        assert_fails(aside.send(&output, 0, 0), Conflict, &["for writing", holder]);
        assert_fails(update(&side, &output, |_| 9).wait(), Closure, &[holder]);
        side.wait_event(&too_early).unwrap();
        let writer = aside.all_reduce(&input, &input, Op::Sum);
        assert_fails(writer, Conflict, &["for reading", holder]);

        let reader = aside.all_reduce(&input, &other, Op::Max).unwrap();
        drop(blocker);
        reader.wait().unwrap();
        assert_eq!([&output, &other].map(read), [[2], [1]]);
    });
}

#[test]
fn collectives_keep_the_order_of_their_calls_across_streams() {
    on_each(&world(2), |group| {
        let streams = [Stream::new().unwrap(), Stream::new().unwrap()];
        let data = [Buffer::from(vec![1]), Buffer::from(vec![10])];
        let blocker = (group.rank() == 0).then(|| hold(&streams[0]));
        let sum = |i: usize| group.queue_on(&streams[i]).all_reduce(&data[i], &data[i], Op::Sum);
        let works = [sum(0).unwrap(), sum(1).unwrap()];
        if let Some(_blocker) = blocker {
            assert_fails(works[1].wait_timeout(MOMENT), TimedOut, &["all_reduce #1"]);
        }
        works[1].wait().unwrap();
        assert_eq!(data.each_ref().map(read), [[2], [20]]);
    });
}

#[test]
fn a_failure_passes_through_an_event() {
    let (first, second) = (Stream::new().unwrap(), Stream::new().unwrap());
    let data = Buffer::from(vec![1]);
    first.run(|| Err("out of range".into())).unwrap();
    let event = first.record().unwrap();
    second.wait_event(&event).unwrap();
    assert_fails(update(&second, &data, |_| 0).wait(), Closure, &["out of range"]);
    assert_fails(event.synchronize(), Closure, &["out of range"]);
    update(&second, &data, |value| value + 1).wait().unwrap();
    assert_eq!(read(&data), [2]);
}

#[test]
fn an_event_tells_whether_and_when_it_was_reached() {
    let (stream, outer) = (Stream::new().unwrap(), Instant::now());
    let start = stream.record().unwrap();
    let (inner, blocker) = (Instant::now(), hold(&stream));
    let end = stream.record().unwrap();
    let _later = hold(&stream);
    assert!(start.query() && !end.query());
    assert_fails(end.elapsed_since(&start), Invalid, &["end event has not been reached"]);
    assert_fails(start.elapsed_since(&end), Invalid, &["start event has not been reached"]);
    assert_fails(end.synchronize_timeout(MOMENT), TimedOut, &["a closure is still running"]);

    let least = inner.elapsed();
    drop(blocker);
    end.synchronize().unwrap();
    assert!(end.query());
    assert!((least..=outer.elapsed()).contains(&end.elapsed_since(&start).unwrap()));
    assert_fails(start.elapsed_since(&end), Invalid, &["before the start event"]);
}

#[test]
fn the_events_of_a_stream_are_reached_in_order() {
    let stream = Stream::new().unwrap();
    let blocker = hold(&stream);
    let events = [(); 100].map(|()| stream.record().unwrap());
    drop(blocker);
    stream.synchronize().unwrap();
    for neighbours in events.windows(2) {
        neighbours[1].elapsed_since(&neighbours[0]).unwrap();
    }
}

#[test]
fn a_wait_is_owed_until_something_is_ordered_after_the_event() {
    let (stream, other) = (Stream::new().unwrap(), Stream::new().unwrap());
    let blocker = hold(&stream);
    let [by_stream, by_host] = [(); 2].map(|()| stream.record().unwrap());
    assert!(by_stream.is_wait_owed());
    other.wait_event(&by_stream.clone()).unwrap();
    assert!(!by_stream.is_wait_owed());

    assert_fails(by_host.synchronize_timeout(MOMENT), TimedOut, &[]);
    drop(blocker);
    stream.synchronize().unwrap();
    assert!(by_host.query() && by_host.is_wait_owed());
    by_host.synchronize().unwrap();
    assert!(!by_host.is_wait_owed());
}

#[test]
fn a_long_queue_needs_no_deep_stack() {
    let group = &world(1)[0];
    let blocker = hold(group.stream());
    for _ in 0..20_000 {
        group.queue().barrier().unwrap();
        group.stream().wait_event(&group.stream().record().unwrap()).unwrap();
    }
    drop(blocker);
    group.stream().synchronize().unwrap();
}
