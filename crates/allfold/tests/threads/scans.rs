//! Scans: rank r gets the bits of a one-host all-reduce over the ranks up to r, on any layout.

use std::fmt::Debug;

use allfold::ErrorKind::{Invalid, Mismatch};
use allfold::{Buffer, Complex, Group, Op, bf16, f16};
use fastrand::Rng;

use crate::reference::{Model, OPS};
use crate::support::{assert_fails, builder, on_each, read, seed, world};

const KIB: usize = 1 << 10;

/// How a rank makes its call.
#[derive(Clone, Copy, Debug)]
enum Form {
    InPlace,
    Apart,
    Queued,
    InGroupMemory,
    Strided,
}

const FORMS: [Form; 5] =
    [Form::InPlace, Form::Apart, Form::Queued, Form::InGroupMemory, Form::Strided];

fn scan<T: Model>(group: &Group, input: &[T], op: Op, is_exclusive: bool, form: Form) -> Vec<T> {
    let (mut data, len) = (input.to_vec(), input.len());
    let buffer = match (form, is_exclusive) {
        (Form::InPlace, false) => return group.scan(&mut data, op).map(|()| data).unwrap(),
        (Form::InPlace, true) => {
            return group.exclusive_scan(&mut data, op).map(|()| data).unwrap();
        }
        (Form::Apart, _) => {
            data.fill(T::zeroed());
            let call = if is_exclusive { Group::exclusive_scan_into } else { Group::scan_into };
            return call(group, input, &mut data, op).map(|()| data).unwrap();
        }
        (Form::Queued, _) => Buffer::from(data),
        (Form::InGroupMemory, _) => {
            let buffer = group.alloc(len).unwrap();
            buffer.try_borrow_mut().unwrap().copy_from_slice(input);
            buffer
        }
        (Form::Strided, _) => Buffer::from(data.iter().flat_map(|&it| [it; 2]).collect::<Vec<_>>()),
    };
    let step = if matches!(form, Form::Strided) { 2 } else { 1 };
    let view = buffer.strided(0, &[(len, step)]).unwrap();
    let call = if is_exclusive { allfold::Queue::exclusive_scan } else { allfold::Queue::scan };
    call(group.queue(), &view, &view, op).unwrap().wait().unwrap();
    read(&buffer).into_iter().step_by(step as usize).collect()
}

fn check<T: Model>(groups: &[Group], rng: &mut Rng, bytes: usize) {
    let is_defined = |op: &&Op| T::supports(**op) && !matches!(op, Op::Avg | Op::PremulSum(_));
    let op = **rng.choice(&OPS.iter().filter(is_defined).collect::<Vec<_>>()).unwrap();
    let (len, is_exclusive) = (bytes.div_ceil(size_of::<T>()), rng.bool());
    let inputs: Vec<_> = groups.iter().map(|_| T::random(rng, len)).collect();
    let forms: Vec<_> = groups.iter().map(|_| *rng.choice(&FORMS).unwrap()).collect();
    on_each(groups, |group| {
        let (rank, size) = (group.rank(), group.size());
        let elements = inputs[rank].chunks(size_of::<T>());
        let input: Vec<T> = elements.map(bytemuck::checked::pod_read_unaligned).collect();
        let result = scan(group, &input, op, is_exclusive, forms[rank]);
        let count = rank + usize::from(!is_exclusive);
        if count > 0 {
            let mut got = bytemuck::cast_slice(&result).to_vec();
            let mut wanted = T::reduce(&vec![op; count], &inputs[..count], &vec![0; count]);
            T::level_nans(&mut got);
            T::level_nans(&mut wanted);
            let case = (std::any::type_name::<T>(), len, op, is_exclusive, &forms);
            assert!(got == wanted, "rank {rank} of {size} has wrong bits in {case:?}");
        }
    });
}

fn check_sizes(groups: &[Group]) {
    let checks = [
        check::<f16>,
        check::<bf16>,
        check::<f32>,
        check::<f64>,
        check::<i8>,
        check::<u64>,
        check::<bool>,
        check::<Complex<f32>>,
    ];
    let rng = &mut Rng::with_seed(seed() ^ groups.len() as u64);
    let longest = 1200 * KIB / groups.len();
    for bytes in [0, 1, 32, 400, KIB, 4 * KIB + 2, 9 * KIB, 33 * KIB, longest] {
        for _ in 0..3 {
            rng.choice(&checks).unwrap()(groups, rng, bytes);
        }
    }
}

#[test]
fn on_one_host() {
    for size in [1, 2, 3, 8, 17] {
        check_sizes(&world(size));
    }
    check_sizes(&builder().cores(64).threads_per_rank(1).threads(2).unwrap());
    check_sizes(&builder().staging_bytes(0).threads(3).unwrap());
}

#[test]
fn across_hosts() {
    for hosts in [&[0, 1][..], &[0, 0, 1, 1], &[5, 2, 5, 2, 5, 0, 0]] {
        check_sizes(&builder().threads_on_hosts(hosts).unwrap());
    }
    check_sizes(&builder().slice_bytes(5000).threads_on_hosts(&[0, 1, 1]).unwrap());
}

#[test]
fn the_first_rank_of_an_exclusive_scan_gets_the_identity() {
    fn first<T: Model + PartialEq + Debug>(group: &Group, own: T, identities: &[(Op, T)]) {
        for &(op, identity) in identities {
            for len in [1, 20_000] {
                let result = scan(group, &vec![own; len], op, true, Form::InPlace);
                assert_eq!(result, vec![[identity, own][group.rank()]; len], "{op}");
            }
        }
    }
    use Op::*;
    for groups in [world(2), builder().threads_on_hosts(&[0, 1]).unwrap()] {
        on_each(&groups, |group| {
            first(group, 7i16, &[(Sum, 0), (Product, 1), (Min, i16::MAX), (Max, i16::MIN)]);
            first(group, 7u32, &[(And, u32::MAX), (Or, 0), (Xor, 0), (Max, 0)]);
            first(group, 7.0, &[(Sum, 0.0), (Min, f64::INFINITY), (Max, f64::NEG_INFINITY)]);
            first(group, bf16::PI, &[(Product, bf16::ONE), (Min, bf16::INFINITY)]);
            first(group, true, &[(Sum, false), (And, true), (Min, true)]);
            first(group, Complex::new(2f32, 3.0), &[(Product, Complex::ONE)]);
        });
    }
}

#[test]
fn an_average_is_refused() {
    on_each(&world(2), |group| {
        let phrases = ["exclusive_scan #1", "avg is not defined for a scan"];
        assert_fails(group.exclusive_scan(&mut [1.0], Op::Avg), Invalid, &phrases);
        group.barrier().unwrap();
    });
}

#[test]
fn a_scan_matches_no_other_call() {
    for len in [1, 100_000] {
        for groups in [world(3), builder().threads_on_hosts(&[0, 1, 1]).unwrap()] {
            on_each(&groups, |group| {
                let call = [Group::scan, Group::exclusive_scan, Group::all_reduce][group.rank()];
                let lines = ["rank 0  scan", "rank 1  exclusive_scan", "rank 2  all_reduce"];
                let lines = lines.map(|line| format!("{line}(sum, f32 x {len})"));
                let outcome = call(group, &mut vec![1f32; len], Op::Sum);
                assert_fails(outcome, Mismatch, &lines.each_ref().map(String::as_str));
            });
        }
    }
}
