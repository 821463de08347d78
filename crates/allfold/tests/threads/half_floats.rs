//! Across hosts, the partial results of f16 and bf16 neither overflow nor underflow.

use allfold::{Group, Op, Split, bf16, f16};
use bytemuck::{Pod, cast, cast_slice};
use fastrand::Rng;

use crate::reference::Model;
use crate::support::{builder, on_each, seed};

fn on(hosts: &[usize]) -> Vec<Group> {
    builder().threads_on_hosts(hosts).unwrap()
}

/// Each rank reduces copies of its value: a few, and enough for several slices.
fn assert_reduces_to(groups: &[Group], op: Op, inputs: [f32; 4], result: f32) {
    on_each(groups, |group| {
        for len in [1, 600_001] {
            let mut data = vec![f16::from_f32(inputs[group.rank()]); len];
            group.all_reduce(&mut data, op).unwrap();
            assert_eq!(data.iter().find(|it| it.to_f32() != result), None, "{op} of {inputs:?}");
        }
    });
}

#[test]
fn a_host_s_f16_result_may_lie_outside_the_range_of_f16() {
    let (groups, least) = (on(&[0, 0, 1, 1]), 2f32.powi(-24));
    assert_reduces_to(&groups, Op::Sum, [60000.0, 60000.0, -60000.0, -60000.0], 0.0);
    assert_reduces_to(&groups, Op::Sum, [60000.0, 60000.0, 0.0, 0.0], f32::INFINITY);
    assert_reduces_to(&groups, Op::Product, [49152.0, 32768.0, 1.0 / 32768.0, 1.0 / 32768.0], 1.5);
    assert_reduces_to(&groups, Op::PremulSum(4.0), [60000.0, 0.0, -59968.0, 0.0], 128.0);
    assert_reduces_to(&groups, Op::PremulSum(0.25), [least; 4], least);
    assert_reduces_to(&groups, Op::Avg, [least, 0.0, least, least], least);
}

/// The first host's sum is 2^128 - 2^118, which fits f32 but rounds to 2^128 in bf16.
#[test]
fn a_host_s_bf16_result_may_round_up_to_the_limit_of_f32() {
    let (max, rest) = (bf16::MAX.to_f32(), 3.0 * 2f32.powi(118));
    let rows = [
        ([max, rest, -max, 0.0], 2f32.powi(120)),
        ([-max, -rest, max / 2.0, max / 2.0], -2f32.powi(120)),
        // These overflow on one host too.
        ([max, rest, 0.0, 0.0], f32::INFINITY),
        ([max, max, -max, 0.0], f32::INFINITY),
    ];
    on_each(&on(&[0, 0, 1, 1]), |group| {
        for ((inputs, result), len) in rows.into_iter().zip([1, 20_001, 20_001, 1]) {
            for op in [Op::Sum, Op::PremulSum(1.0)] {
                let mut data = vec![bf16::from_f32(inputs[group.rank()]); len];
                group.all_reduce(&mut data, op).unwrap();
                assert_eq!(data.iter().find(|it| it.to_f32() != result), None, "{op} {inputs:?}");
            }
        }
    });
}

fn assert_average_of_equals<T: Model + Pod + Into<f32>>(group: &Group) {
    let values: Vec<T> =
        (0..=u16::MAX).map(cast::<u16, T>).filter(|&it| !it.into().is_nan()).collect();
    let mut data = values.clone();
    group.all_reduce(&mut data, Op::Avg).unwrap();
    let mut pairs = cast_slice::<T, u16>(&values).iter().zip(cast_slice::<T, u16>(&data));
    assert_eq!(pairs.find(|(value, average)| value != average), None);
}

#[test]
fn the_average_of_equal_values_is_that_value() {
    for hosts in
        [&[0, 1][..], &[0, 0, 1, 1], &[0, 1, 1, 2, 2, 2, 2, 2], &[0, 1, 0, 1, 0, 1], &[0; 3]]
    {
        on_each(&on(hosts), |group| {
            assert_average_of_equals::<f16>(group);
            assert_average_of_equals::<bf16>(group);
        });
    }
}

/// The ranks' elements at one index are of about one magnitude, which is often at an end of the range.
fn random_inputs<T: Pod>(rng: &mut Rng, ranks: usize, len: usize, infinity: u16) -> Vec<Vec<T>> {
    let spread = 3 << infinity.trailing_zeros();
    let floors = [0, infinity / 2 - spread / 2, infinity - spread];
    // Long stretches without a large element take a short cut.
    let stretches = || vec![floors[rng.usize(..3)]; if rng.u8(..16) == 0 { 1500 } else { 1 }];
    let floors: Vec<_> = std::iter::repeat_with(stretches).flatten().take(len).collect();
    let mut draw = |floor: &u16| cast((floor + rng.u16(..spread)) | rng.u16(..2) << 15);
    (0..ranks).map(|_| floors.iter().map(&mut draw).collect()).collect()
}

fn check_random_call<T: Model + Pod>(
    rng: &mut Rng,
    (groups, hosts): (&[Group], &[usize]),
    op: Op,
    infinity: u16,
) {
    // Inside the signature exchange, or in shards.
    let most = [3, 200, 4000][rng.usize(..3)];
    let (size, block) = (hosts.len(), rng.usize(1..=most));
    let (inputs, root) = (random_inputs::<T>(rng, size, size * block, infinity), rng.usize(..size));
    let with_factor = |_| match op {
        Op::PremulSum(_) => Op::PremulSum(rng.f64() * 4.0 - 2.0),
        op => op,
    };
    let ops: Vec<_> = (0..size).map(with_factor).collect();
    let bytes: Vec<_> = inputs.iter().map(|input| cast_slice(input).to_vec()).collect();
    let mut wanted = T::reduce(&ops, &bytes, hosts);
    T::level_nans(&mut wanted);

    on_each(groups, |group| {
        let (rank, mut output) = (group.rank(), inputs[0].clone());
        let assert_right = |call: &str, output: &[T], first: usize| {
            let mut got = cast_slice(output).to_vec();
            T::level_nans(&mut got);
            let is_right = got == wanted[2 * first..][..got.len()];
            assert!(is_right, "TEST_SEED={}: {call}({op}) of {block} on {hosts:?}", seed());
        };
        group.all_reduce_into(&inputs[rank], &mut output, ops[rank]).unwrap();
        assert_right("all_reduce", &output, 0);
        output.fill(T::zeroed());
        group.reduce_into(&inputs[rank], &mut output, ops[rank], root).unwrap();
        assert_right("reduce", if rank == root { &output } else { &[] }, 0);
        let own = &mut output[..block];
        group.reduce_scatter_into(&inputs[rank], own, ops[rank], Split::Even).unwrap();
        assert_right("reduce_scatter", own, rank * block);
    });
}

#[test]
fn random_layouts_round_each_host_s_result_once_and_keep_its_range() {
    let rng = &mut Rng::with_seed(seed());
    // More than 16 hosts take another level of the tree.
    for (count, extra_ranks) in [(2, 2), (rng.usize(2..6), rng.usize(1..7)), (3, 0), (17, 2)] {
        let mut hosts: Vec<_> = (0..count).collect();
        hosts.extend((0..extra_ranks).map(|_| rng.usize(..count)));
        rng.shuffle(&mut hosts);
        let groups = builder().slice_bytes(rng.usize(10_000..80_000)).threads_on_hosts(&hosts);
        let layout = (&groups.unwrap()[..], &hosts[..]);
        for op in [Op::Sum, Op::Avg, Op::Product, Op::PremulSum(1.0)] {
            check_random_call::<f16>(rng, layout, op, f16::INFINITY.to_bits());
            check_random_call::<bf16>(rng, layout, op, bf16::INFINITY.to_bits());
        }
    }
}
