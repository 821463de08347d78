//! Groups that span hosts, over loopback TCP. `make test` also runs the other topics with
//! `ALLFOLD_LINK=tcp`, where each rank is a host.

use allfold::{Buffer, ErrorKind, Group, LinkKind, Op, Source, Split, f16};
use fastrand::Rng;

use crate::case::{COLLECTIVES, Recipe};
use crate::support::{MOMENT, assert_fails, builder, in_threads, on_each, read, seed};
use crate::values::{check, recipe_near_size};

const KIB: usize = 1 << 10;

const TWO_BY_TWO: &[usize] = &[0, 0, 1, 1];
const UNEQUAL: &[usize] = &[0, 1, 1, 2, 2, 2];
/// More hosts than exchange directly, so the tree has two levels across them.
const MANY: &[usize] = &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 3];

fn on(hosts: &[usize]) -> Vec<Group> {
    builder().threads_on_hosts(hosts).unwrap()
}

fn check_sizes(groups: &[Group], hosts: &'static [usize], sizes: &[usize]) {
    let rng = &mut Rng::with_seed(seed() ^ sizes.len() as u64);
    let mut recipes = Vec::new();
    for collective in COLLECTIVES {
        for &bytes in sizes {
            let step = rng.isize(-1..=1);
            recipes.push(Recipe {
                hosts,
                ..recipe_near_size(rng, hosts.len(), collective, bytes, step)
            });
        }
    }
    rng.shuffle(&mut recipes);
    check(groups, rng, &recipes);
}

#[test]
fn every_collective_on_every_layout() {
    let sizes = [0, 16, 100, 1000, 8 * KIB, 8 * KIB, 16 * KIB, 17 * KIB, 64 * KIB, 300 * KIB];
    for hosts in [&[0, 1], TWO_BY_TWO, &[0, 1, 2], UNEQUAL, &[5, 2, 5, 2, 5], MANY] {
        check_sizes(&on(hosts), hosts, &sizes);
    }
}

/// Short calls reuse the programs of earlier ones, until other calls have displaced those.
#[test]
fn repeated_calls() {
    let rng = &mut Rng::with_seed(seed());
    for hosts in [&[0, 1], TWO_BY_TWO] {
        let groups = on(hosts);
        for cycle in [1, 3, 5, 40] {
            let recipe = |_| {
                let collective = rng.choice(COLLECTIVES).unwrap();
                let bytes = rng.choice([16, KIB, 20 * KIB, 200 * KIB]).unwrap();
                Recipe { hosts, ..recipe_near_size(rng, hosts.len(), collective, bytes, 0) }
            };
            let recipes: Vec<_> = (0..cycle).map(recipe).collect();
            check(&groups, rng, &recipes.repeat(120 / cycle));
        }
    }
}

#[test]
fn short_slices_and_no_pool() {
    for hosts in [&[0, 1], UNEQUAL, MANY] {
        let groups = builder().slice_bytes(5000).staging_bytes(0).threads_on_hosts(hosts);
        check_sizes(&groups.unwrap(), hosts, &[20 * KIB, 100 * KIB]);
    }
}

#[test]
fn more_than_a_channel_has_credit_for() {
    for hosts in [&[0, 1], &[0, 1, 0][..]] {
        check_sizes(&on(hosts), hosts, &[512 * KIB, 5 * KIB * KIB]);
    }
}

#[test]
fn f32_sums_do_not_depend_on_the_layout() {
    let sums = |hosts: &[usize], len: usize| {
        let groups = on(hosts);
        in_threads(hosts.len(), |rank| {
            let rng = &mut Rng::with_seed(rank as u64);
            let mut data: Vec<_> =
                (0..len).map(|_| rng.f32() * 2f32.powi(rng.i32(-9..9))).collect();
            groups[rank].all_reduce(&mut data, Op::Sum).unwrap();
            data.into_iter().map(f32::to_bits).collect::<Vec<_>>()
        })
    };
    for len in [100, 100_000] {
        let one_host = sums(&[0; 8], len);
        for hosts in [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 2, 2, 3, 3], [0, 1, 2, 3, 4, 5, 6, 7]]
        {
            assert!(sums(&hosts, len) == one_host, "{hosts:?}, {len} elements");
        }
    }
}

#[test]
fn an_average_of_half_floats_does_not_overflow_on_a_host() {
    on_each(&on(TWO_BY_TWO), |group| {
        let mut data = [f16::MAX; 3];
        group.all_reduce(&mut data, Op::Avg).unwrap();
        assert_eq!(data, [f16::MAX; 3]);
    });
}

#[test]
fn each_pair_has_the_link_that_its_hosts_allow() {
    let groups = on(TWO_BY_TWO);
    let kinds: Vec<_> = (0..4).map(|rank| groups[1].link_to(rank).unwrap().kind).collect();
    assert_eq!(kinds[..2], [LinkKind::SharedMemory; 2]);
    assert_eq!(kinds[2..], [LinkKind::Tcp; 2]);
    assert!(groups[1].link_to(2).unwrap().reason.contains("listens on 127.0.0.1:"));
    assert_fails(groups[1].link_to(4), ErrorKind::Invalid, &["no rank 4"]);
}

#[test]
fn subgroups_on_one_host_and_on_several() {
    on_each(&on(UNEQUAL), |world| {
        for ranks in [&[5, 3, 4][..], &[4, 0, 2, 3], &[1, 5], &[0]] {
            if ranks.contains(&world.rank()) {
                let group = world.subgroup("some", ranks).unwrap();
                let mut data = vec![world.rank() as u64; 10_000];
                group.all_reduce(&mut data, Op::Sum).unwrap();
                assert_eq!(data, vec![ranks.iter().sum::<usize>() as u64; 10_000]);
            }
        }
    });
}

/// The connection between the two is full of the first group's data when the second needs it.
#[test]
fn groups_that_share_a_data_connection_do_not_wait_for_each_other() {
    on_each(&on(&[0, 1]), |world| {
        let other = world.subgroup("other", &[0, 1]).unwrap();
        let [first, second] = if world.rank() == 0 { [world, &other] } else { [&other, world] };
        let len = 3 * KIB * KIB;
        let (queued, mut data) = (Buffer::from(vec![1u32; len]), vec![1u32; len]);
        let work = first.queue().all_reduce(&queued, &queued, Op::Sum).unwrap();
        first.send(&[7u8], 1 - world.rank(), 0).unwrap();
        second.recv(&mut [0u8], 1 - world.rank(), 0).unwrap();
        second.all_reduce(&mut data, Op::Sum).unwrap();
        work.wait().unwrap();
        assert!(read(&queued) == vec![2; len] && data == vec![2; len]);
    });
}

/// One rank has all its calls queued, and the other makes each after the last has ended.
#[test]
fn queued_calls_overlap_only_where_that_changes_nothing() {
    on_each(&on(TWO_BY_TWO), |group| {
        let buffers: Vec<_> = (0..3).map(|_| Buffer::from(vec![1u64; 100_000])).collect();
        let mut works = Vec::new();
        for index in [0, 1, 1, 2, 0, 0, 1] {
            let buffer = &buffers[index];
            works.push(group.queue().all_reduce(buffer, buffer, Op::Sum).unwrap());
            if group.rank() % 3 == 0 {
                works[works.len() - 1].wait().unwrap();
            }
        }
        works.iter().for_each(|work| work.wait().unwrap());
        for (buffer, sum) in buffers.iter().zip([64, 64, 4]) {
            assert!(read(buffer) == vec![sum; 100_000]);
        }
    });
}

#[test]
fn messages_from_any_rank_local_or_remote() {
    on_each(&on(UNEQUAL), |group| {
        for len in [3, 700 * KIB] {
            if group.rank() != 1 {
                group.send(&vec![group.rank() as u8; len], 1, len as u64).unwrap();
                continue;
            }
            let mut sources: Vec<_> = (0..5)
                .map(|_| {
                    let mut data = vec![0u8; len];
                    let source = group.recv(&mut data, Source::Any, len as u64).unwrap();
                    assert!(data == vec![source as u8; len]);
                    source
                })
                .collect();
            sources.sort_unstable();
            assert_eq!(sources, [0, 2, 3, 4, 5]);
        }
    });
}

/// Long eager messages wait at the receiver, in any order of tags, and leave room for short ones.
#[test]
fn long_eager_sends_do_not_keep_short_ones_from_being_eager() {
    on_each(&on(&[0, 1]), |world| {
        let (peer, lens) = (1 - world.rank(), [256 * KIB, 17 * KIB, 200 * KIB, 16 * KIB, 8]);
        let message =
            |tag: usize| (0..lens[tag]).map(|at| (at % 251 + tag) as u8).collect::<Vec<_>>();
        (0..5).for_each(|tag| world.send(&message(tag), peer, tag as u64).unwrap());
        for tag in [4, 1, 0, 3, 2] {
            let mut data = vec![0; lens[tag]];
            world.recv(&mut data, peer, tag as u64).unwrap();
            assert!(data == message(tag));
        }
    });
}

#[test]
fn a_mismatch_shows_every_rank_s_call() {
    for (odd, len, listing) in [(18, 2, "f32 x 2)"), (4, 512_000, "f32 x 512000)")] {
        on_each(&on(MANY), |group| {
            let mut data = vec![0f32; if group.rank() == odd { len } else { 256_000 }];
            let outcome = group.all_reduce(&mut data, Op::Sum);
            let phrases = ["call #1", "f32 x 256000)", listing, &format!("rank {odd} ")];
            assert_eq!(assert_fails(outcome, ErrorKind::Mismatch, &phrases).ranks(), [odd]);
        });
    }
}

/// Rank 0 has nothing for rank 3, so no message passes between the two that disagree.
#[test]
fn uneven_blocks_are_checked_for_every_pair() {
    on_each(&on(TWO_BY_TWO), |group| {
        let gives = if group.rank() == 0 { [1, 1, 1, 0] } else { [1; 4] };
        let input = vec![0u8; gives.iter().sum()];
        let outcome =
            group.all_to_all_into(&input, Split::Counts(&gives), &mut [0; 4], Split::Even);
        assert_fails(outcome, ErrorKind::Mismatch, &["rank 0 has u8 x 0 for rank 3"]);
    });
}

#[test]
fn a_late_rank_is_named_by_ranks_that_do_not_wait_for_it() {
    let groups = on(MANY);
    on_each(&groups, |group| group.barrier().unwrap());
    on_each(&groups[..18], |group| {
        group.set_timeout(50 * MOMENT);
        let phrases = ["rank 18 ", "has not entered the call", "#1, barrier()"];
        assert_eq!(assert_fails(group.barrier(), ErrorKind::Late, &phrases).ranks(), [18]);
    });
}

/// Ranks 0 and 3 are not each other's neighbours until the ones between them have left.
#[test]
fn gossip_gets_through_after_most_ranks_have_left() {
    let mut groups: Vec<_> = on(&[0, 1, 2, 3, 4, 5]).into_iter().map(Some).collect();
    let [first, last] = [0, 3].map(|rank| groups[rank].take().unwrap());
    drop(groups);
    let work = first.queue().recv(&Buffer::from(vec![0u8]), 3, 0).unwrap();
    last.abort("it has had enough");
    assert_eq!(assert_fails(work.wait(), ErrorKind::Aborted, &["had enough"]).ranks(), [3]);
}
