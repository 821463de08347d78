//! Probes, and the receives that follow them.

use allfold::{Buffer, ErrorKind, Source, Stream, Tag};

use crate::support::{MOMENT, assert_fails, hold, in_threads, on_each, pair, read, world};

/// More elements than an eager message has.
const LARGE: usize = 100_000;

#[test]
fn a_probe_describes_a_message_and_leaves_it() {
    on_each(&world(2), |group| {
        for len in [0, 3, LARGE] {
            if group.rank() == 1 {
                group.barrier().unwrap();
                group.send(&vec![2.5f32; len], 0, u64::MAX).unwrap();
                continue;
            }
            assert!(group.try_probe(Source::Any, Tag::Any).unwrap().is_none());
            group.barrier().unwrap();
            let waited = group.probe(Source::Any, Tag::Any).unwrap();
            for status in [waited, group.try_probe(1, u64::MAX).unwrap().unwrap()] {
                assert_eq!((status.source(), status.tag()), (1, u64::MAX));
                assert_eq!((status.count::<f32>(), status.count::<u32>()), (Some(len), None));
                assert_eq!(status.bytes(), 4 * len as u64);
            }
            assert!(group.try_probe(1, 0).unwrap().is_none());
            let mut data = vec![0f32; len];
            group.recv(&mut data, 1, u64::MAX).unwrap();
            assert!(data == vec![2.5; len]);
        }
    });
}

#[test]
fn threads_that_share_the_messages_get_each_once_and_whole() {
    const MESSAGES: u32 = 150;
    const STOP: u64 = 99;
    let len = |id: u32| [1, 50, 3000, 20_000][id as usize % 4] + id as usize;
    on_each(&world(3), |group| {
        if group.rank() > 0 {
            (0..MESSAGES).for_each(|id| group.send(&vec![id; len(id)], 0, id as u64 % 5).unwrap());
            return (0..2).for_each(|_| group.send::<u32>(&[], 0, STOP).unwrap());
        }
        let received = in_threads(4, |_| {
            let next = || group.recv_vec::<u32>(Source::Any, Tag::Any, usize::MAX).unwrap();
            let messages = std::iter::repeat_with(next).take_while(|it| it.1.tag() != STOP);
            let check = |(data, status): (Vec<u32>, allfold::Status)| {
                let id = data[0];
                assert!(data == vec![id; len(id)] && status.tag() == id as u64 % 5);
                (status.source(), id)
            };
            messages.map(check).collect::<Vec<_>>()
        });
        let mut received = received.concat();
        received.sort_unstable();
        assert!(
            received
                .into_iter()
                .eq((1..3).flat_map(|from| (0..MESSAGES).map(move |id| (from, id))))
        );
    });
}

#[test]
fn a_message_that_is_too_long_is_refused_and_keeps_its_place() {
    let [a, b] = pair();
    let large = a.queue().send(&vec![1u32; LARGE].into(), 1, 4).unwrap();
    a.send(&[2u32], 1, 4).unwrap();
    let phrases = ["u32 x 100000 from rank 0 with tag 4", "400000 bytes", "max_bytes is 399999"];
    assert_fails(b.recv_vec::<u32>(0, 4, 4 * LARGE - 1), ErrorKind::Invalid, &phrases);
    assert_eq!(b.recv_vec::<u32>(0, 4, 4 * LARGE).unwrap().0.len(), LARGE);
    assert_eq!(b.recv_vec::<u32>(0, 4, 4).unwrap().0, [2]);
    large.wait().unwrap();
}

#[test]
fn another_type_or_length_is_a_mismatch() {
    for receive in ["recv_vec(i32)", "recv(f32 x 2)"] {
        let [a, b] = pair();
        a.send(&[1f32; 3], 1, 4).unwrap();
        let message = b.matched_probe(0, Tag::Any).unwrap();
        let outcome = match receive {
            "recv_vec(i32)" => message.recv_vec::<i32>(12).map(drop),
            _ => message.recv(&mut [0f32; 2]),
        };
        let phrases = ["tag 4", "send(f32 x 3)", receive];
        assert_fails(outcome, ErrorKind::Mismatch, &phrases);
        assert_fails(a.shutdown(), ErrorKind::Mismatch, &phrases);
        assert_fails(b.try_probe(0, 0), ErrorKind::Mismatch, &phrases);
    }
}

#[test]
fn a_probe_does_not_see_the_message_of_an_earlier_receive_that_is_held() {
    let ([a, b], side) = (pair(), Stream::new().unwrap());
    let (blocker, room) = (hold(&side), Buffer::from(vec![0u8]));
    let held = b.queue_on(&side).recv(&room, 0, 1).unwrap();
    (1..=2u8).for_each(|tag| a.send(&[tag], 1, tag.into()).unwrap());
    assert_eq!(b.probe(0, 2).unwrap().tag(), 2);
    assert!(b.try_probe(0, 1).unwrap().is_none() && b.try_probe(0, Tag::Any).unwrap().is_none());
    drop(blocker);
    assert_eq!(b.probe(0, Tag::Any).unwrap().tag(), 2);
    held.wait().unwrap();
    assert_eq!((read(&room), held.tag()), (vec![1], Some(1)));
}

#[test]
fn a_sender_that_has_finished_fails_only_a_probe_that_waits() {
    let [a, b] = pair();
    a.send(&[1u8], 1, 0).unwrap();
    drop(a);
    assert_eq!(b.recv_vec::<u8>(0, 0, 1).unwrap().0, [1]);
    std::thread::sleep(MOMENT);
    assert!(b.try_probe(Source::Any, Tag::Any).unwrap().is_none());
    assert_fails(b.probe(0, 0), ErrorKind::Aborted, &["probe on group", "left the group"]);
}

#[test]
fn a_timed_wait_that_runs_out_lists_the_waiting_messages() {
    let [a, b] = pair();
    a.send(&[1f64; 2], 1, 7).unwrap();
    b.probe(0, 7).unwrap();
    let work = b.queue().recv(&vec![0f64; 2].into(), 0, 3).unwrap();
    let phrases = ["with tag 3 is waiting for rank 0", "f64 x 2 from rank 0 with tag 7"];
    assert_fails(work.wait_timeout(MOMENT), ErrorKind::TimedOut, &phrases);
    a.abort("the test is over");
}
