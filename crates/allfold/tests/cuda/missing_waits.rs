//! Shows that the other tests would catch a missing wait: their checks fail once the driver's test
//! double stops honouring events.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::driver::UserStream;
use crate::harness::cases;
use crate::machine::{device_of, lacks_double};
use crate::rank::{KIB, builder, on_each, warm_pair};
use crate::routes::SMALL_POOL;
use crate::streams::sum_behind_a_stall;
use crate::system::exit_at_once;

/// `check` has to pass, and to panic with this `complaint` once the double says that every event
/// has been reached.
fn assert_notices(complaint: &str, check: fn()) {
    let switch = "DOUBLE_EARLY_QUERIES";
    for value in cases(["0", "1"]) {
        let mut ranks = SMALL_POOL.job(1).env(switch, value).start(|me| {
            me.tell(catch_unwind(AssertUnwindSafe(check)).is_ok());
            exit_at_once(0);
        });
        assert_eq!(ranks.hear::<bool>(0), value == "0", "whether it passed with {switch}={value}");
        assert_eq!(ranks.stderr(0).contains(complaint), value == "1");
    }
}

fn sums() {
    on_each(&builder().threads(3).unwrap(), |rank| {
        for (salt, len) in (0..).zip([100 * KIB, 600 * KIB].repeat(2)) {
            rank.all_reduce(salt, len).unwrap();
        }
    });
}

#[test]
fn a_host_that_does_not_wait_for_a_stage_is_noticed() {
    if !lacks_double() {
        assert_notices("the sum is wrong", sums);
    }
}

#[test]
fn a_rank_that_does_not_wait_for_its_device_across_hosts_is_noticed() {
    if !lacks_double() {
        assert_notices("the sum is wrong", || {
            let groups = builder().threads_on_hosts(&[0, 1, 0, 1]).unwrap();
            on_each(&groups, |rank| {
                (0..2).for_each(|salt| rank.all_reduce(salt, 100 * KIB).unwrap())
            });
        });
    }
}

#[test]
fn a_call_that_does_not_wait_for_its_stream_is_noticed() {
    if !lacks_double() {
        assert_notices("streams.rs", || {
            let device = device_of(0);
            sum_behind_a_stall(&warm_pair(&device), &UserStream::own(&device));
        });
    }
}
