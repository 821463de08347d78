//! Arithmetic on floats and complex numbers.

use std::marker::PhantomData;
use std::ops::Sub;

use super::Rule;
use crate::format::{Format, Real};

pub struct Sum<F>(PhantomData<F>);

impl<F: Format> Rule for Sum<F> {
    type Lane = F;
    type Acc = F::Acc;
    type Single = Sum<F::Single>;

    const ROUNDS: bool = true;
    const IS_HOT: bool = true;

    #[inline(always)]
    fn enter(lane: F, _: f64, _: usize) -> F::Acc {
        lane.widen()
    }

    #[inline(always)]
    fn combine(left: F::Acc, right: F::Acc) -> F::Acc {
        left + right
    }

    #[inline(always)]
    fn leave(acc: F::Acc, _: usize) -> F {
        F::narrow(acc)
    }
}

pub struct PremulSum<F>(PhantomData<F>);

impl<F: Format> Rule for PremulSum<F> {
    type Lane = F;
    type Acc = F::Acc;
    type Single = PremulSum<F::Single>;

    const ROUNDS: bool = true;
    const HAS_FACTORS: bool = true;
    const IS_HOT: bool = true;

    #[inline(always)]
    fn enter(lane: F, factor: f64, _: usize) -> F::Acc {
        lane.widen() * Real::constant(factor)
    }

    #[inline(always)]
    fn combine(left: F::Acc, right: F::Acc) -> F::Acc {
        left + right
    }

    #[inline(always)]
    fn leave(acc: F::Acc, _: usize) -> F {
        F::narrow(acc)
    }
}

/// The sum divided by the count. Half floats are scaled down first, because a sum of bf16 can
/// overflow f32. The scale is a power of two, so it loses nothing.
pub struct Avg<F>(PhantomData<F>);

impl<F: Format> Rule for Avg<F> {
    type Lane = F;
    type Acc = F::Acc;
    type Single = Avg<F::Single>;

    const ROUNDS: bool = true;
    const IS_HOT: bool = true;

    #[inline(always)]
    fn enter(lane: F, _: f64, count: usize) -> F::Acc {
        if F::IS_HALF { lane.widen() * Real::constant(scale_for(count)) } else { lane.widen() }
    }

    #[inline(always)]
    fn combine(left: F::Acc, right: F::Acc) -> F::Acc {
        left + right
    }

    #[inline(always)]
    fn leave(acc: F::Acc, count: usize) -> F {
        let scale = if F::IS_HALF { scale_for(count) } else { 1.0 };
        F::narrow(acc / Real::constant(count as f64 * scale))
    }
}

/// What an average of `count` half floats scales them by.
#[inline(always)]
pub fn scale_for(count: usize) -> f64 {
    1.0 / count.next_power_of_two() as f64
}

pub struct Product<F>(PhantomData<F>);

impl<F: Format> Rule for Product<F> {
    type Lane = F;
    type Acc = F::Acc;
    type Single = Product<F::Single>;

    const ROUNDS: bool = true;

    #[inline(always)]
    fn enter(lane: F, _: f64, _: usize) -> F::Acc {
        lane.widen()
    }

    #[inline(always)]
    fn combine(left: F::Acc, right: F::Acc) -> F::Acc {
        left * right
    }

    #[inline(always)]
    fn leave(acc: F::Acc, _: usize) -> F {
        F::narrow(acc)
    }
}

/// The textbook product of `[re, im]` pairs. The other complex ops treat the parts as floats.
pub struct ComplexProduct<T>(PhantomData<T>);

impl<T: Real + Sub<Output = T> + 'static> Rule for ComplexProduct<T> {
    type Lane = [T; 2];
    type Acc = [T; 2];
    type Single = Self;

    const ROUNDS: bool = true;

    #[inline(always)]
    fn enter(lane: [T; 2], _: f64, _: usize) -> [T; 2] {
        lane
    }

    #[inline(always)]
    fn combine([a, b]: [T; 2], [c, d]: [T; 2]) -> [T; 2] {
        [a * c - b * d, a * d + b * c]
    }

    #[inline(always)]
    fn leave(acc: [T; 2], _: usize) -> [T; 2] {
        acc
    }
}
