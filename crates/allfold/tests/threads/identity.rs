//! Whatever pairs groups or calls compares all that the ranks said about them.

use allfold::ErrorKind::Mismatch;
use allfold::{Element, Group, Op, Opaque, Result};
use bytemuck::{Pod, Zeroable};

use crate::support::{MOMENT, assert_fails, builder, in_threads, on_each, pair, world};

/// Across hosts, a rank whose neighbours all agree hears of a mismatch in its first call.
fn form_and_sum(parent: &Group, name: &str, ranks: &[usize]) -> Result<i32> {
    let mut sum = [1];
    parent.subgroup(name, ranks)?.all_reduce(&mut sum, Op::Sum).map(|()| sum[0])
}

#[test]
fn subgroups_that_are_made_in_different_orders_are_a_mismatch() {
    for hosts in [[0, 0], [0, 1]] {
        on_each(&builder().threads_on_hosts(&hosts).unwrap(), |group| {
            let names = if group.rank() == 0 { ["dp", "tp"] } else { ["tp", "dp"] };
            for name in names {
                let shown = ["group \"dp\" of ranks [0, 1]", "group \"tp\" of ranks [0, 1]"];
                let error = assert_fails(group.subgroup(name, &[0, 1]), Mismatch, &shown);
                assert_eq!(error.ranks(), [0, 1]);
            }
            assert_eq!(form_and_sum(group, "dp", &[0, 1]), Ok(2));
        });
    }
}

#[test]
fn members_that_are_listed_in_different_orders_are_a_mismatch() {
    on_each(&pair(), |group| {
        let outcome = group.subgroup("dp", &[group.rank(), 1 - group.rank()]);
        assert_fails(outcome, Mismatch, &["ranks [0, 1]", "ranks [1, 0]"]);
    });
}

#[test]
fn one_rank_of_many_hosts_that_asks_for_another_group_fails_all() {
    let all: Vec<_> = (0..12).collect();
    let shuffled = [5, 9, 2, 11, 0, 7, 3, 10, 6, 1, 8, 4];
    on_each(&builder().threads_on_hosts(&all).unwrap(), |group| {
        for (name, ranks) in [("odd", &all[..]), ("even", &shuffled[..])] {
            for delay in [0, 10] {
                let outcome = if group.rank() == 7 {
                    std::thread::sleep(MOMENT * delay);
                    form_and_sum(group, name, ranks)
                } else {
                    form_and_sum(group, "even", &all)
                };
                assert_fails(outcome, Mismatch, &[&format!("{name:?} of ranks {ranks:?}")]);
            }
        }
        assert_eq!(form_and_sum(group, "even", &shuffled), Ok(12));
    });
}

#[test]
fn groups_of_one_job_with_different_names_are_a_mismatch() {
    let job = format!("identity-{}", std::process::id());
    in_threads(2, |rank| {
        let outcome = builder().job(&job).rank(rank).size(2).name(["a", "b"][rank]).build();
        assert_fails(outcome, Mismatch, &["group \"a\"", "group \"b\""]);
    });
}

macro_rules! opaque {
    ($name:ident) => {
        #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name(pub [f32; 2]);
        impl Opaque for $name {}
    };
}
opaque!(Position);
opaque!(Velocity);
mod elsewhere {
    use super::*;
    opaque!(Position);
}

fn assert_differ<A: Element, B: Element>() {
    on_each(&world(2), |group| {
        let outcome = match group.rank() {
            0 => group.broadcast(&mut [A::zeroed(); 2], 0),
            _ => group.broadcast(&mut vec![B::zeroed(); 2 * size_of::<A>() / size_of::<B>()], 0),
        };
        assert_fails(outcome, Mismatch, &["bytes of type"]);
    });
    let [a, b] = pair();
    a.send(&[A::zeroed()], 1, 0).unwrap();
    let outcome = b.recv(&mut vec![B::zeroed(); size_of::<A>() / size_of::<B>()], 0, 0);
    assert_fails(outcome, Mismatch, &["bytes of type"]);
}

#[test]
fn opaque_types_that_differ_are_a_mismatch() {
    assert_differ::<Position, Velocity>();
    assert_differ::<[f32; 2], [u32; 2]>();
    assert_differ::<[f32; 4], [f32; 2]>();
}

#[test]
fn an_opaque_type_may_be_declared_in_two_places() {
    let [a, b] = pair();
    a.send(&[[Position([1.0, 2.0])]], 1, 0).unwrap();
    let mut received = [[elsewhere::Position([0.0; 2])]];
    b.recv(&mut received, 0, 0).unwrap();
    assert_eq!(received, [[elsewhere::Position([1.0, 2.0])]]);
}
