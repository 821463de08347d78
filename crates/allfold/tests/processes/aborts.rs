//! Ranks that give up: by `abort`, an interrupt, leaving or a panic.

use std::sync::atomic::{AtomicBool, Ordering};

use allfold::{ErrorKind, interruptible};

use crate::harness::{Job, cases};
use crate::traffic::{self, LENGTHS, Mix};

#[test]
fn an_abort_fails_the_calls_under_way_with_its_reason() {
    let mut ranks = Job::of(3).start(|me| {
        let world = me.join();
        std::thread::scope(|scope| {
            if me.rank == 1 {
                scope.spawn(|| (me.hold(), world.abort("the loss is NaN")));
            }
            let mut mix = Mix::new(&world, 3);
            mix.run(10).and_then(|()| world.barrier()).unwrap();
            me.tell(());
            me.report_verdict(&world, mix.run(usize::MAX));
        });
    });
    ranks.meet();
    ranks.release([1]);
    ranks.expect(0..3, ErrorKind::Aborted, &[1], &[&ranks.process_of(1), "the loss is NaN"]);
    ranks.finish();
}

#[test]
fn an_interrupted_blocking_call_aborts_the_group() {
    static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    for is_collective in cases([true, false]) {
        let mut ranks = Job::of(3).start(|me| {
            let world = me.join();
            if me.rank != 0 {
                return me.report_verdict(&world, world.recv(&mut [0u8], 0, 0));
            }
            let call = || match is_collective {
                true => traffic::all_reduce(&world, 0, LENGTHS[2]),
                false => world.recv(&mut [0u8], 1, 0).map(drop),
            };
            // The second check interrupts it.
            me.report(interruptible(|| IS_INTERRUPTED.swap(true, Ordering::Relaxed), call));
            me.report_verdict(&world, world.barrier());
        });
        ranks.expect([0], ErrorKind::Interrupted, &[], &[]);
        ranks.expect(0..3, ErrorKind::Aborted, &[0], &[&ranks.process_of(0), "interrupted"]);
        ranks.finish();
    }
}

#[test]
fn a_rank_that_leaves_or_panics_while_it_is_needed_has_aborted() {
    for how in cases(["returns", "shuts down", "panics"]) {
        let mut ranks = Job::of(3).start(|me| {
            let world = me.join();
            world.barrier().unwrap();
            match (me.rank, how) {
                (2, "returns") => {}
                (2, "shuts down") => (world.shutdown().unwrap(), me.hold()).1,
                (2, _) => panic!("on purpose"),
                _ => me.report_verdict(&world, world.barrier()),
            }
        });
        let phrases = ["barrier #2", &ranks.process_of(2), "left the group"];
        ranks.expect(0..2, ErrorKind::Aborted, &[2], &phrases);
        ranks.finish_only(0..2);
    }
}
