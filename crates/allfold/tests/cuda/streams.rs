//! Streams and events, ours and the user's, around the user's own device work.

use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use allfold::cuda::Device;
use allfold::{Buffer, ErrorKind, Op, Stream, Work};

use crate::driver::{LONGEST_STALL, UserStream, has_current_context};
use crate::harness::{Job, eventually};
use crate::machine::{Freeze, alone, beside_others, device_of, lacks_double, lacks_driver};
use crate::rank::{KIB, Rank, assert_filled, builder, on_each, pair, wait_all};
use crate::support::{MOMENT, assert_fails, hold, receive};

const LEN: usize = 200 * KIB;

fn filled(device: &Device, value: u8) -> Buffer<u8> {
    device.upload(&vec![value; LEN]).unwrap()
}

fn sum(rank: &Rank, stream: &Stream, data: &Buffer<u8>) -> Work {
    rank.group.queue_on(stream).all_reduce(data, data, Op::Sum).unwrap()
}

#[track_caller]
fn assert_stuck(work: &Work) {
    assert_fails(work.wait_timeout(MOMENT), ErrorKind::TimedOut, &[]);
}

pub fn sum_behind_a_stall([a, b]: &[Rank; 2], user: &UserStream) {
    let (ours, theirs) = (filled(&a.device, 1), filled(&b.device, 10));
    let (began, blocker) = (Instant::now(), user.stall());
    user.fill(&ours, 5);
    let works = [sum(a, &user.stream, &ours), sum(b, &b.stream, &theirs)];
    assert!(began.elapsed() < LONGEST_STALL, "queueing has waited for the stalled stream");
    // The second rank's call starts meanwhile, and allocates its staging.
    let outcomes = works.each_ref().map(|work| work.wait_timeout(MOMENT));
    assert!(began.elapsed() < LONGEST_STALL, "a timed wait has waited for the stalled stream");
    for outcome in outcomes {
        assert_fails(outcome, ErrorKind::TimedOut, &[]);
    }
    assert_fails(ours.try_borrow().map(drop), ErrorKind::Conflict, &["all_reduce"]);
    drop(blocker);
    wait_all(&works);
    assert_filled(&ours, 15);
    assert_filled(&theirs, 15);
}

#[test]
fn a_collective_is_queued_at_once_and_comes_after_earlier_device_work() {
    let Some(turn) = alone() else { return };
    for user in UserStream::of_each_kind(&turn.device) {
        sum_behind_a_stall(&pair(&turn.device), &user);
    }
}

/// Loading kernels and making pools may wait for the whole device.
#[test]
fn even_the_first_call_of_a_process_is_queued_at_once() {
    if lacks_driver() {
        return;
    }
    Job::here(1).run(|_| {
        let device = device_of(0);
        sum_behind_a_stall(&pair(&device), &UserStream::adopted(&device));
    });
}

#[test]
fn sends_and_receives_come_after_earlier_device_work() {
    let Some(turn) = alone() else { return };
    let ([a, b], user) = (pair(&turn.device), UserStream::adopted(&turn.device));
    let queue = a.group.queue_on(&user.stream);
    for len in [4, LEN] {
        let [sent, overwritten, theirs, room] =
            [1, 2, 3, 4].map(|value| turn.device.upload(&vec![value; len]).unwrap());
        let blocker = user.stall();
        user.fill(&sent, 5);
        user.fill(&overwritten, 6);
        let ours = [queue.send(&sent, 1, 0), queue.recv(&overwritten, 1, 0)].map(Result::unwrap);
        let others = [b.queue().recv(&room, 0, 0), b.queue().send(&theirs, 0, 0)];
        ours.iter().for_each(assert_stuck);
        drop(blocker);
        wait_all(&ours);
        wait_all(&others.map(Result::unwrap));
        assert_filled(&room, 5);
        assert_filled(&overwritten, 3);
    }
}

#[test]
fn after_a_wait_or_a_callback_any_stream_sees_the_result() {
    let Some(turn) = alone() else { return };
    let ([a, b], reader) = (pair(&turn.device), UserStream::adopted(&turn.device));
    for value in 0..10 {
        let [ours, theirs, copy] = [value, 100, 0].map(|value| filled(&turn.device, value));
        let works = [sum(&a, &a.stream, &ours), sum(&b, &b.stream, &theirs)];
        if value % 2 == 0 {
            works[0].wait().unwrap();
        } else {
            let (tell, heard) = channel();
            works[0].on_done(move |outcome| tell.send(outcome).unwrap());
            receive(&heard).unwrap();
        }
        reader.copy(&ours, &copy);
        reader.stream.synchronize().unwrap();
        assert_filled(&copy, value + 100);
        wait_all(&works);
    }
}

#[test]
fn a_timed_synchronize_returns_on_a_stuck_stream_and_later_succeeds() {
    let Some(turn) = alone() else { return };
    for user in UserStream::of_each_kind(&turn.device) {
        let data = filled(&turn.device, 1);
        let blocker = user.stall();
        user.fill(&data, 2);
        let events = [user.stream.record().unwrap(), user.adopted_event()];
        assert_fails(user.stream.synchronize_timeout(MOMENT), ErrorKind::TimedOut, &[]);
        for event in &events {
            assert_fails(event.synchronize_timeout(MOMENT), ErrorKind::TimedOut, &[]);
            assert!(!event.query() && event.is_wait_owed());
        }
        drop(blocker);
        eventually("the events are reached", || events.iter().all(|event| event.query()));
        user.stream.synchronize().unwrap();
        assert_filled(&data, 2);
    }
}

#[test]
fn an_event_behind_a_call_also_waits_for_the_device_work_after_that_call() {
    let Some(turn) = alone() else { return };
    let ([a, b], user) = (pair(&turn.device), UserStream::own(&turn.device));
    let barrier = a.group.queue_on(&user.stream).barrier().unwrap();
    let start = user.stream.record().unwrap();
    let blocker = user.stall();
    let end = user.stream.record().unwrap();
    b.group.barrier().and_then(|()| barrier.wait()).unwrap();
    assert_fails(end.synchronize_timeout(MOMENT), ErrorKind::TimedOut, &["CUDA stream"]);
    drop(blocker);
    end.synchronize().and_then(|()| end.elapsed_since(&start)).unwrap();
}

#[test]
fn elapsed_time_covers_the_calls_between_two_events() {
    let Some(turn) = alone() else { return };
    let [a, b] = pair(&turn.device);
    for _ in 0..5 {
        let start = a.stream.record().unwrap();
        start.synchronize().unwrap();
        a.queue().barrier().unwrap();
        let end = a.stream.record().unwrap();
        std::thread::sleep(MOMENT / 4);
        b.group.barrier().and_then(|()| end.synchronize()).unwrap();
        assert!(end.elapsed_since(&start).unwrap() > MOMENT / 5);
    }
}

#[test]
fn an_event_behind_a_call_is_not_reached_before_it_has_its_time() {
    if lacks_double() {
        return;
    }
    let turn = alone().unwrap();
    let ([a, b], user) = (pair(&turn.device), UserStream::own(&turn.device));
    let start = user.stream.record().unwrap();
    a.group.queue_on(&user.stream).barrier().unwrap();
    let end = user.stream.record().unwrap();
    user.adopted_event().synchronize().unwrap();
    let freeze = Freeze::begin();
    b.group.barrier().unwrap();
    assert_fails(end.synchronize_timeout(MOMENT), ErrorKind::TimedOut, &[]);
    drop(freeze);
    end.synchronize().and_then(|()| end.elapsed_since(&start)).unwrap();
}

#[test]
fn host_and_cuda_streams_wait_for_a_cuda_event() {
    let Some(turn) = alone() else { return };
    let ([a, b], writer) = (pair(&turn.device), UserStream::own(&turn.device));
    for stream in [&Stream::new().unwrap(), &a.stream] {
        for is_adopted in [false, true] {
            let (ours, theirs) = (filled(&turn.device, 1), filled(&turn.device, 10));
            let blocker = writer.stall();
            writer.fill(&ours, 5);
            let event =
                if is_adopted { writer.adopted_event() } else { writer.stream.record().unwrap() };
            stream.wait_event(&event).unwrap();
            assert!(!event.is_wait_owed());
            let works = [sum(&a, stream, &ours), sum(&b, &b.stream, &theirs)];
            assert_stuck(&works[0]);
            drop(blocker);
            wait_all(&works);
            assert_filled(&ours, 15);
        }
    }
}

#[test]
fn the_users_own_kernels_wait_for_a_cuda_event_too() {
    let Some(turn) = alone() else { return };
    let [writer, reader] = [UserStream::own(&turn.device), UserStream::adopted(&turn.device)];
    let (data, copy) = (filled(&turn.device, 1), filled(&turn.device, 0));
    writer.work_for(MOMENT);
    writer.fill(&data, 2);
    reader.stream.wait_event(&writer.stream.record().unwrap()).unwrap();
    reader.copy(&data, &copy);
    reader.stream.synchronize().unwrap();
    assert_filled(&copy, 2);
}

#[test]
fn an_event_hands_a_buffer_from_one_stream_to_another() {
    let Some(turn) = alone() else { return };
    let [a, b] = pair(&turn.device);
    let other = a.group.subgroup("alone", &[0]).unwrap();
    for first in [Stream::new().unwrap(), turn.device.stream().unwrap()] {
        let [ours, theirs, copy] = [1, 10, 0].map(|value| filled(&turn.device, value));
        let blocker = hold(&first);
        let works = [sum(&a, &first, &ours), sum(&b, &b.stream, &theirs)];
        let duplicate = || other.queue_on(&a.stream).broadcast(&ours, &copy, 0);
        assert_fails(duplicate(), ErrorKind::Conflict, &["all_reduce"]);
        a.stream.wait_event(&first.record().unwrap()).unwrap();
        let copied = duplicate().unwrap();
        assert_stuck(&copied);
        drop(blocker);
        copied.wait().unwrap();
        assert_filled(&copy, 11);
        wait_all(&works);
    }
}

#[test]
fn a_closure_comes_after_device_work_and_its_own_comes_before_the_next_call() {
    let Some(turn) = alone() else { return };
    let [a, b] = pair(&turn.device);
    for user in UserStream::of_each_kind(&turn.device) {
        let (ours, theirs) = (filled(&turn.device, 1), filled(&turn.device, 10));
        let blocker = user.stall();
        user.fill(&ours, 2);
        let (inside, data) = (user.clone(), ours.clone());
        let launch = move || {
            assert_filled(&data, 2);
            inside.work_for(MOMENT);
            inside.fill(&data, 3);
            Ok(())
        };
        let closure = user.stream.run(launch).unwrap();
        let works = [sum(&a, &user.stream, &ours), sum(&b, &b.stream, &theirs)];
        assert_stuck(&closure);
        drop(blocker);
        wait_all(&works);
        assert_filled(&ours, 13);
    }
}

#[test]
fn elapsed_time_covers_the_device_work_between_two_events() {
    let Some(turn) = alone() else { return };
    for user in UserStream::of_each_kind(&turn.device) {
        let began = Instant::now();
        let start = user.stream.record().unwrap();
        start.synchronize().unwrap();
        let blocker = user.stall();
        let end = user.stream.record().unwrap();
        assert_fails(end.elapsed_since(&start), ErrorKind::Invalid, &["not been reached"]);
        std::thread::sleep(MOMENT);
        drop(blocker);
        end.synchronize().unwrap();
        // The device has a clock of its own.
        let (elapsed, slack) = (end.elapsed_since(&start).unwrap(), Duration::from_millis(1));
        assert!((MOMENT - slack..began.elapsed() + slack).contains(&elapsed), "{elapsed:?}");
        assert_fails(start.elapsed_since(&end), ErrorKind::Invalid, &["before the start"]);
    }
}

#[test]
fn a_capturing_stream_is_refused_and_its_capture_is_unharmed() {
    let Some(turn) = alone() else { return };
    let (group, user) =
        (builder().threads(1).unwrap().remove(0), UserStream::adopted(&turn.device));
    let (queue, data) = (group.queue_on(&user.stream), filled(&turn.device, 1));
    let [.., default] = UserStream::of_each_kind(&turn.device);
    user.capture(|| {
        let outcomes = [
            // It takes turns with the captured stream.
            default.stream.record().map(drop),
            queue.all_reduce(&data, &data, Op::Sum).map(drop),
            queue.send(&data, 0, 0).map(drop),
            user.stream.record().map(drop),
            user.stream.synchronize(),
        ];
        for outcome in outcomes {
            assert_fails(outcome, ErrorKind::Invalid, &["captur"]);
        }
    });
    user.fill(&data, 2);
    queue.all_reduce(&data, &data, Op::Sum).unwrap().wait().unwrap();
    assert_filled(&data, 2);
}

/// Programs capture graphs while the collectives of an earlier step are still under way.
#[test]
fn calls_on_other_streams_do_not_harm_a_capture() {
    let Some(turn) = alone() else { return };
    let ([a, b], user) = (pair(&turn.device), UserStream::adopted(&turn.device));
    let (ours, theirs) = (filled(&turn.device, 1), filled(&turn.device, 10));
    user.capture(|| wait_all(&[sum(&a, &a.stream, &ours), sum(&b, &b.stream, &theirs)]));
    assert_filled(&ours, 11);
}

#[test]
fn a_thread_is_left_without_a_context_if_it_had_none() {
    let Some(turn) = alone() else { return };
    sum_behind_a_stall(&pair(&turn.device), &UserStream::own(&turn.device));
    assert!(!has_current_context());
}

#[test]
fn a_small_call_ends_though_only_the_last_rank_to_enter_waits_for_it() {
    let Some(_turn) = beside_others() else { return };
    on_each(&builder().threads(2).unwrap(), |rank| {
        rank.all_reduce(0, 1).unwrap();
        let data = rank.values(0, 1).unwrap();
        if rank.rank() == 0 {
            // Meanwhile, the other rank's progress thread goes to sleep.
            std::thread::sleep(Duration::from_millis(200));
            return rank.queue().all_reduce(&data, &data, Op::Sum).unwrap().wait().unwrap();
        }
        let (ended, has_ended) = channel();
        let work = rank.queue().all_reduce(&data, &data, Op::Sum).unwrap();
        work.on_done(move |outcome| ended.send(outcome.is_ok()).unwrap());
        assert_eq!(has_ended.recv_timeout(Duration::from_secs(10)), Ok(true));
    });
}
