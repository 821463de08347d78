//! Programs that would hang if one call could hold up an unrelated one.

use allfold::{Buffer, Op};

use crate::harness::{Job, cases};
use crate::traffic::{self, LENGTHS, Mix, assert_from, assert_sum, values};

/// The default pool, and none.
const POOLS: [&str; 2] = ["8M", "0"];

#[test]
fn two_groups_are_called_in_opposite_orders() {
    for pool in cases(POOLS) {
        Job::of(2).env("ALLFOLD_STAGING", pool).run(|me| {
            let world = me.join();
            let groups = ["a", "b"].map(|name| world.subgroup(name, &[0, 1]).unwrap());
            let (first, second) = (me.rank, 1 - me.rank);
            for len in LENGTHS.repeat(5) {
                let data = Buffer::from(values(me.rank, first as u32, len));
                let work = groups[first].queue().all_reduce(&data, &data, Op::Sum).unwrap();
                traffic::all_reduce(&groups[second], second as u32, len).unwrap();
                work.wait().unwrap();
                assert_sum(&data.try_borrow().unwrap(), 2, first as u32);
            }
        });
    }
}

#[test]
fn one_group_runs_while_others_wait_on_a_frozen_rank() {
    // The pool has 64 parts, and each stuck call keeps at least one while there are any.
    for stuck in cases([1, 70]) {
        let mut ranks = Job::of(3).start(|me| {
            let world = me.join();
            let groups: Vec<_> =
                (0..stuck).map(|_| world.subgroup("stuck", &[0, 1, 2]).unwrap()).collect();
            let pair = (me.rank < 2).then(|| world.subgroup("pair", &[0, 1]).unwrap());
            me.pause();
            let start = |group: &allfold::Group| {
                let data = Buffer::from(values(me.rank, 9, 100_000));
                let work = group.queue().all_reduce(&data, &data, Op::Sum).unwrap();
                // Polling enters the call, which takes its slots.
                assert!(!work.is_done() || me.rank == 2);
                (work, data)
            };
            let calls: Vec<_> = groups.iter().map(start).collect();
            if let Some(pair) = &pair {
                traffic::all_reduce(pair, 1, 4 << 20).unwrap();
                Mix::new(pair, 4).run(60).unwrap();
                me.tell(());
            }
            for (work, data) in calls {
                work.wait().unwrap();
                assert_sum(&data.try_borrow().unwrap(), 3, 9);
            }
        });
        ranks.meet();
        ranks.stop(2);
        ranks.release(0..3);
        (0..2).for_each(|rank| ranks.hear(rank));
        ranks.resume(2);
        ranks.finish();
    }
}

#[test]
fn both_ranks_receive_and_then_send() {
    for pool in cases(POOLS) {
        Job::of(2).env("ALLFOLD_STAGING", pool).run(|me| {
            let (world, peer) = (me.join(), 1 - me.rank);
            for len in LENGTHS.repeat(5) {
                let inbox = Buffer::from(vec![0; len]);
                let receive = world.queue().recv(&inbox, peer, 0).unwrap();
                let send = world.queue().send(&values(me.rank, 5, len).into(), peer, 0).unwrap();
                receive.wait().and(send.wait()).unwrap();
                assert_from(&inbox.try_borrow().unwrap(), peer, 5);
            }
            world.shutdown().unwrap();
        });
    }
}
