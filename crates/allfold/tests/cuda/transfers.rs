//! Sends and receives. `values` runs [`exchange`] between processes, on each route.

use allfold::{Buffer, Op, Source};
use fastrand::Rng;

use crate::machine::beside_others;
use crate::rank::{KIB, MIB, Rank, builder, on_each, pair, wait_all};
use crate::support::{read, seed};

/// More bytes than an eager message has, and than the slots of a small pool hold.
const LARGE: usize = 400 * KIB + 1;

/// More than the two pinned windows of a transfer hold.
const HUGE: usize = 3 * MIB + 5;

fn message(id: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed() + id as u64).fill(&mut bytes);
    bytes
}

fn place(rank: &Rank, bytes: Vec<u8>, is_on_device: bool) -> Buffer<u8> {
    if is_on_device { rank.device.upload(&bytes).unwrap() } else { bytes.into() }
}

/// Each rank sends to the next, at each length, with both ends on the device and with only one.
pub fn exchange(rank: &Rank) {
    let (own, size, queue) = (rank.rank(), rank.group.size(), rank.queue());
    let (from, to) = ((own + size - 1) % size, (own + 1) % size);
    let rng = &mut Rng::with_seed(seed());
    for ends in [[true, true], [true, false], [false, true]] {
        let lens = [0, 1, rng.usize(2..4 * KIB), rng.usize(4 * KIB..80 * KIB), LARGE, HUGE];
        let start = |len: usize| {
            let (outbox, room) = (
                place(rank, message(own + len, len), ends[0]),
                place(rank, vec![9; len + 4], ends[1]),
            );
            let receive = queue.recv(&room.slice(3..3 + len).unwrap(), from, 0).unwrap();
            ([queue.send(&outbox, to, 0).unwrap(), receive], outbox, room)
        };
        for (works, outbox, room) in lens.map(start) {
            wait_all(&works);
            let len = outbox.len();
            let expected = [vec![9; 3], message(from + len, len), vec![9]].concat();
            assert!(read(&room) == expected, "{len} bytes, on the device: {ends:?}");
            assert!(read(&outbox) == message(own + len, len), "the send changed its buffer");
        }
    }
}

#[test]
fn to_itself_on_one_host_and_across_hosts() {
    let Some(_turn) = beside_others() else { return };
    for hosts in [&[0][..], &[0, 0], &[0, 0, 1]] {
        on_each(&builder().threads_on_hosts(hosts).unwrap(), exchange);
    }
}

#[test]
fn a_small_send_ends_before_its_receive_begins() {
    let Some(turn) = beside_others() else { return };
    let [a, b] = pair(&turn.device);
    let (data, room) = (place(&a, vec![1, 2, 3], true), place(&b, vec![0; 3], true));
    a.queue().send(&data, 1, 0).unwrap().wait().unwrap();
    data.copy_from(&[4, 5, 6]).unwrap();
    a.queue().send(&data, 1, 0).unwrap().wait().unwrap();
    b.queue().recv(&room, 0, 0).unwrap().wait().unwrap();
    let mut plain = [0u8; 3];
    b.group.recv(&mut plain, 0, 0).unwrap();
    assert_eq!((read(&room), plain), (vec![1, 2, 3], [4, 5, 6]));
}

#[test]
fn a_receive_from_any_rank_names_the_sender_and_keeps_its_order() {
    let Some(_turn) = beside_others() else { return };
    on_each(&builder().threads_on_hosts(&[0, 0, 0, 1]).unwrap(), |rank| {
        for len in [8, LARGE] {
            let send = |turn| {
                let data = place(rank, message(rank.rank() * 2 + turn, len), true);
                rank.queue().send(&data, 0, len as u64).unwrap()
            };
            if rank.rank() > 0 {
                wait_all(&[0, 1].map(send));
                continue;
            }
            let (mut turns, room) = ([0; 4], place(rank, vec![0; len], true));
            for _ in 0..6 {
                let work = rank.queue().recv(&room, Source::Any, len as u64).unwrap();
                work.wait().unwrap();
                let from = work.source().unwrap();
                assert!(read(&room) == message(from * 2 + turns[from], len), "from {from}");
                turns[from] += 1;
            }
            assert_eq!(turns, [0, 2, 2, 2]);
        }
    });
}

#[test]
fn more_outstanding_tags_than_there_are_slots_are_received_in_reverse() {
    let Some(turn) = beside_others() else { return };
    let [a, b] = pair(&turn.device);
    let len = |id: usize| [100, 20 * KIB, 100 * KIB][id % 3];
    let send = |id| a.queue().send(&place(&a, message(id, len(id)), true), 1, id as u64).unwrap();
    let sends: Vec<_> = (0..90).map(send).collect();
    for id in (0..90).rev() {
        let room = b.device.alloc::<u8>(len(id)).unwrap();
        b.queue().recv(&room, 0, id as u64).unwrap().wait().unwrap();
        assert!(read(&room) == message(id, len(id)), "message {id}");
    }
    wait_all(&sends);
}

#[test]
fn strided_views_pair_up_by_logical_index() {
    let Some(_turn) = beside_others() else { return };
    for (hosts, columns) in [([0, 0], 2), ([0, 0], 20_001), ([0, 1], 20_001)] {
        on_each(&builder().threads_on_hosts(&hosts).unwrap(), |rank| {
            let len = 3 * columns;
            if rank.rank() == 0 {
                let values: Vec<_> = (0..len as u64).map(|value| [value; 3]).collect();
                let source = rank.device.upload(&values).unwrap();
                let transposed = source.strided(0, &[(columns, 1), (3, columns as isize)]).unwrap();
                return rank.queue().send(&transposed, 1, 0).unwrap().wait().unwrap();
            }
            let target = rank.device.alloc::<[u64; 3]>(2 * len).unwrap();
            let backwards = target.strided(2 * len - 1, &[(len, -2)]).unwrap();
            rank.queue().recv(&backwards, 0, 0).unwrap().wait().unwrap();
            let mut expected = vec![[0; 3]; 2 * len];
            for index in 0..len {
                expected[2 * (len - index) - 1] = [(index % 3 * columns + index / 3) as u64; 3];
            }
            assert!(read(&target) == expected, "{columns} columns on hosts {hosts:?}");
        });
    }
}

#[test]
fn calls_that_share_a_buffer_take_turns() {
    let Some(turn) = beside_others() else { return };
    for len in [3, LARGE] {
        let [a, b] = pair(&turn.device);
        let [relay, first, term, last, back] =
            [0, 1, 10, 7, 0].map(|value| place(&a, vec![value; len], true));
        b.queue().recv(&relay, 0, 0).unwrap();
        b.queue().all_reduce(&relay, &relay, Op::Sum).unwrap();
        b.queue().send(&relay, 0, 1).unwrap();
        b.queue().recv(&relay, 0, 2).unwrap();

        a.queue().send(&last, 1, 2).unwrap();
        a.queue().all_reduce(&term, &term, Op::Sum).unwrap();
        a.queue().send(&first, 1, 0).unwrap();
        a.queue().recv(&back, 1, 1).unwrap();
        a.stream.synchronize().and_then(|()| b.stream.synchronize()).unwrap();
        assert!(read(&back) == vec![11; len] && read(&relay) == vec![7; len], "{len} bytes");
    }
}
