//! Ranks that are stopped, and ranks that only look so.

use allfold::{ErrorKind, Op};

use crate::harness::{Job, cases, eventually, sleep_ms};
use crate::traffic::{self, LENGTHS, Mix};

fn with_short_heartbeat_limit(size: usize) -> Job {
    Job::of(size).env("ALLFOLD_HEARTBEAT_TIMEOUT", "700ms")
}

/// Well over the heartbeat's limit.
const LONG_MS: u64 = 1500;

#[test]
fn a_stopped_rank_is_unreachable_and_hears_so_when_it_resumes() {
    for victim in cases([0, 2]) {
        let mut ranks = with_short_heartbeat_limit(3).start(|me| {
            let world = me.join();
            let mut mix = Mix::new(&world, victim as u64);
            me.tell(());
            me.report_verdict(&world, mix.run(usize::MAX));
        });
        ranks.meet();
        sleep_ms(20);
        ranks.stop(victim);
        let phrases = [&ranks.process_of(victim), "no heartbeat"];
        ranks.expect(ranks.all_but(victim), ErrorKind::Unreachable, &[victim], &phrases);
        ranks.finish_only(ranks.all_but(victim));
        ranks.resume(victim);
        ranks.expect([victim], ErrorKind::Unreachable, &[victim], &phrases);
        ranks.finish();
    }
}

#[test]
fn a_rank_that_is_slow_for_longer_than_the_heartbeat_limit_is_not_lost() {
    with_short_heartbeat_limit(3).run(|me| {
        let world = me.join();
        if me.rank == 1 {
            sleep_ms(LONG_MS);
        }
        Mix::new(&world, 1).run(30).unwrap();
        world.shutdown().unwrap();
    });
}

#[test]
fn a_job_that_is_stopped_and_resumed_has_lost_nobody() {
    let mut ranks = with_short_heartbeat_limit(3).env("ALLFOLD_TIMEOUT", "1400ms").start(|me| {
        let world = me.join();
        me.tell(());
        if me.rank == 2 {
            me.hold();
        }
        Mix::new(&world, 2).run(30).unwrap();
        world.shutdown().unwrap();
    });
    ranks.meet();
    sleep_ms(100);
    ranks.all().for_each(|rank| ranks.stop(rank));
    sleep_ms(LONG_MS);
    for rank in ranks.all() {
        ranks.resume(rank);
        sleep_ms(60);
    }
    ranks.release([2]);
    ranks.finish();
}

#[test]
fn a_shared_buffer_stays_borrowed_until_the_stopped_peer_dies_or_resumes() {
    for dies in cases([true, false]) {
        let mut ranks = with_short_heartbeat_limit(2).start(|me| {
            let world = me.join();
            let shared = world.alloc::<u32>(LENGTHS[2]).unwrap();
            let sum = || world.queue().all_reduce(&shared, &shared, Op::Sum).unwrap();
            traffic::all_reduce(&world, 0, 1).unwrap();
            if me.rank == 1 {
                // It is stopped inside the call, so it may fold into rank 0's buffer on waking.
                let work = sum();
                assert!(!work.is_done());
                me.pause();
                // The verdict and the end of its own part race.
                let _ = work.wait();
                return;
            }
            me.pause();
            me.report(sum().wait());
            sleep_ms(300);
            me.report(shared.try_borrow().map(drop));
            eventually("the buffer is free", || shared.try_borrow_mut().is_ok());
            let mut guard = shared.try_borrow_mut().unwrap();
            guard.fill(7);
            me.pause();
            assert!(guard.iter().all(|&value| value == 7), "the peer wrote after letting go");
        });
        ranks.meet();
        ranks.stop(1);
        ranks.release([0]);
        ranks.expect([0], ErrorKind::Unreachable, &[1], &[]);
        ranks.expect([0], ErrorKind::Conflict, &[], &["all_reduce #2"]);
        if dies {
            ranks.kill(1);
            ranks.hear::<()>(0);
        } else {
            ranks.resume(1);
            ranks.hear::<()>(0);
            ranks.release([1]);
            ranks.finish_only([1]);
        }
        ranks.release([0]);
        ranks.finish_only([0]);
    }
}
