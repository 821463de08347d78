//! No input is known to make a call panic, so these tests inject the panic.

use std::time::Duration;

use crate::group::GroupState;
use crate::{ErrorKind, Group, Op};

const PANICS: &str = "rank 0 panics";

pub(super) fn panic_if_asked(group: &GroupState) {
    assert!(&*group.name != PANICS || group.rank != 0, "as the test asked");
}

#[test]
fn a_panic_in_a_collective_aborts_the_group_and_lets_it_go() {
    for (hosts, is_queued) in [([0, 0], false), ([0, 0], true), ([0, 1], false), ([0, 1], true)] {
        let builder = Group::builder().name(PANICS).timeout(Duration::from_secs(60));
        let groups = builder.threads_on_hosts(&hosts).unwrap();
        let first = match is_queued {
            true => groups[0].queue().barrier().and_then(|work| work.wait()),
            false => groups[0].all_reduce(&mut [1.0; 1 << 14], Op::Sum),
        };
        let second = groups[1].recv(&mut [0], 0, 0).map(drop);
        for error in [first.unwrap_err(), second.unwrap_err()] {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[0][..]), "{error}");
            assert!(error.to_string().contains("panicked: as the test asked"), "{error}");
        }
        drop(groups);
    }
}
