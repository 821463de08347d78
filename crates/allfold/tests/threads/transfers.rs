//! Sends and receives.

use allfold::{Buffer, ErrorKind, Group, Op, Source, Stream, Tag, Work};
use fastrand::Rng;

use crate::support::{assert_fails, builder, hold, in_threads, on_each, pair, read, seed, world};

const KIB: usize = 1 << 10;

/// More bytes than an eager message has, and than all of a transfer's slots hold.
const LARGE: usize = 300 * KIB;

fn message(id: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(id as u64).fill(&mut bytes);
    bytes
}

fn room(len: usize) -> Buffer<u8> {
    vec![0; len].into()
}

#[track_caller]
fn expect(group: &Group, from: usize, tag: u64, id: usize, len: usize) {
    let mut data = vec![0; len];
    assert_eq!(group.recv(&mut data, from, tag).unwrap(), from);
    assert!(data == message(id, len), "message {id} of {len} bytes differs");
}

fn wait_all(works: &[Work]) {
    works.iter().for_each(|work| work.wait().unwrap());
}

#[test]
fn lengths_around_thresholds_with_each_pool() {
    let thresholds =
        [1, 32, 64, 2 * KIB, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB];
    let lens = thresholds.into_iter().flat_map(|len| [len - 1, len, len + 1]);
    let lens: Vec<_> = lens.chain([1_000_003]).collect();
    // The rings shrink as a group grows.
    for (size, pool) in [(2, 8 * KIB * KIB), (2, 100 * KIB), (2, 0), (5, 100 * KIB), (9, 0)] {
        let groups = builder().staging_bytes(pool).threads(size).unwrap();
        on_each(&groups[..2], |group| {
            for &len in &lens {
                if group.rank() == 0 {
                    group.send(&message(len, len), 1, u64::MAX).unwrap();
                    expect(group, 1, 0, len + 1, len);
                } else {
                    expect(group, 0, u64::MAX, len, len);
                    group.send(&message(len + 1, len), 0, 0).unwrap();
                }
            }
        });
    }
}

/// Blocking calls take a short cut, unless a message with another tag is in the way.
#[test]
fn bursts_of_small_messages_go_round_the_rings() {
    on_each(&builder().cores(2).threads(2).unwrap(), |group| {
        let (rng, peer) = (&mut Rng::with_seed(seed()), 1 - group.rank());
        for round in 0..1000 {
            let lens = [(); 3].map(|()| ((16 * KIB) >> rng.usize(..14)) - rng.usize(..2));
            let order = if rng.usize(..4) == 0 { [2, 0, 1] } else { [0, 1, 2] };
            for (index, tag) in order.into_iter().enumerate() {
                match round % 2 == group.rank() {
                    true => group
                        .send(&message(round + index, lens[index]), peer, index as u64)
                        .unwrap(),
                    false => expect(group, peer, tag as u64, round + tag, lens[tag]),
                }
            }
        }
    });
}

#[test]
fn a_small_send_ends_before_its_receive_begins() {
    let [a, b] = pair();
    a.send(&[1.5, 2.5], 1, 7).unwrap();
    a.send::<bool>(&[], 1, 8).unwrap();
    let mut data = [0.0; 2];
    b.recv::<bool>(&mut [], 0, 8).unwrap();
    b.recv(&mut data, 0, 7).unwrap();
    assert_eq!(data, [1.5, 2.5]);
    a.shutdown().unwrap();
}

#[test]
fn forty_kib_of_long_messages_end_before_any_receive_begins() {
    let [first, second] = pair();
    for len in [2 * KIB + 1, 3000, 4 * KIB, 8 * KIB, 13 * KIB, 16 * KIB] {
        let ids = 0..40 * KIB / len;
        ids.clone().for_each(|id| first.send(&message(id, len), 1, 0).unwrap());
        ids.for_each(|id| expect(&second, 0, 0, id, len));
    }
}

#[test]
fn outputs_that_no_cache_holds_are_filled_exactly() {
    let len = 16 * KIB * KIB + 77;
    let sent = message(1, len);
    on_each(&world(2), |group| {
        if group.rank() == 0 {
            group.send(&sent, 1, 0).unwrap();
            return group.broadcast(&mut sent.clone(), 0).unwrap();
        }
        let [mut received, mut broadcast] = [0; 2].map(|_| vec![7; len + 6]);
        group.recv(&mut received[3..][..len], 0, 0).unwrap();
        group.broadcast(&mut broadcast[3..][..len], 0).unwrap();
        let expected = [&[7; 3][..], &sent, &[7; 3]].concat();
        assert!(received == expected && broadcast == expected);
    });
}

#[test]
fn a_large_send_waits_for_its_receive() {
    let [a, b] = pair();
    let send = a.queue().send(&message(1, LARGE).into(), 1, 0).unwrap();
    assert!(!send.is_done());
    expect(&b, 0, 0, 1, LARGE);
    send.wait().unwrap();
    assert_eq!(send.source(), None);
}

#[test]
fn one_tag_keeps_its_order_across_blocking_and_async_calls() {
    let rng = &mut Rng::with_seed(seed());
    let lens: Vec<_> = (0..300).map(|_| [0, 8, 8, 5000, 40 * KIB][rng.usize(..5)]).collect();
    on_each(&world(2), |group| {
        let rng = &mut Rng::with_seed(seed() + 1 + group.rank() as u64);
        let mut received = Vec::new();
        for (id, &len) in lens.iter().enumerate() {
            match (group.rank(), rng.bool()) {
                (0, true) => group.send(&message(id, len), 1, 3).unwrap(),
                (0, false) => drop(group.queue().send(&message(id, len).into(), 1, 3).unwrap()),
                (_, true) => expect(group, 0, 3, id, len),
                (_, false) => {
                    let data = room(len);
                    group.queue().recv(&data, 0, 3).unwrap();
                    received.push((id, data));
                }
            }
        }
        group.stream().synchronize().unwrap();
        for (id, data) in received {
            assert!(read(&data) == message(id, lens[id]), "TEST_SEED={}, message {id}", seed());
        }
    });
}

/// They outrun the eager budget, and their offers do not fit in the ring.
#[test]
fn hundreds_of_outstanding_tags_are_received_in_reverse() {
    let len = |id: usize| [0, 100, 100, 3000, 20 * KIB][id % 5];
    let groups = world(9);
    let send = |id: usize| groups[0].queue().send(&message(id, len(id)).into(), 1, id as u64);
    let sends: Vec<_> = (0..600).map(|id| send(id).unwrap()).collect();
    for id in (0..600).rev() {
        expect(&groups[1], 0, id as u64, id, len(id));
    }
    wait_all(&sends);
}

/// The receives of one tag are held by a stream, or by an earlier one that is.
#[test]
fn hundreds_of_held_receives_start_in_the_order_of_their_calls() {
    let ([a, b], side) = (pair(), Stream::new().unwrap());
    let (blocker, rng) = (hold(&side), &mut Rng::with_seed(seed()));
    let rooms: Vec<_> = (0..600).map(|_| Buffer::from(vec![0u64])).collect();
    let receive = |(id, data)| {
        let queue = if rng.u8(..8) == 0 { b.queue_on(&side) } else { b.queue() };
        let from = if rng.bool() { Source::Any } else { Source::Rank(0) };
        queue.recv(data, from, id as u64 % 7).unwrap()
    };
    let works: Vec<_> = rooms.iter().enumerate().map(receive).collect();
    (0..600).for_each(|id| a.send(&[id], 1, id % 7).unwrap());
    drop(blocker);
    wait_all(&works);
    assert!(rooms.iter().flat_map(read).eq(0..600), "TEST_SEED={}", seed());
}

#[test]
fn every_rank_receives_from_every_rank_before_it_sends() {
    let len = |tag: usize| [1, 1000, 70 * KIB][tag % 3];
    let id = |from: usize, to: usize, tag: usize| (tag * 4 + from) * 4 + to;
    on_each(&world(4), |group| {
        let (rank, queue) = (group.rank(), group.queue());
        let pairs = || (0..30).flat_map(|tag| (0..4).map(move |peer| (peer, tag)));
        let rooms: Vec<_> = pairs().map(|(_, tag)| room(len(tag))).collect();
        for ((peer, tag), data) in pairs().zip(&rooms) {
            queue.recv(data, peer, tag as u64).unwrap();
        }
        for (peer, tag) in pairs().rev() {
            queue.send(&message(id(rank, peer, tag), len(tag)).into(), peer, tag as u64).unwrap();
        }
        group.stream().synchronize().unwrap();
        for ((peer, tag), data) in pairs().zip(&rooms) {
            assert!(read(data) == message(id(peer, rank, tag), len(tag)), "{tag} from {peer}");
        }
    });
}

#[test]
fn a_receive_from_any_rank_names_the_sender() {
    on_each(&world(4), |group| {
        for len in [8, LARGE] {
            if group.rank() > 0 {
                for turn in 0..4 {
                    group.send(&message(group.rank() * 4 + turn, len), 0, len as u64).unwrap();
                }
                continue;
            }
            let (mut turns, data) = ([0; 4], room(len));
            for index in 0..12 {
                let from = if index % 2 == 0 {
                    let mut data = data.try_borrow_mut().unwrap();
                    group.recv(&mut data, Source::Any, len as u64).unwrap()
                } else {
                    let work = group.queue().recv(&data, Source::Any, len as u64).unwrap();
                    work.wait().unwrap();
                    work.source().unwrap()
                };
                assert!(read(&data) == message(from * 4 + turns[from], len));
                turns[from] += 1;
            }
            assert_eq!(turns, [0, 4, 4, 4]);
        }
    });
}

#[test]
fn the_earlier_of_two_receives_that_fit_gets_the_message() {
    let [a, b] = pair();
    let rooms = [room(1), room(1), room(1)];
    // The first is held up by its stream, and the others must not overtake it.
    let side = Stream::new().unwrap();
    let blocker = hold(&side);
    let works = [
        b.queue_on(&side).recv(&rooms[0], 0, 0).unwrap(),
        b.queue().recv(&rooms[1], Source::Any, 0).unwrap(),
        b.queue().recv(&rooms[2], 0, 0).unwrap(),
    ];
    (1..=3u8).for_each(|value| a.send(&[value], 1, 0).unwrap());
    assert!(!works[1].is_done());
    assert_eq!(works[1].source(), None);
    drop(blocker);
    wait_all(&works);
    assert_eq!(rooms.each_ref().map(read), [[1], [2], [3]]);
}

#[test]
fn sendrecv_goes_round_a_ring_and_along_a_line_at_any_length() {
    for (size, pool) in [(1, 0), (2, 8 * KIB * KIB), (3, 0)] {
        on_each(&builder().staging_bytes(pool).threads(size).unwrap(), |group| {
            let rank = group.rank();
            let (next, last) = ((rank + 1) % size, (rank + size - 1) % size);
            // The short ones of the last kind outrun the eager budget.
            for len in [0, 8, 16 * KIB, 16 * KIB + 1, LARGE].into_iter().chain([9 * KIB; 20]) {
                let (data, mut out) = (message(rank, len), vec![0; len]);
                group.sendrecv(&data, Some(next), &mut out, Some(last), 5, 5).unwrap();
                assert!(out == message(last, len), "{len} bytes round {size} ranks");

                let (to, from) = (Some(next).filter(|&to| to > rank), rank.checked_sub(1));
                let mut out = vec![7; len];
                group.sendrecv(&data, to, &mut out, from, rank as u64, Tag::Any).unwrap();
                assert!(out == from.map_or(vec![7; len], |from| message(from, len)));
            }
        });
    }
}

#[test]
fn sendrecv_meets_plain_calls_in_either_order() {
    on_each(&world(2), |group| {
        for (len, sends_first) in [(8, true), (8, false), (LARGE, true), (LARGE, false)] {
            if group.rank() == 0 {
                let mut out = vec![0f32; len];
                group.sendrecv(&message(1, len), Some(1), &mut out, Some(1), 1, 2).unwrap();
                assert!(out == vec![1.5; len]);
                continue;
            }
            sends_first.then(|| group.send(&vec![1.5f32; len], 0, 2).unwrap());
            expect(group, 0, 1, 1, len);
            (!sends_first).then(|| group.send(&vec![1.5f32; len], 0, 2).unwrap());
        }
    });
}

#[test]
fn a_sendrecv_that_is_refused_sends_nothing() {
    let [a, b] = pair();
    let refused = a.sendrecv(&[1], Some(1), &mut [0], Some(2), 0, 0);
    assert_fails(refused, ErrorKind::Invalid, &["there is no rank 2"]);
    a.send(&message(1, 4), 1, 0).unwrap();
    expect(&b, 0, 0, 1, 4);
}

#[test]
fn a_rank_sends_to_itself() {
    for groups in [world(1), builder().staging_bytes(0).threads(2).unwrap()] {
        let group = &groups[0];
        group.send(&message(1, 10), 0, 0).unwrap();
        expect(group, 0, 0, 1, 10);

        let send = group.queue().send(&message(2, LARGE).into(), 0, 0).unwrap();
        expect(group, 0, 0, 2, LARGE);
        send.wait().unwrap();

        let data = room(LARGE);
        let recv = group.queue().recv(&data, Source::Any, 0).unwrap();
        group.send(&message(3, LARGE), 0, 0).unwrap();
        recv.wait().unwrap();
        assert!(read(&data) == message(3, LARGE) && recv.source() == Some(0));
    }
}

#[test]
fn strided_views_pair_up_by_logical_index() {
    for pool in [0, 100 * KIB, 8 * KIB * KIB] {
        let groups = builder().staging_bytes(pool).threads(2).unwrap();
        for columns in [2, 20_001] {
            let len = 3 * columns;
            let source = Buffer::from_iter((0..len as u64).map(|value| [value; 3]));
            let target = groups[1].alloc::<[u64; 3]>(2 * len).unwrap();
            let transposed = source.strided(0, &[(columns, 1), (3, columns as isize)]).unwrap();
            let backwards = target.strided(2 * len - 1, &[(len, -2)]).unwrap();
            wait_all(&[
                groups[0].queue().send(&transposed, 1, 0).unwrap(),
                groups[1].queue().recv(&backwards, 0, 0).unwrap(),
            ]);
            let mut expected = vec![[0; 3]; 2 * len];
            for index in 0..len {
                expected[2 * (len - index) - 1] = [(index % 3 * columns + index / 3) as u64; 3];
            }
            assert!(read(&target) == expected, "{columns} columns, a pool of {pool}");
        }
    }
}

#[test]
fn transfers_and_collectives_do_not_wait_for_each_other() {
    on_each(&world(2), |group| {
        let (peer, sums) = (1 - group.rank(), Buffer::from(vec![1; LARGE]));
        let data = room(LARGE);
        let recv = group.queue().recv(&data, peer, 0).unwrap();
        group.barrier().unwrap();
        group.queue().barrier().unwrap().wait().unwrap();

        // Rank 1 enters the all-reduce only once it has rank 0's message.
        if group.rank() == 1 {
            recv.wait().unwrap();
        }
        let sum = group.queue().all_reduce(&sums, &sums, Op::Sum).unwrap();
        let send = group.queue().send(&message(peer, LARGE).into(), peer, 0).unwrap();
        wait_all(&[send, recv, sum]);
        assert!(read(&data) == message(group.rank(), LARGE) && read(&sums) == vec![2; LARGE]);
    });
}

#[test]
fn calls_that_share_a_buffer_take_turns() {
    let [a, b] = pair();
    let (relay, other) = (Buffer::from(vec![0; 3]), Buffer::from(vec![10; 3]));
    b.queue().recv(&relay, 0, 0).unwrap();
    b.queue().all_reduce(&relay, &relay, Op::Sum).unwrap();
    b.queue().send(&relay, 0, 1).unwrap();
    b.queue().recv(&relay, 0, 2).unwrap();

    a.send(&[7, 8, 9], 1, 2).unwrap();
    a.queue().all_reduce(&other, &other, Op::Sum).unwrap();
    a.send(&[1, 2, 3], 1, 0).unwrap();
    let mut back = [0; 3];
    a.recv(&mut back, 1, 1).unwrap();
    b.stream().synchronize().unwrap();
    assert_eq!((back, read(&relay)), ([11, 12, 13], vec![7, 8, 9]));
}

#[test]
fn threads_of_one_rank_transfer_at_once() {
    on_each(&world(2), |group| {
        in_threads(3, |tag| {
            for (id, len) in [10, 40 * KIB, 3000].repeat(10).into_iter().enumerate() {
                match (id + tag) % 2 == group.rank() {
                    true => group.send(&message(id, len), 1 - group.rank(), tag as u64).unwrap(),
                    false => expect(group, 1 - group.rank(), tag as u64, id, len),
                }
            }
        });
    });
}

#[test]
fn a_subgroup_has_its_own_ranks_and_tags() {
    on_each(&world(3)[1..], |group| {
        let sub = group.subgroup("reversed", &[2, 1]).unwrap();
        if sub.rank() == 0 {
            group.send(&message(1, 10), 1, 0).unwrap();
            sub.send(&message(2, 10), 1, 0).unwrap();
            sub.send(&message(3, LARGE), 1, 0).unwrap();
        } else {
            expect(&sub, 0, 0, 2, 10);
            expect(&sub, 0, 0, 3, LARGE);
            expect(group, 2, 0, 1, 10);
        }
    });
}
