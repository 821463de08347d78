//! Votes and re-forming with no process lost, and the calls that are refused.

use allfold::{ErrorKind, Group, Op};

fn on_each(hosts: &[usize], body: impl Fn(Group) + Sync) {
    let groups = Group::builder().threads_on_hosts(hosts).unwrap();
    std::thread::scope(|scope| {
        groups.into_iter().for_each(|group| _ = scope.spawn(|| body(group)))
    });
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: allfold::Result<T>, phrase: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(phrase), "{error}");
}

fn count(group: &Group) -> u32 {
    let mut ones = [1];
    group.all_reduce(&mut ones, Op::Sum).unwrap();
    ones[0]
}

#[test]
fn a_vote_is_true_only_if_all_vote_so() {
    on_each(&[0, 0, 1], |group| {
        for votes in 0..8 {
            assert_eq!(group.agree(votes >> group.rank() & 1 == 1).unwrap(), votes == 7);
        }
        assert_eq!(count(&group), 3);
    });
}

#[test]
fn a_rank_that_has_left_has_no_vote_and_no_place() {
    for hosts in [[0, 0, 0], [0, 1, 2]] {
        on_each(&hosts, |group| {
            // Its endpoint stays, so only its leave notice tells the others.
            let alone = group.subgroup("alone", &[group.rank()]).unwrap();
            let all = group.subgroup("all", &[0, 1, 2]).unwrap();
            if group.rank() == 2 {
                assert!(all.agree(true).unwrap());
                assert!(!all.agree(true).unwrap(), "only a re-formed group votes again");
                let rest = all.shrink().unwrap();
                assert_eq!((rest.former_ranks(), count(&rest)), (&[Some(2)][..], 1));
            }
            drop((all, alone));
            group.barrier().unwrap();
        });
    }
}

#[test]
fn all_ranks_go_on_after_a_mismatch_or_an_abort() {
    for hosts in [[0, 0, 0], [0, 1, 1]] {
        on_each(&hosts, |group| {
            let error = group.all_reduce(&mut vec![0u8; 1 + group.rank()], Op::Sum).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch);
            let second = group.shrink().unwrap();
            assert_eq!((second.rank(), count(&second)), (group.rank(), 3));
            assert_eq!(group.barrier(), Err(error));
            assert_refused(group.shrink(), "re-formed already");
            drop(group);

            second.barrier().unwrap();
            if second.rank() == 1 {
                second.abort("to start over");
            }
            assert!(!second.agree(second.rank() != 1).unwrap());
            assert_eq!(count(&second.shrink().unwrap()), 3);
        });
    }
}

#[test]
fn bad_calls_are_refused_and_leave_the_group_as_it_was() {
    on_each(&[0, 0], |group| {
        assert_eq!(group.former_ranks(), []);
        assert_refused(group.grow(), "a group of threads");
        assert_refused(group.shrink_to(&[0, 1, 2]), "there is no rank 2");
        assert_refused(group.shrink_to(&[1 - group.rank()]), "only members take part");
        assert_eq!(count(&group), 2);
        group.shutdown().unwrap();
        assert_refused(group.shrink(), "shut down");
    });
}

#[test]
fn a_newcomer_takes_no_shared_endpoint() {
    let endpoint = allfold::Endpoint::new().unwrap();
    assert_refused(Group::builder().job("any").endpoint(&endpoint).join(), "of its own");
}

#[test]
fn a_program_that_was_started_by_itself_has_no_newcomers() {
    let alone = Group::builder().rank(0).size(1).build().unwrap();
    assert!(alone.agree(true).unwrap() && alone.grow().unwrap().is_none());
    assert_eq!(count(&alone.shrink().unwrap()), 1);
}
