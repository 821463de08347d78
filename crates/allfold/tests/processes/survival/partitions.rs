//! Hosts that are alive, and cannot reach each other.

use allfold::ErrorKind;

use super::{Trainer, expect_excluded, meet, survivors, with_quorum};
use crate::harness::{Failure, Job, cases, sleep_ms};
use crate::network::{BOTH_WAYS, is_unavailable};
use crate::traffic::{self, Mix};

#[test]
fn resetting_every_connection_leaves_only_the_half_with_rank_0_training() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(&[1, 0, 1, 0]).start(|me| {
        let world = me.join();
        let mut mix = Mix::new(&world, 1);
        me.tell(());
        mix.run(usize::MAX).unwrap_err();
        if me.rank % 2 == 1 {
            me.report(world.agree(true));
            me.report(world.shrink());
            me.hold();
            me.report(with_quorum(|| world.shrink()));
            return;
        }
        let mut half = world.shrink().unwrap();
        assert_eq!(survivors(&half), [0, 2]);
        drop(world);
        // The other half asks only when these are epochs further on.
        for _ in 0..3 {
            Mix::new(&half, 2).run(5).unwrap();
            half = half.shrink().unwrap();
        }
        me.pause();
        Mix::new(&half, 3).run(5).unwrap();
    });
    ranks.meet();
    ranks.network().reset_connections();
    meet(&mut ranks, &[0, 2]);
    ranks.expect([1, 1, 3, 3], ErrorKind::NoQuorum, &[0, 2], &["no quorum without ranks 0, 2"]);
    ranks.network().mend();
    ranks.release([1, 3]);
    expect_excluded(&mut ranks, &[1, 3]);
    ranks.release([0, 2]);
    ranks.finish();
}

#[test]
fn with_no_quorum_anywhere_a_retry_goes_on_once_the_network_is_back() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(&[0, 1, 2]).start(|me| {
        let world = me.join();
        me.tell(());
        while traffic::all_reduce(&world, 0, 100).is_ok() {}
        me.tell(world.shrink().unwrap_err().kind());
        // Two that find each other first need not wait for the third.
        match with_quorum(|| world.shrink()) {
            Ok(again) => {
                drop(world);
                let mut trainer = Trainer::new(again);
                trainer.state = Some([0; 2]);
                (0..5).for_each(|_| trainer.step().unwrap());
                me.tell(Some((trainer.group.size(), trainer.state)));
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Excluded, "{error}");
                me.tell(None::<()>);
            }
        }
        me.hold();
    });
    ranks.meet();
    ranks.network().reset_connections();
    assert_eq!([0, 1, 2].map(|rank| ranks.hear::<ErrorKind>(rank)), [ErrorKind::NoQuorum; 3]);
    ranks.network().mend();
    let ends: Vec<(usize, [u64; 2])> = (0..3).filter_map(|rank| ranks.hear(rank)).collect();
    assert!(ends.len() >= 2 && ends.iter().all(|end| *end == (ends.len(), ends[0].1)), "{ends:?}");
}

/// Ids are random, and only the member with the higher one has to be called back.
#[test]
fn a_rank_that_could_not_be_called_back_asks_again() {
    if is_unavailable() {
        return;
    }
    for _ in cases(0..3) {
        let mut ranks = Job::across(&[0, 1]).start(|me| {
            let world = me.join();
            me.tell(());
            while traffic::all_reduce(&world, 0, 100).is_ok() {}
            if me.rank == 0 {
                let _alone = world.shrink().unwrap();
                return me.pause();
            }
            me.hold();
            me.report(with_quorum(|| world.shrink()));
        });
        ranks.meet();
        ranks.network().reset_connections();
        meet(&mut ranks, &[0]);
        ranks.network().mend_but_refuse_calls_to(1);
        ranks.release([1]);
        sleep_ms(200);
        ranks.network().mend();
        expect_excluded(&mut ranks, &[1]);
    }
}

#[test]
fn a_vote_that_is_open_when_the_caller_chooses_the_members_has_no_outcome() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(&[0, 0, 1, 1]).start(|me| {
        let world = me.join();
        me.pause();
        if me.rank == 3 {
            world.set_timeout(std::time::Duration::from_millis(300));
            me.report(world.agree(true));
            me.report(with_quorum(|| world.agree(true)));
        }
        world.set_timeout(std::time::Duration::from_secs(60));
        traffic::all_reduce(&world.shrink_to(&[2, 3]).unwrap(), 0, 5).unwrap();
    });
    ranks.meet();
    ranks.network().reset_connections();
    ranks.release([3]);
    ranks.expect([3], ErrorKind::NoQuorum, &[0, 1, 2], &[]);
    ranks.release([2]);
    ranks.expect([3], ErrorKind::Aborted, &[], &["`shrink_to`", "no outcome"]);
    ranks.finish_only([2, 3]);
}

#[test]
fn the_majority_goes_on_without_a_host_that_is_cut_off() {
    if is_unavailable() {
        return;
    }
    let job = Job::across(&[0, 0, 1, 1, 2]).env("ALLFOLD_HEARTBEAT_TIMEOUT", "700ms");
    let mut ranks = job.start(|me| {
        let mut trainer = Trainer::new(me.join());
        trainer.step().unwrap();
        me.tell(());
        let error = loop {
            match trainer.step() {
                Err(error) => break error,
                Ok(()) if trainer.group.size() == 3 => return me.pause(),
                Ok(()) => assert_eq!(trainer.group.size(), 5),
            }
        };
        me.report::<()>(Err(error));
    });
    ranks.meet();
    ranks.network().cut(0, BOTH_WAYS);
    meet(&mut ranks, &[2, 3, 4]);
    ranks.await_stderr(1, "no quorum without ranks 2-4");
    ranks.network().mend();
    expect_excluded(&mut ranks, &[0, 1]);
}

#[test]
fn of_two_ranks_that_cannot_reach_each_other_one_goes_on() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(&[0, 1, 2]).env("ALLFOLD_HEARTBEAT_TIMEOUT", "700ms").start(|me| {
        let mut trainer = Trainer::new(me.join());
        trainer.step().unwrap();
        me.tell(());
        while trainer.group.size() == 3 {
            if let Err(error) = trainer.step() {
                return drop(me.report::<()>(Err(error)));
            }
        }
        me.pause();
    });
    ranks.meet();
    ranks.network().cut_between(1, 2);
    expect_excluded(&mut ranks, &[2]);
    meet(&mut ranks, &[0, 1]);
}

/// To rank 0, the leader, this is how a connection looks that TCP has yet to retransmit on.
#[test]
fn a_connection_that_recovers_after_the_verdict_costs_no_rank() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(&[0, 1, 2]).env("ALLFOLD_HEARTBEAT_TIMEOUT", "1s").start(|me| {
        let world = me.join();
        world.barrier().unwrap();
        me.pause();
        me.report((0..).try_for_each(|salt| traffic::all_reduce(&world, salt, 5)));
        let again = world.shrink().unwrap();
        assert_eq!(survivors(&again), [0, 1, 2]);
        me.pause();
    });
    ranks.meet();
    ranks.network().cut_between(0, 2);
    ranks.release(0..3);
    for rank in 0..3 {
        assert_eq!(ranks.hear::<Failure>(rank).kind, ErrorKind::Unreachable);
    }
    sleep_ms(500);
    ranks.network().mend_bridge();
    ranks.meet();
}
