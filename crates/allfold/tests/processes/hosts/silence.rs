//! Hosts that fall silent, and ones that only seem to.

use std::time::Duration;

use allfold::{Buffer, ErrorKind, Group, Split};

use super::{THREE_BY_ONE, TWO_BY_ONE, TWO_BY_TWO, UNEQUAL, ranks_off, ranks_on};
use crate::harness::{Failure, Job, Ranks, cases, run_alone, sleep_ms};
use crate::network::{BOTH_WAYS, Way, is_unavailable};
use crate::system::monotonic;
use crate::traffic::{self, Mix};

const LIMIT: Duration = Duration::from_secs(1);

/// For the clock's ticks, and for the verdict to spread among more ranks than cores.
const SLACK: Duration = Duration::from_millis(500);

fn with_short_heartbeat_limit(layout: &[usize]) -> Job {
    Job::across(layout).env("ALLFOLD_HEARTBEAT_TIMEOUT", &format!("{LIMIT:?}"))
}

/// Ranks that are in the middle of calls, and go on until they have a verdict.
fn busy(layout: &[usize]) -> Ranks {
    let mut ranks = with_short_heartbeat_limit(layout).start(|me| {
        let world = me.join();
        let mut mix = Mix::new(&world, 13);
        mix.run(10).unwrap();
        me.tell(());
        me.report_verdict(&world, mix.run(usize::MAX));
    });
    ranks.meet();
    ranks
}

#[track_caller]
fn assert_in_time(failures: &[Failure], since: Duration) {
    for Failure { at, text, .. } in failures {
        let delay = at.saturating_sub(since);
        assert!(delay < LIMIT + SLACK, "only after {delay:.1?}: {text}");
    }
}

/// Each side can name only what it cannot reach. Ranks that reach each other have to agree.
#[track_caller]
fn cut_off(layout: &[usize], host: usize, ways: &[Way]) {
    let mut ranks = busy(layout);
    let (inside, outside) = (ranks_on(layout, host), ranks_off(layout, host));
    ranks.network().cut(host, ways);
    let cut_at = monotonic();

    let mut failures = ranks.expect(outside.clone(), ErrorKind::Unreachable, &inside, &[]);
    let first: Failure = ranks.hear(inside[0]);
    let is_other_side = first.ranks.iter().all(|rank| outside.contains(rank));
    // Over a link that still works one way, the verdict of the others may arrive first.
    let has_heard = ways.len() == 1 && first.ranks == inside;
    assert_eq!(first.kind, ErrorKind::Unreachable, "{}", first.text);
    assert!(!first.ranks.is_empty() && is_other_side || has_heard, "{}", first.text);
    failures.extend(ranks.expect(inside[1..].to_vec(), first.kind, &first.ranks, &[]));
    failures.push(first);
    assert_in_time(&failures, cut_at);
    ranks.finish();
}

#[test]
fn a_host_whose_link_is_cut_is_unreachable() {
    if is_unavailable() {
        return;
    }
    run_alone();
    for (layout, host) in cases([(TWO_BY_TWO, 1), (UNEQUAL, 0), (UNEQUAL, 2)]) {
        cut_off(layout, host, BOTH_WAYS);
    }
}

/// Rank 6 is alone on its host. Rank 0 is no neighbour of it, and too far away to become one.
const ONE_APART: &[usize] = &[0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0];

#[test]
fn a_call_that_waits_only_for_an_unwatched_rank_fails_at_the_limit() {
    if is_unavailable() {
        return;
    }
    run_alone();
    let calls: [fn(&Group) -> allfold::Result<()>; 3] = [
        |world| world.barrier(),
        |world| world.recv(&mut [0u8], 0, 0).map(drop),
        |world| world.queue().recv(&Buffer::from(vec![0u8]), 0, 0)?.wait().map(drop),
    ];
    for call in cases(calls) {
        let mut ranks = with_short_heartbeat_limit(ONE_APART).start(|me| {
            let world = me.join();
            world.barrier().unwrap();
            me.pause();
            me.report(call(&world));
        });
        ranks.meet();
        ranks.network().cut(1, BOTH_WAYS);
        let cut_at = monotonic();
        ranks.release([6]);
        let failures = ranks.expect([6], ErrorKind::Unreachable, &[2, 4, 5, 7, 8, 10], &[]);
        assert_in_time(&failures, cut_at);
        ranks.finish_only([6]);
    }
}

#[test]
fn a_receive_from_an_unwatched_rank_outlasts_the_freeze_of_another() {
    if is_unavailable() {
        return;
    }
    run_alone();
    let mut ranks = Job::across(ONE_APART).env("ALLFOLD_HEARTBEAT_TIMEOUT", "3s").start(|me| {
        let world = me.join();
        world.barrier().unwrap();
        me.pause();
        if me.rank == 0 {
            world.send(&[7u8], 6, 0).unwrap();
            me.hold();
        }
        let mut got = [0u8];
        world.recv(&mut got, 0, 0).unwrap();
        assert_eq!(got, [7]);
        me.report(world.recv(&mut got, 5, 0));
    });
    ranks.meet();
    ranks.stop(5);
    ranks.release([6]);
    sleep_ms(4_000);
    // Once it has answered, the sender has the whole limit, as any other rank does.
    ranks.stop(0);
    sleep_ms(1_300);
    ranks.resume(0);
    sleep_ms(700);
    ranks.release([0]);
    ranks.expect([6], ErrorKind::Unreachable, &[5], &["heartbeat"]);
    ranks.finish_only([6]);
}

#[test]
fn a_cut_between_two_ranks_that_are_no_neighbours_is_found_in_twice_the_limit() {
    if is_unavailable() {
        return;
    }
    run_alone();
    let calls: [fn(&Group) -> allfold::Result<()>; 2] = [
        |world| world.all_to_all(&mut [0u8; 6 << 16], Split::Even),
        // Rank 0's wait for rank 3 is not its oldest.
        |world| match world.rank() {
            0 => {
                let older = world.queue().recv(&Buffer::from(vec![0u8]), 1, 0)?;
                world.recv(&mut [0u8], 3, 0)?;
                world.send(&[0u8], 1, 0)?;
                older.wait().map(drop)
            }
            1 => world.recv(&mut [0u8], 0, 0).and_then(|_| world.send(&[0u8], 0, 0)),
            3 => world.send(&[0u8], 0, 0),
            _ => Ok(()),
        },
    ];
    for call in cases(calls) {
        let mut ranks = with_short_heartbeat_limit(&[0, 1, 2, 3, 4, 5]).start(|me| {
            let world = me.join();
            call(&world).unwrap();
            me.pause();
            me.report(call(&world).and_then(|()| world.barrier()));
            me.hold();
        });
        ranks.meet();
        ranks.network().cut_between(0, 3);
        ranks.release(ranks.all());
        let called_at = monotonic();
        // Each end is named if the other has waited for it long enough.
        let first: Failure = ranks.hear(0);
        assert!(matches!(first.ranks[..], [0] | [3] | [0, 3]), "{}", first.text);
        let mut failures = ranks.expect(1..6, ErrorKind::Unreachable, &first.ranks, &["heartbeat"]);
        failures.push(first);
        assert_in_time(&failures, called_at + LIMIT + SLACK);
        ranks.release(ranks.all());
        ranks.finish();
    }
}

#[test]
fn a_host_whose_link_is_cut_one_way_is_unreachable() {
    if is_unavailable() {
        return;
    }
    run_alone();
    let cuts = [(TWO_BY_TWO, 1, Way::Out), (UNEQUAL, 1, Way::Out), (UNEQUAL, 1, Way::In)];
    for (layout, host, way) in cases(cuts) {
        cut_off(layout, host, &[way]);
    }
}

#[test]
fn a_frozen_host_is_unreachable_and_hears_so_when_it_resumes() {
    if is_unavailable() {
        return;
    }
    run_alone();
    for (layout, host) in cases([(TWO_BY_TWO, 0), (UNEQUAL, 2)]) {
        let (mut ranks, frozen) = (busy(layout), ranks_on(layout, host));
        frozen.iter().for_each(|&rank| ranks.stop(rank));
        let (frozen_at, others) = (monotonic(), ranks_off(layout, host));
        let failures =
            ranks.expect(others.clone(), ErrorKind::Unreachable, &frozen, &["heartbeat"]);
        assert_in_time(&failures, frozen_at);
        ranks.finish_only(others);
        frozen.iter().for_each(|&rank| ranks.resume(rank));
        ranks.expect(frozen.clone(), ErrorKind::Unreachable, &frozen, &[]);
        ranks.finish();
    }
}

#[test]
fn a_frozen_rank_does_not_get_its_neighbours_blamed() {
    if is_unavailable() {
        return;
    }
    run_alone();
    for (layout, victim) in cases([(TWO_BY_TWO, 2), (UNEQUAL, 5)]) {
        let mut ranks = busy(layout);
        ranks.stop(victim);
        let (frozen_at, name) = (monotonic(), ranks.process_of(victim));
        let failures =
            ranks.expect(ranks.all_but(victim), ErrorKind::Unreachable, &[victim], &[&name]);
        assert_in_time(&failures, frozen_at);
        ranks.finish_only(ranks.all_but(victim));
    }
}

#[test]
fn losing_one_packet_in_a_hundred_loses_nobody() {
    if is_unavailable() {
        return;
    }
    // One heartbeat that is lost three times in a row takes TCP 1.4 s.
    let job = Job::across(TWO_BY_TWO).env("ALLFOLD_HEARTBEAT_TIMEOUT", "2s");
    let mut ranks = job.with_network(|network| network.lose_percent(1)).start(|me| {
        let world = me.join();
        Mix::new(&world, 14).run(30).unwrap();
        me.pause();
        traffic::all_reduce(&world, 0, 500_000).unwrap();
        world.shutdown().unwrap();
    });
    ranks.meet();
    ranks.release(0..3);
    sleep_ms(2_500);
    ranks.release([3]);
    ranks.finish();
    let lost = ranks.network().lost_packets();
    assert!(lost > 20, "only {lost} packets were lost");
}

#[test]
fn a_cut_that_is_mended_within_the_limit_loses_nobody() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(TWO_BY_ONE).env("ALLFOLD_HEARTBEAT_TIMEOUT", "5s").start(|me| {
        let world = me.join();
        me.pause();
        Mix::new(&world, 15).run(30).unwrap();
        world.shutdown().unwrap();
    });
    ranks.meet();
    ranks.network().cut(1, BOTH_WAYS);
    ranks.release(ranks.all());
    sleep_ms(700);
    ranks.network().mend();
    ranks.finish();
}

#[test]
fn a_job_that_is_stopped_and_resumed_has_lost_nobody() {
    if is_unavailable() {
        return;
    }
    let mut ranks = with_short_heartbeat_limit(THREE_BY_ONE).start(|me| {
        let world = me.join();
        me.tell(());
        if me.rank == 2 {
            me.hold();
        }
        Mix::new(&world, 16).run(30).unwrap();
        world.shutdown().unwrap();
    });
    ranks.meet();
    ranks.all().for_each(|rank| ranks.stop(rank));
    std::thread::sleep(LIMIT + SLACK);
    ranks.all().for_each(|rank| ranks.resume(rank));
    // Rank 2 is now slow for as long, and that is no fault either.
    std::thread::sleep(LIMIT + SLACK);
    ranks.release([2]);
    ranks.finish();
}
