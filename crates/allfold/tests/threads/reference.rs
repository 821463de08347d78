//! Random elements of each type, and their reductions in plain scalar code. Both work on bytes.

use std::ops::Mul;

use allfold::{Complex, Op, Opaque, bf16, f16};
use bytemuck::{Pod, Zeroable};
use fastrand::Rng;

pub const OPS: [Op; 9] =
    [Op::Sum, Op::Avg, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor, Op::PremulSum(1.0)];

pub trait Model: allfold::Element + bytemuck::CheckedBitPattern {
    fn random(rng: &mut Rng, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len * size_of::<Self>()];
        rng.fill(&mut bytes);
        bytes
    }

    fn supports(op: Op) -> bool;

    /// `ops` has each rank's op, for its factor, and `hosts` each rank's host.
    fn reduce(ops: &[Op], inputs: &[Vec<u8>], hosts: &[usize]) -> Vec<u8>;

    /// Gives all NaNs the same bits.
    fn level_nans(_bytes: &mut [u8]) {}
}

/// Its size divides no slot and no cache line.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Particle {
    position: [u16; 6],
    id: u16,
}

impl Opaque for Particle {}

impl Model for Particle {
    fn supports(_: Op) -> bool {
        false
    }

    fn reduce(_: &[Op], _: &[Vec<u8>], _: &[usize]) -> Vec<u8> {
        unreachable!()
    }
}

fn tree<A: Copy>(inputs: &[Vec<A>], combine: fn(A, A) -> A) -> Vec<A> {
    if let [only] = inputs {
        return only.clone();
    }
    let (left, right) = inputs.split_at(inputs.len().next_power_of_two() / 2);
    let (left, right) = (tree(left, combine), tree(right, combine));
    left.into_iter().zip(right).map(|(a, b)| combine(a, b)).collect()
}

/// The tree over each host's ranks, a rounding that knows how many they are, and the tree over the
/// hosts.
fn levels<A: Copy>(
    inputs: &[Vec<A>],
    hosts: &[usize],
    round: impl Fn(A, usize) -> A,
    combine: fn(A, A) -> A,
) -> Vec<A> {
    let firsts: Vec<_> =
        (0..hosts.len()).filter(|&rank| !hosts[..rank].contains(&hosts[rank])).collect();
    if firsts.len() <= 1 {
        return tree(inputs, combine);
    }
    let on_host = |&first: &usize| {
        let ranks = (0..hosts.len()).filter(|&rank| hosts[rank] == hosts[first]);
        let inputs: Vec<_> = ranks.map(|rank| inputs[rank].clone()).collect();
        tree(&inputs, combine).into_iter().map(|x| round(x, inputs.len())).collect()
    };
    tree(&firsts.iter().map(on_host).collect::<Vec<_>>(), combine)
}

fn decode<T: Pod>(bytes: &[u8]) -> Vec<T> {
    let mut values = vec![T::zeroed(); bytes.len() / size_of::<T>()];
    bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes);
    values
}

fn encode<T: Pod>(values: Vec<T>) -> Vec<u8> {
    bytemuck::cast_slice(&values).to_vec()
}

impl Model for bool {
    fn random(rng: &mut Rng, len: usize) -> Vec<u8> {
        (0..len).map(|_| u8::from(rng.bool())).collect()
    }

    fn supports(op: Op) -> bool {
        !matches!(op, Op::Avg | Op::PremulSum(_))
    }

    fn reduce(ops: &[Op], inputs: &[Vec<u8>], hosts: &[usize]) -> Vec<u8> {
        match ops[0] {
            Op::Sum | Op::Max | Op::Or => levels(inputs, hosts, |x, _| x, |a, b| a | b),
            Op::Product | Op::Min | Op::And => levels(inputs, hosts, |x, _| x, |a, b| a & b),
            _ => levels(inputs, hosts, |x, _| x, |a, b| a ^ b),
        }
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Model for $type {
            fn supports(op: Op) -> bool {
                !matches!(op, Op::PremulSum(_))
            }

            fn reduce(ops: &[Op], inputs: &[Vec<u8>], hosts: &[usize]) -> Vec<u8> {
                let inputs: Vec<Vec<Self>> = inputs.iter().map(|bytes| decode(bytes)).collect();
                let combine: fn(Self, Self) -> Self = match ops[0] {
                    Op::Sum | Op::Avg => Self::wrapping_add,
                    Op::Product => Self::wrapping_mul,
                    Op::Min => Ord::min,
                    Op::Max => Ord::max,
                    Op::And => |a, b| a & b,
                    Op::Or => |a, b| a | b,
                    _ => |a, b| a ^ b,
                };
                let mut result = levels(&inputs, hosts, |x, _| x, combine);
                if ops[0] == Op::Avg {
                    result.iter_mut().for_each(|sum| *sum /= inputs.len() as Self);
                }
                encode(result)
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

/// Full mantissas and unlike exponents, so that the order of additions shows in the result.
fn random_float(rng: &mut Rng, least_normal: f64, most: f64) -> f64 {
    let magnitude = match rng.u8(..) {
        0..4 => 0.0,
        4 => f64::NAN,
        5 => f64::INFINITY,
        6..9 => most,
        9..12 => least_normal * rng.f64(),
        // Two of these may cancel, and take with them what a half float's f32 sum had gathered.
        12..44 => 32768.0,
        other => rng.f64() / f64::from(1 << (other % 12)),
    };
    if rng.bool() { magnitude } else { -magnitude }
}

/// Rounds to so many significant bits, whatever the exponent. 2¹²⁸ becomes `f32::MAX`.
fn round_to(digits: u32, value: f64) -> f64 {
    if !value.is_normal() {
        return value;
    }
    let unit = f64::from_bits(value.to_bits() & 0x7ff << 52) / f64::from(1 << (digits - 1));
    ((value / unit).round_ties_even() * unit).clamp(f32::MIN.into(), f32::MAX.into())
}

/// Half floats scale an average first, which keeps its sum from overflowing.
macro_rules! floats {
    ($($type:ty: $wide:ty, $narrow:expr, $is_half:expr;)*) => {$(
        impl Model for $type {
            fn random(rng: &mut Rng, len: usize) -> Vec<u8> {
                let (least, most) = (Self::MIN_POSITIVE.into(), Self::MAX.into());
                let draw = |_| $narrow(random_float(rng, least, most) as $wide);
                encode::<Self>((0..len).map(draw).collect())
            }

            fn supports(op: Op) -> bool {
                !matches!(op, Op::And | Op::Or | Op::Xor)
            }

            fn reduce(ops: &[Op], inputs: &[Vec<u8>], hosts: &[usize]) -> Vec<u8> {
                let scale = if $is_half { 1.0 / ops.len().next_power_of_two() as $wide } else { 1.0 };
                let widen = |(bytes, op): (&Vec<u8>, &Op)| {
                    let factor = match *op {
                        Op::PremulSum(factor) => factor as $wide,
                        Op::Avg => scale,
                        _ => 1.0,
                    };
                    decode::<Self>(bytes).into_iter().map(|x| <$wide>::from(x) * factor).collect()
                };
                let inputs: Vec<Vec<$wide>> = inputs.iter().zip(ops).map(widen).collect();
                let combine: fn($wide, $wide) -> $wide = match ops[0] {
                    Op::Product => |a, b| a * b,
                    Op::Min => |a, b| match a.is_nan() || b.is_nan() {
                        true => <$wide>::NAN,
                        false => std::cmp::min_by(a, b, <$wide>::total_cmp),
                    },
                    Op::Max => |a, b| match a.is_nan() || b.is_nan() {
                        true => <$wide>::NAN,
                        false => std::cmp::max_by(a, b, <$wide>::total_cmp),
                    },
                    _ => |a, b| a + b,
                };
                let divisor = if ops[0] == Op::Avg { ops.len() as $wide * scale } else { 1.0 };
                // Of an average, what is rounded is the host's mean.
                let round = |x: $wide, ranks: usize| match $is_half {
                    true => {
                        let share = if ops[0] == Op::Avg { ranks as $wide * scale } else { 1.0 };
                        round_to(Self::MANTISSA_DIGITS, (x / share).into()) as $wide * share
                    }
                    false => x,
                };
                let result = levels(&inputs, hosts, round, combine).into_iter();
                encode::<Self>(result.map(|x| $narrow(x / divisor)).collect())
            }

            fn level_nans(bytes: &mut [u8]) {
                for element in bytes.chunks_exact_mut(size_of::<Self>()) {
                    if bytemuck::pod_read_unaligned::<Self>(element).is_nan() {
                        element.fill(0xff);
                    }
                }
            }
        }
    )*};
}
floats! {
    f16: f32, f16::from_f32, true;
    bf16: f32, bf16::from_f32, true;
    f32: f32, f32::from, false;
    f64: f64, f64::from, false;
}

macro_rules! complex {
    ($($part:ty),*) => {$(
        impl Model for Complex<$part> {
            fn random(rng: &mut Rng, len: usize) -> Vec<u8> {
                <$part>::random(rng, 2 * len)
            }

            fn supports(op: Op) -> bool {
                matches!(op, Op::Sum | Op::Avg | Op::Product | Op::PremulSum(_))
            }

            fn reduce(ops: &[Op], inputs: &[Vec<u8>], hosts: &[usize]) -> Vec<u8> {
                if ops[0] != Op::Product {
                    return <$part>::reduce(ops, inputs, hosts);
                }
                let inputs: Vec<Vec<Self>> = inputs.iter().map(|bytes| decode(bytes)).collect();
                encode(levels(&inputs, hosts, |x, _| x, Self::mul))
            }

            fn level_nans(bytes: &mut [u8]) {
                <$part>::level_nans(bytes);
            }
        }
    )*};
}
complex!(f32, f64);
