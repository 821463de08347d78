//! A scalar fold, against which tests check the kernels. It shares no code with them.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};
use num_complex::Complex;

use crate::{DType, Op};

fn tree<T: Copy>(inputs: &[T], combine: &impl Fn(T, T) -> T) -> T {
    if let [only] = inputs {
        return *only;
    }
    let mut split = 1;
    while split * 2 < inputs.len() {
        split *= 2;
    }
    combine(tree(&inputs[..split], combine), tree(&inputs[split..], combine))
}

/// Applies `fold` to the sources' first elements, then to their second ones, and so on.
fn each<T: Pod, R: Pod>(sources: &[Vec<u8>], fold: impl Fn(&[T]) -> R) -> Vec<u8> {
    let size = size_of::<T>();
    let mut result = Vec::new();
    for at in (0..sources[0].len()).step_by(size) {
        let inputs: Vec<T> =
            sources.iter().map(|bytes| pod_read_unaligned(&bytes[at..at + size])).collect();
        result.extend_from_slice(bytes_of(&fold(&inputs)));
    }
    result
}

macro_rules! float {
    ($name:ident, $type:ty) => {
        fn $name(op: Op, inputs: &[$type], factors: &[f64]) -> $type {
            let sum = |terms: &[$type]| tree(terms, &|a, b| a + b);
            let all = inputs.iter().copied();
            match op {
                Op::Sum => sum(inputs),
                Op::Avg => sum(inputs) / inputs.len() as $type,
                Op::PremulSum(_) => {
                    sum(&Vec::from_iter(all.zip(factors).map(|(x, &f)| x * f as $type)))
                }
                Op::Product => tree(inputs, &|a, b| a * b),
                Op::Min | Op::Max if inputs.iter().any(|x| x.is_nan()) => <$type>::NAN,
                Op::Min => all.min_by(<$type>::total_cmp).unwrap(),
                Op::Max => all.max_by(<$type>::total_cmp).unwrap(),
                _ => panic!("no {op} of floats"),
            }
        }
    };
}
float!(single, f32);
float!(double, f64);

fn half<T: Copy + Into<f32>>(op: Op, inputs: &[T], factors: &[f64]) -> f32 {
    let inputs: Vec<f32> = inputs.iter().map(|&x| x.into()).collect();
    if op != Op::Avg {
        return single(op, &inputs, factors);
    }
    let count = inputs.len() as f32;
    let mut scale = 1.0;
    while count * scale > 1.0 {
        scale /= 2.0;
    }
    let scaled: Vec<f32> = inputs.iter().map(|x| x * scale).collect();
    tree(&scaled, &|a, b| a + b) / (count * scale)
}

fn complex<T: Copy>(
    op: Op,
    inputs: &[Complex<T>],
    factors: &[f64],
    real: fn(Op, &[T], &[f64]) -> T,
) -> Complex<T>
where
    Complex<T>: std::ops::Mul<Output = Complex<T>>,
{
    if op == Op::Product {
        return tree(inputs, &|a, b| a * b);
    }
    let (re, im): (Vec<T>, Vec<T>) = inputs.iter().map(|z| (z.re, z.im)).unzip();
    Complex::new(real(op, &re, factors), real(op, &im, factors))
}

macro_rules! integer {
    ($type:ty, $op:expr) => {
        |inputs: &[$type]| match $op {
            Op::Sum => tree(inputs, &<$type>::wrapping_add),
            Op::Avg => {
                (tree(inputs, &<$type>::wrapping_add) as i128 / inputs.len() as i128) as $type
            }
            Op::Product => tree(inputs, &<$type>::wrapping_mul),
            Op::Min => *inputs.iter().min().unwrap(),
            Op::Max => *inputs.iter().max().unwrap(),
            Op::And => tree(inputs, &|a, b| a & b),
            Op::Or => tree(inputs, &|a, b| a | b),
            Op::Xor => tree(inputs, &|a, b| a ^ b),
            op => panic!("no {op} of integers"),
        }
    };
}

fn boolean(op: Op, inputs: &[u8]) -> bool {
    let trues = inputs.iter().filter(|&&byte| byte != 0).count();
    match op {
        Op::Sum | Op::Max | Op::Or => trues > 0,
        Op::Product | Op::Min | Op::And => trues == inputs.len(),
        Op::Xor => trues % 2 == 1,
        _ => panic!("no {op} of bools"),
    }
}

pub fn supports(dtype: DType, op: Op) -> bool {
    let bitwise = matches!(op, Op::And | Op::Or | Op::Xor);
    match dtype {
        DType::Opaque(_) => false,
        DType::Bool => !matches!(op, Op::Avg | Op::PremulSum(_)),
        DType::F16 | DType::BF16 | DType::F32 | DType::F64 => !bitwise,
        DType::C64 | DType::C128 => !bitwise && !matches!(op, Op::Min | Op::Max),
        _ => !matches!(op, Op::PremulSum(_)),
    }
}

/// Rounds to so many significant bits, whatever the exponent. 2¹²⁸ becomes `f32::MAX`.
pub fn round_to(digits: u32, value: f32) -> f32 {
    let exact = f64::from(value);
    if !exact.is_normal() {
        return value;
    }
    let unit = f64::from_bits(exact.to_bits() & 0x7ff << 52) / f64::from(1 << (digits - 1));
    (((exact / unit).round_ties_even() * unit) as f32).clamp(f32::MIN, f32::MAX)
}

/// A fold of half floats, before it is rounded.
pub fn fold_to_f32(dtype: DType, op: Op, sources: &[Vec<u8>], factors: &[f64]) -> Vec<u8> {
    match dtype {
        DType::F16 => each(sources, |x: &[f16]| half(op, x, factors)),
        DType::BF16 => each(sources, |x: &[bf16]| half(op, x, factors)),
        _ => panic!("{dtype} is no half float"),
    }
}

pub fn fold(dtype: DType, op: Op, sources: &[Vec<u8>], factors: &[f64]) -> Vec<u8> {
    match dtype {
        DType::F16 => each(sources, |x: &[f16]| f16::from_f32(half(op, x, factors))),
        DType::BF16 => each(sources, |x: &[bf16]| bf16::from_f32(half(op, x, factors))),
        DType::F32 => each(sources, |x| single(op, x, factors)),
        DType::F64 => each(sources, |x| double(op, x, factors)),
        DType::I8 => each(sources, integer!(i8, op)),
        DType::I16 => each(sources, integer!(i16, op)),
        DType::I32 => each(sources, integer!(i32, op)),
        DType::I64 => each(sources, integer!(i64, op)),
        DType::U8 => each(sources, integer!(u8, op)),
        DType::U16 => each(sources, integer!(u16, op)),
        DType::U32 => each(sources, integer!(u32, op)),
        DType::U64 => each(sources, integer!(u64, op)),
        DType::Bool => each(sources, |x| u8::from(boolean(op, x))),
        DType::C64 => each(sources, |x| complex(op, x, factors, single)),
        DType::C128 => each(sources, |x| complex(op, x, factors, double)),
        DType::Opaque(_) => panic!("no {op} of bytes"),
    }
}
