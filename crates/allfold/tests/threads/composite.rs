//! The calls that are made of several collectives: `min_loc`, `max_loc` and `split`.

use allfold::ErrorKind::{Invalid, Mismatch};
use allfold::{Complex, Group, Op, Split};
use fastrand::Rng;

use crate::support::{assert_fails, builder, on_each, seed, world};

fn layouts() -> [Vec<Group>; 2] {
    [world(5), builder().threads_on_hosts(&[0, 1, 0, 1, 2]).unwrap()]
}

#[test]
fn the_lowest_location_of_the_best_value_wins() {
    let rng = &mut Rng::with_seed(seed());
    for groups in layouts() {
        for len in [0, 1, 50, 20_000] {
            let mut draw = |_| (0..len).map(|_| (rng.i16(-2..2), rng.i64(..))).collect::<Vec<_>>();
            let pairs: Vec<_> = groups.iter().map(&mut draw).collect();
            on_each(&groups, |group| {
                for sign in [1, -1] {
                    let (mut values, mut locations): (Vec<_>, Vec<_>) =
                        pairs[group.rank()].iter().copied().unzip();
                    let call = if sign == 1 { Group::min_loc } else { Group::max_loc };
                    call(group, &mut values, &mut locations).unwrap();
                    let best = |index: usize| {
                        let offers = pairs.iter().map(|pairs| pairs[index]);
                        offers.min_by_key(|&(value, location)| (sign * value, location)).unwrap()
                    };
                    assert!(values.into_iter().zip(locations).eq((0..len).map(best)));
                }
            });
        }
    }
}

#[test]
fn nan_wins_and_negative_zero_is_below_zero() {
    for groups in layouts() {
        on_each(&groups, |group| {
            let odd = |rank, value: f32| if group.rank() == rank { value } else { 0.0 };
            let (mut values, mut ranks) =
                ([odd(3, f32::NAN), odd(2, -0.0)], [group.rank() as i64; 2]);
            group.min_loc(&mut values, &mut ranks).unwrap();
            assert!(values[0].is_nan() && values[1].is_sign_negative());
            assert_eq!(ranks, [3, 2]);
        });
    }
}

#[test]
fn bad_arguments_are_refused_by_name() {
    on_each(&world(2), |group| {
        let phrases = ["min_loc #1", "2 values, but 1 locations"];
        assert_fails(group.min_loc(&mut [1, 2], &mut [0]), Invalid, &phrases);
        let unordered = group.max_loc(&mut [Complex::new(1f32, 0.0)], &mut [0]);
        assert_fails(unordered, Invalid, &["max_loc #2", "no order"]);
        group.barrier().unwrap();
    });
}

#[test]
fn they_do_not_match_the_collectives_that_they_are_made_of() {
    for groups in layouts() {
        on_each(&groups, |group| {
            let outcome = match group.rank() {
                0 => group.min_loc(&mut [1.0], &mut [0]),
                _ => group.all_reduce(&mut [1.0], Op::Min),
            };
            assert_fails(outcome, Mismatch, &["min_loc(f64 x 1)", "all_reduce(min, f64 x 1)"]);
        });
    }
    on_each(&world(2), |group| {
        let outcome = match group.rank() {
            0 => group.split(Some(0), 0).map(drop),
            _ => group.all_gather(&mut [0i64; 6], Split::Even),
        };
        assert_fails(outcome, Mismatch, &["rank 0  split()", "all_gather(i64 x 3 a rank)"]);
    });
}

#[test]
fn a_split_orders_each_color_by_key_and_then_by_rank() {
    for groups in layouts() {
        on_each(&groups, |group| {
            let places = [(Some(-1), 5), (None, 0), (Some(-1), -5), (Some(0), 9), (Some(-1), 5)];
            let (color, key) = places[group.rank()];
            for _ in 0..2 {
                let part = group.split(color, key).unwrap();
                assert_eq!(part.is_some(), color.is_some());
                let Some(part) = part else { continue };
                let mut members = vec![group.rank(); part.size()];
                part.all_gather(&mut members, Split::Even).unwrap();
                match color {
                    Some(0) => assert_eq!((part.name(), members), ("world/0", vec![3])),
                    _ => assert_eq!((part.name(), members), ("world/-1", vec![2, 0, 4])),
                }
            }
        });
    }
}
