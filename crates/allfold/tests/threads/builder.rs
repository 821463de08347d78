//! The ways to form a group.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use allfold::ErrorKind::{Invalid, Late, System};
use allfold::{Endpoint, Group, Op, Store, StoreError};

use crate::support::{MOMENT, assert_fails, builder, in_threads, on_each};

#[derive(Default)]
struct Table {
    values: Mutex<HashMap<String, Vec<u8>>>,
    counters: Mutex<HashMap<String, u64>>,
    is_down: bool,
}

impl Store for Table {
    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        if self.is_down {
            return Err("the disk is full".into());
        }
        self.values.lock().unwrap().entry(key.to_owned()).or_default().extend(value);
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Vec<u8>, StoreError> {
        Ok(self.values.lock().unwrap()[key].clone())
    }

    fn add(&self, key: &str, amount: u64) -> Result<u64, StoreError> {
        let mut counters = self.counters.lock().unwrap();
        Ok(*counters.entry(key.to_owned()).and_modify(|count| *count += amount).or_insert(amount))
    }
}

/// Unlike that of any other run of the tests.
fn job(name: &str) -> String {
    format!("allfold-test-{name}-{}", std::process::id())
}

fn sum(group: &Group, value: usize) -> usize {
    let mut data = vec![value; 20_000];
    group.all_reduce(&mut data, Op::Sum).unwrap();
    data[0]
}

#[test]
fn ranks_of_one_job_find_each_other_again_and_again() {
    in_threads(6, |index| {
        let (job, rank) = (job(["left", "right"][index / 3]), index % 3);
        for _ in 0..5 {
            let group = builder().job(&job).name("dp").rank(rank).size(3).build().unwrap();
            assert_eq!((group.rank(), group.size(), group.name()), (rank, 3, "dp"));
            assert_eq!(sum(&group, index), [3, 12][index / 3]);
        }
    });
}

#[test]
fn one_store_forms_groups_again_and_again() {
    let store = Table::default();
    in_threads(3, |rank| {
        for round in 0..5 {
            let group = builder().store(&store).rank(rank).size(3).build().unwrap();
            assert_eq!(sum(&group, round + rank), 3 * round + 3);
            group.shutdown().unwrap();
        }
    });
    assert!(store.values.lock().unwrap().keys().all(|key| key.starts_with("allfold/")));
}

#[test]
fn a_store_that_fails_is_quoted() {
    let store = Table { is_down: true, ..Table::default() };
    let outcome = builder().store(&store).rank(0).size(2).build();
    assert_fails(outcome, System, &["forming group \"world\" failed", "the disk is full"]);
}

#[test]
fn ranks_that_never_join_are_named() {
    let store = Table::default();
    for way in [builder().store(&store), builder().job(&job("alone"))] {
        let error = assert_fails(way.timeout(MOMENT).rank(0).size(3).build(), Late, &["not join"]);
        assert_eq!(error.ranks(), [1, 2]);
    }
}

#[test]
fn groups_share_an_endpoint() {
    let stores = [Table::default(), Table::default()];
    in_threads(2, |index| {
        let endpoint = Endpoint::new().unwrap();
        let join = |store, rank| builder().endpoint(&endpoint).store(store).rank(rank).size(2);
        let first = join(&stores[0], index).build().unwrap();
        let second = join(&stores[1], 1 - index).build().unwrap();
        let again = join(&stores[0], index).build().unwrap();
        drop(endpoint);
        on_each(&[first, again], |group| assert_eq!(sum(group, index + 1), 3));
        assert_eq!((second.rank(), sum(&second, 5)), (1 - index, 10));
    });
}

#[test]
fn two_ranks_of_one_group_cannot_share_an_endpoint() {
    let (store, endpoint) = (Table::default(), Endpoint::new().unwrap());
    in_threads(2, |rank| {
        let outcome = builder().endpoint(&endpoint).store(&store).rank(rank).size(2).build();
        assert_fails(outcome, Invalid, &["share an endpoint"]);
    });
}

#[test]
fn bad_arguments_are_refused() {
    let endpoint = Endpoint::new().unwrap();
    let alone = || builder().rank(0).size(1);
    for (way, why) in [
        (builder().rank(0), "set both the rank and the size"),
        (builder().size(2), "set both the rank and the size"),
        (builder().rank(2).size(2), "rank 2 must be less than the size, 2"),
        (builder().rank(0).size(0), "ranks, not 0"),
        (builder().rank(0).size(usize::MAX), "a group has 1 to"),
        (alone().heartbeat_timeout(Duration::ZERO), "heartbeat time-out must be at least"),
        (alone().endpoint(&endpoint).staging_bytes(0), "a shared endpoint keeps its own"),
    ] {
        assert_fails(way.name("tp").build(), Invalid, &["forming group \"tp\" failed", why]);
    }
    assert!(alone().staging_bytes(usize::MAX).build().is_err());
    assert_fails(builder().threads(0), Invalid, &["ranks, not 0"]);
    for way in [alone(), builder().job("any"), builder().endpoint(&endpoint)] {
        assert_fails(way.threads(2), Invalid, &["ranks that are threads take no"]);
    }
}

#[test]
fn the_longest_time_outs_do_not_overflow() {
    let longest = Duration::MAX;
    let way = builder().timeout(longest).sync_timeout(longest).heartbeat_timeout(longest);
    on_each(&way.threads(2).unwrap(), |group| {
        group.queue().barrier().unwrap().wait().unwrap();
        assert_eq!(sum(group, 1), 2);
        group.shutdown().unwrap();
    });
}
