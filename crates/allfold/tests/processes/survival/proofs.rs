//! Which ends of a process count towards a quorum.

use allfold::{ErrorKind, Group};

use super::{expect_excluded, meet, survivors, with_quorum};
use crate::harness::{Job, Me, cases, sleep_ms};
use crate::network::{BOTH_WAYS, is_unavailable};
use crate::system::exit_at_once;
use crate::traffic;

/// So many groups of the first `ranks` that their leave notices fill a socket.
fn many_subgroups(world: &Group, ranks: usize) -> Vec<Group> {
    let room = std::fs::read_to_string("/proc/sys/net/core/wmem_default").unwrap();
    // Linux charges more than this for each message.
    let count = room.trim().parse::<usize>().unwrap() / 512;
    let members = Vec::from_iter(0..ranks);
    (0..count).map(|_| world.subgroup("filler", &members).unwrap()).collect()
}

/// Fills the socket of a stopped rank of this host, so that the consensus decision never gets into
/// it. Then it goes on, and ends.
fn go_on_unheard(me: &Me, world: &Group, subgroups: Vec<Group>) -> ! {
    drop(subgroups);
    let rest = world.shrink().unwrap();
    traffic::all_reduce(&rest, 0, 5).unwrap();
    me.tell(survivors(&rest));
    me.hold();
    exit_at_once(0)
}

#[test]
fn a_rank_whose_socket_was_full_is_still_told_that_it_was_left_out() {
    for is_in_a_vote in cases([false, true]) {
        let mut ranks = Job::here(3).env("ALLFOLD_HEARTBEAT_TIMEOUT", "700ms").start(|me| {
            let world = me.join();
            let subgroups = many_subgroups(&world, 3);
            me.pause();
            match me.rank {
                0 if is_in_a_vote => me.report(world.agree(true)),
                0 => me.report(world.shrink()),
                _ => go_on_unheard(me, &world, subgroups),
            };
        });
        ranks.meet();
        ranks.stop(0);
        ranks.release(0..3);
        assert_eq!([1, 2].map(|rank| ranks.hear::<Vec<usize>>(rank)), [[1, 2]; 2]);
        ranks.release([1, 2]);
        ranks.finish_only([1, 2]);
        ranks.resume(0);
        expect_excluded(&mut ranks, &[0]);
    }
}

#[test]
fn a_rank_that_was_left_out_and_goes_on_alone_excludes_nobody() {
    let mut ranks = Job::here(3).env("ALLFOLD_HEARTBEAT_TIMEOUT", "700ms").start(|me| {
        let world = me.join();
        me.pause();
        if me.rank == 0 {
            me.report(world.shrink());
            me.tell(survivors(&world.shrink_to(&[0]).unwrap()));
            return;
        }
        let rest = world.shrink().unwrap();
        me.tell(survivors(&rest));
        me.hold();
        assert_eq!(rest.shrink().unwrap().size(), 2);
    });
    ranks.meet();
    ranks.stop(0);
    ranks.release(0..3);
    assert_eq!([1, 2].map(|rank| ranks.hear::<Vec<usize>>(rank)), [[1, 2]; 2]);
    ranks.resume(0);
    expect_excluded(&mut ranks, &[0]);
    assert_eq!(ranks.hear::<Vec<usize>>(0), [0]);
    ranks.release([1, 2]);
    ranks.finish();
}

/// Rank 3 sees the deaths of ranks 0 to 2, and its word would give rank 4 a quorum.
#[test]
fn a_rank_that_was_left_out_proves_no_death_to_another_host() {
    if is_unavailable() {
        return;
    }
    let job = Job::across(&[0, 0, 0, 0, 1]).env("ALLFOLD_HEARTBEAT_TIMEOUT", "700ms");
    let mut ranks = job.start(|me| {
        let world = me.join();
        let subgroups = if me.rank < 4 { many_subgroups(&world, 4) } else { Vec::new() };
        me.pause();
        if me.rank < 3 {
            go_on_unheard(me, &world, subgroups);
        }
        world.barrier().unwrap_err();
        me.pause();
        me.report(world.shrink());
        me.hold();
    });
    ranks.meet();
    [3, 4].into_iter().for_each(|rank| ranks.stop(rank));
    // Once its last packets have been acknowledged, their connection is quiet, and outlives this.
    sleep_ms(100);
    ranks.network().reset_connections();
    ranks.release(0..5);
    assert_eq!([0, 1, 2].map(|rank| ranks.hear::<Vec<usize>>(rank)), [[0, 1, 2]; 3]);
    ranks.release(0..3);
    ranks.finish_only(0..3);
    ranks.network().mend();
    [3, 4].into_iter().for_each(|rank| ranks.resume(rank));
    meet(&mut ranks, &[3, 4]);
    ranks.release([3]);
    expect_excluded(&mut ranks, &[3]);
    ranks.release([4]);
    ranks.expect([4], ErrorKind::NoQuorum, &[0, 1, 2], &[]);
}

#[test]
fn a_launchers_word_lets_the_second_of_two_hosts_go_on() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(&[0, 0, 1, 1]).start(|me| {
        let world = me.join();
        me.pause();
        if me.rank == 2 {
            let error = me.report(world.agree(true));
            let process =
                |&rank: &usize| world.process_of(rank).map(|it| (it.host, it.pid)).unwrap();
            me.tell(error.ranks().iter().map(process).collect::<Vec<_>>());
            // One death is not enough.
            world.confirm_dead(&[1]).unwrap();
            me.report(world.agree(true));
            world.confirm_dead(&[0]).unwrap();
        }
        with_quorum(|| world.agree(true)).unwrap();
        let rest = world.shrink().unwrap();
        assert_eq!(survivors(&rest), [2, 3]);
        traffic::all_reduce(&rest, 0, 5).unwrap();
    });
    ranks.meet();
    // Both at once, so that neither reports the other's death.
    [0, 1].into_iter().for_each(|rank| ranks.stop(rank));
    [0, 1].into_iter().for_each(|rank| ranks.kill(rank));
    ranks.release([2, 3]);
    ranks.expect([2], ErrorKind::NoQuorum, &[0, 1], &[]);
    let processes: Vec<(String, u32)> = ranks.hear(2);
    assert_eq!(processes, [0, 1].map(|rank| ("host0".to_owned(), ranks.pid(rank))));
    ranks.expect([2], ErrorKind::NoQuorum, &[0], &[]);
    ranks.finish_only([2, 3]);
}

#[test]
fn a_launchers_word_ends_the_wait_for_a_silent_host() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(&[0, 1]).start(|me| {
        let world = me.join();
        me.pause();
        assert_eq!(world.confirm_dead(&[1]).unwrap_err().kind(), ErrorKind::Invalid);
        assert_eq!(world.confirm_dead(&[0, 2]).unwrap_err().kind(), ErrorKind::Invalid);
        let waiting = world.queue().barrier().unwrap();
        world.confirm_dead(&[0]).unwrap();
        me.report(waiting.wait());
        assert_eq!(survivors(&world.shrink().unwrap()), [1]);
    });
    ranks.meet();
    ranks.network().cut(0, BOTH_WAYS);
    ranks.kill(0);
    ranks.release([1]);
    ranks.expect([1], ErrorKind::Dead, &[0], &["as its launcher says"]);
    ranks.finish_only([1]);
}

/// Rank 2 takes part in the consensus and falls silent, so the next epoch has it as a member.
#[test]
fn a_launchers_word_ends_the_wait_for_an_epoch_that_cannot_form() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(&[0, 1, 2]).start(|me| {
        let world = me.join();
        me.pause();
        std::thread::scope(|scope| {
            let shrinking = scope.spawn(|| world.shrink().unwrap());
            if me.rank == 0 {
                me.hold();
                world.confirm_dead(&[2]).unwrap();
            }
            let rest = shrinking.join().unwrap();
            assert_eq!(survivors(&rest), [0, 1]);
            traffic::all_reduce(&rest, 0, 5).unwrap();
        });
    });
    ranks.meet();
    ranks.release([0, 2]);
    sleep_ms(300);
    ranks.network().cut(2, BOTH_WAYS);
    ranks.kill(2);
    ranks.release([1]);
    sleep_ms(300);
    ranks.release([0]);
    ranks.finish_only([0, 1]);
}
