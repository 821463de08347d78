//! Who is named when a fault reaches a rank by way of another group, and by which number.

use allfold::ErrorKind;

use crate::harness::{Failure, Job, cases, sleep_ms};
use crate::network::is_unavailable;
use crate::system::exit_at_once;

#[test]
fn a_death_in_a_mesh_is_told_by_its_rank_in_the_job() {
    let mut ranks = Job::of(4).start(|me| {
        let (world, (row, column)) = (me.join(), (me.rank / 2, me.rank % 2));
        let tp = world.subgroup("tp", &[2 * row, 2 * row + 1]).unwrap();
        let dp = world.subgroup("dp", &[column, column + 2]).unwrap();
        world.barrier().unwrap();
        me.pause();
        me.report(tp.barrier().and_then(|()| dp.barrier()));
    });
    ranks.meet();
    ranks.kill(3);
    ranks.release(0..3);
    let phrases = ["rank 1 (job rank 3, host ", &format!("{} died", ranks.process_of(3))];
    ranks.expect([1, 2], ErrorKind::Dead, &[1], &phrases);
    // Rank 1 of its "dp" is alive, and has only given up.
    ranks.expect([0], ErrorKind::Dead, &[], &phrases);
}

#[test]
fn a_mismatch_in_a_subgroup_gives_the_ranks_in_the_job() {
    let mut ranks = Job::of(4).start(|me| {
        let world = me.join();
        if me.rank > 0 {
            let tp = world.subgroup("tp", &[1, 2, 3]).unwrap();
            me.report(tp.broadcast(&mut [0u8], usize::from(me.rank == 3)));
        }
        me.hold();
    });
    ranks.expect(1..4, ErrorKind::Mismatch, &[2], &["rank 2 is job rank 3"]);
}

#[test]
fn a_rank_that_gives_up_on_a_subgroup_passes_on_a_death_outside_it() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(&[0, 1, 2, 2]).start(|me| {
        let world = me.join();
        let pair = (me.rank % 2 == 0).then(|| world.subgroup("pair", &[0, 2]).unwrap());
        me.pause();
        match me.rank {
            0 => me.report(world.subgroup("tp", &[0, 1])),
            1 => (me.report(world.barrier()), me.hold()).0,
            _ => me.report(pair.unwrap().barrier()),
        };
    });
    ranks.meet();
    ranks.release(0..3);
    sleep_ms(200);
    ranks.kill(3);
    let death = format!("{} died", ranks.process_of(3));
    for rank in 0..3 {
        let Failure { kind, text, .. } = ranks.hear(rank);
        assert!(kind == ErrorKind::Dead && text.contains(&death), "rank {rank}: {text}");
    }
}

/// Some ranks are still in the barrier, and others have gone on. `TEST_KILLS` is the number of runs.
#[test]
fn a_death_is_named_while_others_form_subgroups() {
    if is_unavailable() {
        return;
    }
    let runs = std::env::var("TEST_KILLS").map_or(2, |count| count.parse().unwrap());
    for run in cases(0..runs) {
        let victim = run * 3 % 8;
        let mut ranks = Job::across(&[0, 0, 1, 1, 2, 2, 3, 3]).start(|me| {
            let world = me.join();
            let members: Vec<_> = (me.rank % 2..8).step_by(2).collect();
            let round = || world.barrier().and_then(|()| world.subgroup("dp", &members)?.barrier());
            me.tell(());
            me.report((0..).try_for_each(|_: u64| round()));
        });
        ranks.meet();
        sleep_ms(fastrand::u64(20..60));
        ranks.kill(victim);
        for rank in ranks.all_but(victim) {
            // No other rank of its "dp" shares its host, so there its death has no proof.
            let Failure { kind, text, .. } = ranks.hear(rank);
            let is_loss = matches!(kind, ErrorKind::Dead | ErrorKind::Unreachable);
            assert!(is_loss && text.contains(&ranks.process_of(victim)), "rank {rank}: {text}");
        }
    }
}

#[test]
fn a_rank_that_has_gone_on_with_chosen_members_passes_no_old_verdict_on() {
    let mut ranks = Job::here(3).start(|me| {
        let world = me.join();
        if me.rank == 2 {
            exit_at_once(0);
        }
        world.barrier().unwrap_err();
        let rest = world.shrink_to(&[0, 1]).unwrap();
        if me.rank == 0 {
            me.report(rest.barrier());
        }
    });
    ranks.expect([0], ErrorKind::Aborted, &[1], &["left the group"]);
}
