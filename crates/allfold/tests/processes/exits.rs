//! Which calls a rank's exit fails, and who is named for it.

use allfold::ErrorKind;

use crate::harness::{Job, cases};
use crate::system::exit_at_once;
use crate::traffic::{LENGTHS, assert_from, values};

#[test]
fn a_root_may_broadcast_and_exit_at_once() {
    for round in cases(0..18) {
        let (root, len, is_shared) = (round / 6, LENGTHS[round % 3], round % 2 == 1);
        Job::of(3).run(|me| {
            let (world, data) = (me.join(), values(me.rank, 1, len));
            let buffer = if is_shared { world.alloc(len).unwrap() } else { data.clone().into() };
            buffer.try_borrow_mut().unwrap().copy_from_slice(&data);
            match is_shared {
                true => world.queue().broadcast(&buffer, &buffer, root).unwrap().wait().unwrap(),
                false => world.broadcast(&mut buffer.try_borrow_mut().unwrap(), root).unwrap(),
            }
            if me.rank == root {
                exit_at_once(0);
            }
            assert_from(&buffer.try_borrow().unwrap(), root, 1);
            world.shutdown().unwrap();
        });
    }
}

#[test]
fn a_rank_may_send_and_exit_at_once() {
    for (round, len) in cases(LENGTHS.repeat(4).into_iter().enumerate()) {
        let (sender, is_eager) = (round % 2, len < LENGTHS[2]);
        let ranks = Job::of(2).start(|me| {
            let (world, mut data) = (me.join(), values(me.rank, 1, len));
            if me.rank == sender {
                world.send(&data, 1 - sender, 0).unwrap();
                exit_at_once(0);
            }
            if is_eager {
                me.hold();
            }
            world.recv(&mut data, sender, 0).unwrap();
            assert_from(&data, sender, 1);
            assert_eq!(world.recv(&mut data, sender, 0).unwrap_err().kind(), ErrorKind::Dead);
        });
        ranks.finish_only([sender]);
        if is_eager {
            ranks.release([1 - sender]);
        }
        ranks.finish();
    }
}

#[test]
fn a_rank_that_exits_after_a_verdict_passes_its_cause_on() {
    for is_orderly in cases([true, false]) {
        // Rank 0 needs only rank 1, which needs rank 2.
        let mut ranks = Job::of(3).start(|me| {
            let world = me.join();
            let dp = (me.rank < 2).then(|| world.subgroup("dp", &[0, 1]).unwrap());
            let tp = (me.rank > 0).then(|| world.subgroup("tp", &[1, 2]).unwrap());
            world.barrier().unwrap();
            match (&dp, &tp) {
                (_, Some(tp)) if me.rank == 1 => _ = me.report(tp.barrier()),
                (Some(dp), _) => return me.report_verdict(dp, dp.barrier()),
                _ => exit_at_once(3),
            }
            if !is_orderly {
                exit_at_once(0);
            }
        });
        let death = format!("{} died", ranks.process_of(2));
        ranks.expect([1], ErrorKind::Dead, &[1], &[&death, "group \"tp\""]);
        ranks.expect([0], ErrorKind::Dead, &[], &[&death, "group \"tp\""]);
        ranks.finish_only(0..2);
    }
}

#[test]
fn a_rank_exits_around_the_forming_of_a_subgroup() {
    let moments = [true, false].into_iter();
    for (has_formed, is_orderly) in cases(moments.flat_map(|at| [(at, true), (at, false)])) {
        let mut ranks = Job::of(4).start(|me| {
            let world = me.join();
            if me.rank == 0 {
                return me.hold();
            }
            let form = || world.subgroup("tp", &[3, 1, 2]);
            if me.rank != 3 {
                return drop(me.report(form().and_then(|tp| tp.barrier())));
            }
            let _tp = has_formed.then(|| form().unwrap());
            if !is_orderly {
                exit_at_once(0);
            }
        });
        let kind = if is_orderly { ErrorKind::Aborted } else { ErrorKind::Dead };
        ranks.expect(1..3, kind, &[0], &["\"tp\"", &ranks.process_of(3)]);
        ranks.finish_only(1..4);
    }
}
