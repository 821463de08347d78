//! In a group that spans hosts, only what goes to or comes from another host leaves the device.

use allfold::{ErrorKind, Op, Split};

use crate::harness::cases;
use crate::machine::{host_device_bytes, lacks_double, lacks_driver};
use crate::rank::{KIB, Rank};
use crate::routes::{HOSTS, Route};
use crate::support::read;
use crate::traffic::values;

const RANKS: usize = 6;
/// Of `u32`. A buffer has one for each rank.
const BLOCK: usize = 48 * KIB;

/// Each call, and the blocks that leave and enter the devices of the root's host, which has four of
/// the six ranks. Staged through the host, every block that a rank gives or gets does.
const CALLS: [(&str, [usize; 2], [usize; 2]); 9] = [
    ("send", [0, 0], [1, 1]),
    ("all_reduce", [6, 6], [24, 24]),
    ("reduce", [6, 6], [24, 6]),
    ("reduce_scatter", [6, 4], [24, 4]),
    ("all_gather", [4, 2], [4, 20]),
    ("broadcast", [6, 0], [6, 18]),
    ("gather", [0, 2], [3, 5]),
    ("scatter", [2, 0], [5, 3]),
    ("all_to_all", [8, 8], [20, 20]),
];

/// The bytes that leave and enter this process's device in one call.
fn bytes_copied_by(rank: &Rank, call: &str) -> [usize; 2] {
    let [input, output] = [0, 1].map(|salt| rank.values(salt, RANKS * BLOCK).unwrap());
    let [given, taken] = [&input, &output].map(|whole| whole.slice(..BLOCK).unwrap());
    let (queue, before) = (rank.queue(), host_device_bytes());
    let work = match call {
        "send" if rank.rank() == 0 => queue.send(&given, 1, 0),
        "send" if rank.rank() == 1 => queue.recv(&taken, 0, 0),
        "send" => return [0, 0],
        "all_reduce" => queue.all_reduce(&input, &output, Op::Sum),
        "reduce" => queue.reduce(&input, &output, Op::Sum, 0),
        "reduce_scatter" => queue.reduce_scatter(&input, &taken, Op::Sum, Split::Even),
        "all_gather" => queue.all_gather(&given, &output, Split::Even),
        "broadcast" => queue.broadcast(&input, &output, 0),
        "gather" => queue.gather(&given, &output, Split::Even, 0),
        "scatter" => queue.scatter(&input, &taken, Split::Even, 0),
        _ => queue.all_to_all(&input, Split::Even, &output, Split::Even),
    };
    work.unwrap().wait().unwrap();
    let after = host_device_bytes();
    [0, 1].map(|way| after[way] - before[way])
}

#[test]
fn what_ranks_of_one_host_exchange_stays_on_their_devices() {
    if lacks_double() {
        return;
    }
    const LAYOUT: &[usize] = &[0, 0, 1, 0, 1, 0];
    let rows = [
        (Route(&[], LAYOUT), true),
        (Route(&[("DOUBLE_DEVICES", "3"), ("ALLFOLD_CUDA_STAGING", "1M")], LAYOUT), true),
        (Route(&[("DOUBLE_DEVICES", "2"), ("DOUBLE_PEER_ACCESS", "0")], LAYOUT), false),
    ];
    for (route, is_linked) in cases(rows) {
        let mut ranks = route.job(RANKS).start(|me| {
            let rank = Rank::join(me);
            // The first call also moves the words that test each mapping.
            bytes_copied_by(&rank, "all_reduce");
            me.tell(CALLS.map(|(call, ..)| bytes_copied_by(&rank, call)));
        });
        let counts: Vec<[[usize; 2]; CALLS.len()]> =
            ranks.all().map(|rank| ranks.hear(rank)).collect();
        for (index, (call, linked, unlinked)) in CALLS.into_iter().enumerate() {
            let local_peers = counts.iter().zip(LAYOUT).filter(|(_, host)| **host == 0);
            let total =
                |way: usize| local_peers.clone().map(|(count, _)| count[index][way]).sum::<usize>();
            let blocks = if is_linked { linked } else { unlinked };
            assert_eq!([0, 1].map(total), blocks.map(|it| it * BLOCK * 4), "{call}, {route:?}");
        }
        ranks.finish();
    }
}

#[test]
fn ranks_of_one_host_that_disagree_hear_of_a_mismatch() {
    if lacks_driver() {
        return;
    }
    const LEN: usize = 20 * KIB;
    let listings = [
        ["all_reduce(sum, u32 x 81920, on cuda)", "rank 2", "all_reduce(sum, u32 x 81920)"],
        ["u32 x 81920, on cuda)", "rank 2", "u32 x 8, on cuda)"],
        ["gather(u32 x 20480 a rank", "rank 2", "gather(u32 x 20479 a rank"],
    ];
    let mut ranks = HOSTS.job(4).start(|me| {
        let world = Rank::join(me);
        for index in 0..listings.len() {
            let rank = Rank::new(world.group.subgroup("odd", &[0, 1, 2, 3]).unwrap());
            let (is_odd, queue) = (me.rank == 2, rank.queue());
            let data = match (is_odd, index) {
                (true, 0) => values(2, 0, 4 * LEN).into(),
                (true, 1) => rank.values(0, 8).unwrap(),
                _ => rank.values(0, 4 * LEN).unwrap(),
            };
            let own = rank.values(0, LEN - usize::from(is_odd)).unwrap();
            let work = match index {
                2 => queue.gather(&own, &data, Split::Even, 0),
                _ => queue.all_reduce(&data, &data, Op::Sum),
            };
            me.report(work.and_then(|work| work.wait()));
            let _ = rank.stream.synchronize();
            assert!(index == 2 || read(&data) == values(me.rank, 0, data.len()));
        }
        world.all_reduce(0, LEN).unwrap();
    });
    for listing in listings {
        ranks.expect(0..4, ErrorKind::Mismatch, &[2], &listing);
    }
    ranks.finish();
}
