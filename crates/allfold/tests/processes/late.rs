//! Ranks that are alive, and don't make the call.

use std::time::Duration;

use allfold::{ErrorKind, Op, Tag};

use crate::harness::{Failure, Job, cases};
use crate::traffic::LENGTHS;

const TIMEOUT: Duration = Duration::from_secs(1);

#[test]
fn a_rank_that_never_calls_is_named_in_a_warning_and_then_in_the_error() {
    let mut ranks = Job::of(3).env("ALLFOLD_WARN_AFTER", "300ms").start(|me| {
        let world = me.join();
        world.barrier().unwrap();
        world.broadcast(&mut [0i64; 5], 2).unwrap();
        me.pause();
        std::thread::scope(|scope| {
            // The deadline comes only once the parent has seen the warning.
            if me.rank == 0 {
                scope.spawn(|| (me.hold(), world.set_timeout(TIMEOUT)));
            }
            me.report_verdict(&world, world.all_reduce(&mut [1f32; 100], Op::Sum));
        });
    });
    ranks.meet();
    ranks.release([0, 2]);
    let culprit = ranks.process_of(1);
    let phrases = [
        "all_reduce #3 on group \"world\"",
        &format!("{culprit} is alive, but has not entered the call"),
        "was #2, broadcast(i64 x 5, root 2)",
    ];
    for rank in [0, 2] {
        phrases.iter().for_each(|phrase| ranks.await_stderr(rank, phrase));
    }
    ranks.release([0]);
    ranks.expect([0, 2], ErrorKind::Late, &[1], &phrases);
    ranks.finish_only([0, 2]);
    print!("{}", ranks.stderr(0));
    assert_eq!(ranks.stderr(0).matches("in all_reduce #3").count(), 1, "it warns once");

    ranks.release([1]);
    ranks.expect([1], ErrorKind::Late, &[1], &phrases);
    ranks.finish();
}

#[test]
fn a_rank_that_never_sends_or_receives_is_late() {
    for receives in cases([true, false]) {
        let mut ranks = Job::of(2).start(|me| {
            let (world, mut data) = (me.join(), vec![0u8; 1 << 20]);
            world.set_timeout(TIMEOUT / 4);
            match me.rank {
                1 => me.hold(),
                _ if receives => me.report_verdict(&world, world.recv(&mut data, 1, 0)),
                _ => me.report_verdict(&world, world.send(&data, 1, 0)),
            }
        });
        ranks.expect([0], ErrorKind::Late, &[1], &[&ranks.process_of(1), "the matching call"]);
        ranks.finish_only([0]);
    }
}

#[test]
fn a_receive_or_a_probe_that_times_out_lists_the_waiting_messages() {
    for probes in cases([false, true]) {
        let mut ranks = Job::of(3).start(|me| {
            let world = me.join();
            match me.rank {
                1 => world.send(&[1f32; 3], 0, 7).unwrap(),
                2 => (0..10).for_each(|tag| world.send(&[1i64], 0, tag).unwrap()),
                _ => {}
            }
            me.pause();
            world.set_timeout(TIMEOUT / 2);
            match me.rank {
                0 if probes => me.report_verdict(&world, world.probe(1, 3)),
                0 => me.report_verdict(&world, world.recv(&mut [0f32; 3], 1, 3)),
                _ => me.hold(),
            }
        });
        ranks.meet();
        ranks.release(0..3);
        let phrases = [
            if probes { "probe on group" } else { "recv on group" },
            "has not made the matching call with tag 3",
            "rank 0 are waiting for a receive:\n    f32 x 3 from rank 1 with tag 7\n",
            "i64 x 1 from rank 2 with tag 6\n    and 3 more",
        ];
        ranks.expect([0], ErrorKind::Late, &[1], &phrases);
        ranks.finish_only([0]);
    }
}

#[test]
fn ranks_that_all_send_first_are_warned_of_the_cycle() {
    let mut ranks = Job::of(3).env("ALLFOLD_WARN_AFTER", "400ms").start(|me| {
        let world = me.join();
        me.pause();
        std::thread::scope(|scope| {
            // The deadline comes only once the parent has seen the warnings.
            if me.rank == 0 {
                scope.spawn(|| (me.hold(), world.set_timeout(TIMEOUT)));
            }
            me.report_verdict(&world, world.send(&vec![0u8; 1 << 20], (me.rank + 1) % 3, 7));
        });
    });
    ranks.meet();
    // Rank 0 has its first warning before the cycle closes.
    ranks.release([0]);
    ranks.await_stderr(0, "has not made the matching call with tag 7");
    ranks.release([1, 2]);
    let phrases = ["waits in send on group \"world\" with tag 7", "form a cycle", "use sendrecv"];
    for rank in 0..3 {
        phrases.iter().for_each(|phrase| ranks.await_stderr(rank, phrase));
    }
    ranks.release([0]);
    ranks.expect(0..3, ErrorKind::Late, &[0, 1, 2], &phrases);
    ranks.finish();
    assert_eq!(ranks.stderr(0).matches("has waited").count(), 2);
}

#[test]
fn probes_and_sendrecv_name_a_rank_that_dies() {
    for call in cases(0..4) {
        let mut ranks = Job::of(3).start(|me| {
            let world = me.join();
            (me.rank == 1).then(|| world.send(&[5u8], 0, 9).unwrap());
            me.pause();
            if me.rank > 0 {
                return me.hold();
            }
            // What the rank had sent is still found.
            assert_eq!(world.recv_vec::<u8>(1, Tag::Any, 1).unwrap().0, [5]);
            let poll = || std::iter::repeat_with(|| world.try_probe(1, Tag::Any));
            let outcome = match call {
                0 => world.probe(1, Tag::Any).map(drop),
                1 => poll().find_map(Result::transpose).unwrap().map(drop),
                2 => world.sendrecv(&[0u8], Some(2), &mut [0u8], Some(1), 0, 0),
                _ => world.sendrecv(&vec![0u8; 1 << 20], Some(1), &mut [0u8], Some(2), 0, 0),
            };
            me.report_verdict(&world, outcome);
        });
        ranks.meet();
        ranks.kill(1);
        ranks.release([0, 2]);
        let Failure { ranks: culprits, text, .. } = ranks.hear(0);
        assert!(culprits == [1] && text.contains(&ranks.process_of(1)), "{text}");
        ranks.finish_only([0]);
    }
}

#[test]
fn waits_are_followed_across_groups_to_the_real_culprit() {
    // Rank 0 waits for rank 1, which waits for rank 2. A non-member has no rank in the group.
    for (members, blamed) in cases([(&[0, 1, 2][..], &[2][..]), (&[0, 1], &[])]) {
        let mut ranks = Job::of(3).start(|me| {
            let world = me.join();
            let dp = members.contains(&me.rank).then(|| world.subgroup("dp", members).unwrap());
            let tp = (me.rank > 0).then(|| world.subgroup("tp", &[1, 2]).unwrap());
            world.barrier().unwrap();
            match (me.rank, &dp, &tp) {
                (0, Some(dp), _) => {
                    dp.set_timeout(TIMEOUT);
                    me.report_verdict(dp, dp.barrier());
                }
                (1, _, Some(tp)) => tp.barrier().unwrap(),
                _ => me.hold(),
            }
        });
        let (chain, culprit) = ("waits in barrier #1 on group \"tp\"", ranks.process_of(2));
        ranks.expect([0], ErrorKind::Late, blamed, &[chain, &culprit]);
        ranks.finish_only([0]);
    }
}

#[test]
fn a_cycle_of_waits_is_reported() {
    let mut ranks = Job::of(2).start(|me| {
        let world = me.join();
        let groups = ["a", "b"].map(|name| world.subgroup(name, &[0, 1]).unwrap());
        groups[0].set_timeout(TIMEOUT);
        me.report_verdict(&groups[me.rank], groups[me.rank].barrier());
    });
    ranks.expect(0..2, ErrorKind::Late, &[0, 1], &["cycle", "group \"a\"", "group \"b\""]);
    ranks.finish();
}

#[test]
fn a_call_from_before_the_verdict_still_has_its_deadline() {
    // Rank 1 ends call #1 and aborts, which fails the calls from #2 on. The root is still in #1,
    // since the frozen rank 2 has yet to read the buffer that it lends.
    let mut ranks = Job::here(3).start(|me| {
        let world = me.join();
        let data = world.alloc::<u32>(LENGTHS[2]).unwrap();
        let broadcast = || world.queue().broadcast(&data, &data, 0).unwrap();
        let entered = (me.rank == 2).then(broadcast);
        assert!(entered.is_none_or(|work| !work.is_done()));
        me.pause();
        match me.rank {
            0 => {
                world.set_timeout(TIMEOUT);
                me.report_verdict(&world, broadcast().wait());
            }
            _ => {
                broadcast().wait().unwrap();
                world.abort("on purpose");
                me.pause();
            }
        }
    });
    ranks.meet();
    ranks.stop(2);
    ranks.release(0..2);
    ranks.hear::<()>(1);
    let Failure { kind, ranks: culprits, text, .. } = ranks.hear(0);
    let suspects = [(ErrorKind::Aborted, 1), (ErrorKind::Unreachable, 2), (ErrorKind::Late, 2)];
    assert!(suspects.iter().any(|&(as_, rank)| kind == as_ && culprits == [rank]), "{text}");
    assert!(text.contains("broadcast #1"), "{text}");
    ranks.finish_only([0]);
}
