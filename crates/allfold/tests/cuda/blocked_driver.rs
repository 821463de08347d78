//! A driver call that does not return, as may happen behind any stream that is stuck.

use std::time::Duration;

use allfold::{ErrorKind, Op};

use crate::harness::{cases, eventually};
use crate::machine::{Hold, lacks_double};
use crate::rank::{KIB, Rank, wait_all};
use crate::routes::{DEVICE, HOSTS, PINNED, TCP};
use crate::support::{MOMENT, assert_fails, read};
use crate::traffic::{assert_from, assert_sum};

#[test]
fn a_first_call_is_queued_and_its_timed_wait_ends_while_memory_is_set_up() {
    if lacks_double() {
        return;
    }
    let rows = [
        (DEVICE, 2, c"cuMemCreate"),
        (DEVICE, 2, c"cuMemImportFromShareableHandle"),
        (PINNED, 2, c"cuMemHostAlloc"),
        (TCP, 2, c"cuMemHostAlloc"),
        (HOSTS, 4, c"cuMemCreate"),
        (HOSTS, 4, c"cuMemImportFromShareableHandle"),
    ];
    // Two of the messages are streamed, and one is eager.
    const LENS: [usize; 3] = [300 * KIB, 1, 20 * KIB];
    for (route, size, function) in cases(rows) {
        println!("{function:?}, {route:?}");
        let mut ranks = route.job(size).start(|me| {
            let rank = Rank::join(me);
            let whole = rank.values(0, 3 * LENS[0]).unwrap();
            let (sum, queue) = (rank.values(0, LENS[0]).unwrap(), rank.group.queue());
            let [to, from] =
                [2.min(size - 1), size - 2.min(size - 1)].map(|it| (me.rank + it) % size);
            let inboxes = LENS.map(|len| rank.device.alloc::<u32>(len).unwrap());

            let hold = Hold::begin(function);
            let mut works = Vec::new();
            for inbox in &inboxes {
                works.push(queue.recv(inbox, from, 0).unwrap());
                works.push(queue.send(&whole.slice(..inbox.len()).unwrap(), to, 0).unwrap());
            }
            let summed = rank.queue().all_reduce(&sum, &sum, Op::Sum).unwrap();
            assert_fails(summed.wait_timeout(MOMENT), ErrorKind::TimedOut, &[]);
            for work in &works {
                let _ = work.wait_timeout(Duration::from_millis(1));
            }
            me.pause();
            drop(hold);

            works.push(summed);
            wait_all(&works);
            assert_sum(&read(&sum), size, 0);
            inboxes.iter().for_each(|inbox| assert_from(&read(inbox), from, 0));
        });
        ranks.meet();
        ranks.release(0..size);
        ranks.finish();
    }
}

#[test]
fn a_rank_that_is_stuck_in_the_driver_still_queues_sends_and_keeps_their_deadline() {
    if lacks_double() {
        return;
    }
    let mut ranks = DEVICE.job(2).start(|me| {
        let rank = Rank::join(me);
        let (data, queue) = (rank.values(0, 10).unwrap(), rank.group.queue());
        if me.rank == 1 {
            me.report(queue.recv(&data, 0, 0).and_then(|work| work.wait()));
            return;
        }
        let hold = Hold::begin(c"cuMemcpyAsync");
        rank.group.set_timeout(Duration::from_millis(300));
        let first = queue.send(&data, 1, 0).unwrap();
        eventually("the progress thread is in the driver", || hold.has_caught_a_call());
        let second = queue.send(&data, 1, 1).unwrap();
        me.pause();
        drop(hold);
        for work in [first, second] {
            eventually("the send ends", || work.is_done());
        }
    });
    ranks.hear::<()>(0);
    // Rank 1's own deadline is far off, and would say that rank 0 has not made the call.
    ranks.expect([1], ErrorKind::Late, &[0], &["after 300ms", "its own stream or GPU"]);
    ranks.release([0]);
    ranks.finish();
}

#[test]
fn a_rank_that_is_stuck_in_the_middle_of_a_collective_is_the_only_one_named() {
    if lacks_double() {
        return;
    }
    let mut ranks = DEVICE.job(3).start(|me| {
        let rank = Rank::join(me);
        rank.all_reduce(0, 100 * KIB).unwrap();
        let data = rank.values(0, 100 * KIB).unwrap();
        let hold = (me.rank == 2).then(|| Hold::begin(c"cuLaunchKernel"));
        if me.rank == 0 {
            rank.group.set_timeout(Duration::from_secs(1));
        }
        // Nothing waits on rank 1, so it tells nobody whom it needs.
        let summed = rank.queue().all_reduce(&data, &data, Op::Sum).unwrap();
        if me.rank == 0 {
            me.report(summed.wait());
        }
        me.pause();
        drop(hold);
    });
    ranks.expect([0], ErrorKind::Late, &[2], &["has not done its part"]);
    ranks.meet();
    ranks.release(0..3);
    ranks.finish();
}

#[test]
fn a_rank_that_dies_while_memory_is_set_up_is_named() {
    if lacks_double() {
        return;
    }
    let routes = [(DEVICE, 2), (HOSTS, 4)];
    let functions = [c"cuMemCreate", c"cuMemImportFromShareableHandle"];
    let rows = routes.into_iter().flat_map(|route| functions.map(|function| (route, function)));
    for ((route, size), function) in cases(rows) {
        println!("{function:?}, {route:?}");
        let mut ranks = route.job(size).start(|me| {
            let rank = Rank::join(me);
            let data = rank.values(0, 300 * KIB).unwrap();
            let hold = (me.rank == 1).then(|| Hold::begin(function));
            let summed = rank.queue().all_reduce(&data, &data, Op::Sum).unwrap();
            if let Some(hold) = &hold {
                eventually("the set-up is in the driver", || hold.has_caught_a_call());
            }
            me.tell(());
            me.report(summed.wait().and_then(|()| rank.group.barrier()));
        });
        ranks.meet();
        ranks.kill(1);
        ranks.expect(ranks.all_but(1), ErrorKind::Dead, &[1], &[]);
        ranks.finish_only(ranks.all_but(1));
    }
}
