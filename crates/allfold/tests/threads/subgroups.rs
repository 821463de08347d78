//! Groups made of some of another group's ranks.

use allfold::ErrorKind::{Aborted, Invalid};
use allfold::{Buffer, Group, Op, Split};

use crate::support::{assert_fails, in_threads, on_each, read, world};

/// Each member's `id`, in the order of the group's ranks.
fn members(group: &Group, id: usize) -> Vec<usize> {
    let mut ids = vec![0; group.size()];
    group.all_gather_into(&[id], &mut ids, Split::Even).unwrap();
    ids
}

#[test]
fn ranks_are_numbered_in_the_order_given() {
    on_each(&world(5), |group| {
        let lists: [&[usize]; 4] = [&[3, 0, 4], &[2, 1], &[4, 3, 2, 1, 0], &[1]];
        for ranks in lists.into_iter().filter(|ranks| ranks.contains(&group.rank())) {
            let sub = group.subgroup("some", ranks).unwrap();
            assert_eq!((sub.name(), ranks[sub.rank()]), ("some", group.rank()));
            assert_eq!(members(&sub, group.rank()), ranks);
        }
        assert_eq!(members(group, group.rank()), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn a_nested_list_counts_in_its_parent() {
    on_each(&world(4)[1..], |group| {
        let outer = group.subgroup("outer", &[3, 1, 2]).unwrap();
        if outer.rank() != 1 {
            let inner = outer.subgroup("inner", &[2, 0]).unwrap();
            assert_eq!(members(&inner, group.rank()), [2, 3]);
        }
        assert_eq!(members(&outer, group.rank()), [3, 1, 2]);
    });
}

#[test]
fn the_same_list_twice_gives_two_groups() {
    on_each(&world(2), |group| {
        let twins = [(); 2].map(|()| group.subgroup("twin", &[0, 1]).unwrap());
        let data = [Buffer::from(vec![1]), Buffer::from(vec![10])];
        let order = [group.rank(), 1 - group.rank()];
        let works = order.map(|i| twins[i].queue().all_reduce(&data[i], &data[i], Op::Sum));
        works.into_iter().for_each(|work| work.unwrap().wait().unwrap());
        assert_eq!(data.each_ref().map(read), [[2], [20]]);
    });
}

#[test]
fn groups_come_and_go() {
    on_each(&world(3), |group| {
        for _ in 0..50 {
            assert_eq!(
                members(&group.subgroup("brief", &[2, 0, 1]).unwrap(), group.rank()),
                [2, 0, 1]
            );
        }
    });
}

#[test]
fn bad_lists_are_refused() {
    let groups = world(2);
    let refused = |ranks: &[usize], why| {
        assert_fails(groups[0].subgroup("bad", ranks), Invalid, &["\"bad\"", why]);
    };
    refused(&[], "rank 0 is not one of them");
    refused(&[1], "rank 0 is not one of them");
    refused(&[0, 1, 0], "rank 0 is listed twice");
    refused(&[0, 2], "there is no rank 2");
    on_each(&groups, |group| {
        assert_eq!(members(&group.subgroup("good", &[0, 1]).unwrap(), group.rank()), [0, 1]);
    });
}

#[test]
fn a_subgroup_outlives_its_parent() {
    let parents = world(3);
    let subs = in_threads(2, |rank| parents[rank].subgroup("heir", &[0, 1]).unwrap());
    parents[0].shutdown().unwrap();
    assert_fails(parents[0].subgroup("late", &[0]), Invalid, &["shut down"]);
    drop(parents);
    on_each(&subs, |sub| {
        let mut data = vec![1; 100_000];
        sub.all_reduce(&mut data, Op::Sum).unwrap();
        assert!(data == vec![2; 100_000]);
        assert_eq!(members(&sub.subgroup("grandchild", &[1, 0]).unwrap(), sub.rank()), [1, 0]);
    });
}

#[test]
fn a_parent_outlives_an_aborted_subgroup() {
    on_each(&world(2), |group| {
        let sub = group.subgroup("aborted", &[0, 1]).unwrap();
        if group.rank() == 0 {
            sub.abort("no longer wanted");
        }
        assert_fails(sub.barrier(), Aborted, &["no longer wanted"]);
        assert_eq!(members(group, group.rank()), [0, 1]);
    });
}

#[test]
fn a_shared_buffer_serves_any_group() {
    const LEN: usize = 50_000;
    let unrelated = world(3);
    on_each(&world(3), |group| {
        let sub = group.subgroup("part", [&[2, 0][..], &[1], &[2, 0]][group.rank()]).unwrap();
        let groups = [group, &sub, &unrelated[group.rank()]];
        for owner in groups {
            let data = owner.alloc::<usize>(LEN).unwrap();
            assert!(read(&data) == vec![0; LEN]);
            for user in groups {
                data.try_borrow_mut().unwrap().fill(1);
                user.queue().all_reduce(&data, &data, Op::Sum).unwrap().wait().unwrap();
                assert!(read(&data) == vec![user.size(); LEN], "of {owner:?} in {user:?}");
            }
        }
    });
}
