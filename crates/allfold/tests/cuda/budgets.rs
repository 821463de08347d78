//! How much device memory a rank takes. Only the double counts that for each process.

use allfold::Op;

use crate::driver::used_bytes;
use crate::harness::{cases, eventually};
use crate::machine::{device_of, lacks_double};
use crate::rank::{MIB, Rank, assert_filled, wait_all};
use crate::routes::{DEVICE, NO_SHARING, PINNED, Route};

#[test]
fn staging_is_bounded_and_given_back() {
    if lacks_double() {
        return;
    }
    const SMALL: Route = Route(&[("ALLFOLD_CUDA_STAGING", "4M")], &[]);
    let rows = [
        (DEVICE, 1..=64 * MIB, 72),
        (SMALL, 1..=4 * MIB, 5),
        (PINNED, 0..=0, 1),
        (NO_SHARING, 0..=0, 1),
    ];
    for (route, budget, mib) in cases(rows) {
        route.job(2).run(|me| {
            let device = device_of(0);
            let data = device.upload(&vec![me.rank as u8 + 1; mib * MIB]).unwrap();
            let before = used_bytes(&device);

            let world = Rank::join(me);
            let subgroup = |_| Rank::new(world.group.subgroup("one of many", &[0, 1]).unwrap());
            let ranks: Vec<_> = (0..16).map(subgroup).collect();
            let share = data.len() / ranks.len();
            let sum = |(index, rank): (usize, &Rank)| {
                let part = data.slice(index * share..(index + 1) * share).unwrap();
                rank.queue().all_reduce(&part, &part, Op::Sum).unwrap()
            };
            let mut most = 0;
            let mut watch = |works: Vec<allfold::Work>| {
                eventually("the calls end", || {
                    most = most.max(used_bytes(&device) - before);
                    works.iter().all(|work| work.is_done())
                });
                wait_all(&works);
            };
            watch(ranks.iter().enumerate().map(sum).collect());
            watch(vec![world.queue().all_reduce(&data, &data, Op::Sum).unwrap()]);
            assert_filled(&data, 6);
            assert!(budget.contains(&most), "{most} bytes with {route:?}");

            drop((ranks, world));
            eventually("the staging is given back", || used_bytes(&device) == before);
        });
    }
}
