//! Ops on integers and `bool`.

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitXor};

use super::Rule;

pub trait Integer:
    Copy + Ord + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self> + 'static
{
    fn wrapping_add(self, other: Self) -> Self;
    fn wrapping_mul(self, other: Self) -> Self;
    /// Divides towards zero by a count, which this type may be too small to hold.
    fn divide(self, count: usize) -> Self;
}

macro_rules! integers {
    ($($type:ty => $wide:ty),*) => {$(
        impl Integer for $type {
            #[inline(always)]
            fn wrapping_add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn wrapping_mul(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn divide(self, count: usize) -> Self {
                (<$wide>::from(self) / (count as $wide).max(1)) as Self
            }
        }
    )*};
}
integers!(i8 => i16, i16 => i16, i32 => i32, i64 => i64);
integers!(u8 => u16, u16 => u16, u32 => u32, u64 => u64);

/// Defines rules that do nothing but combine.
macro_rules! combining_rules {
    ($($name:ident => $combine:ident),*) => {$(
        pub struct $name<T>(PhantomData<T>);

        impl<T: Integer> Rule for $name<T> {
            type Lane = T;
            type Acc = T;
            type Single = Self;

            #[inline(always)]
            fn enter(lane: T, _: f64, _: usize) -> T {
                lane
            }

            #[inline(always)]
            fn combine(left: T, right: T) -> T {
                left.$combine(right)
            }

            #[inline(always)]
            fn leave(acc: T, _: usize) -> T {
                acc
            }
        }
    )*};
}
combining_rules!(Sum => wrapping_add, Product => wrapping_mul, Min => min, Max => max);
combining_rules!(And => bitand, Or => bitor, Xor => bitxor);

/// The wrapping sum divided by the count.
pub struct Avg<T>(PhantomData<T>);

impl<T: Integer> Rule for Avg<T> {
    type Lane = T;
    type Acc = T;
    type Single = Self;

    #[inline(always)]
    fn enter(lane: T, _: f64, _: usize) -> T {
        lane
    }

    #[inline(always)]
    fn combine(left: T, right: T) -> T {
        left.wrapping_add(right)
    }

    #[inline(always)]
    fn leave(acc: T, count: usize) -> T {
        acc.divide(count)
    }
}

/// The bitwise rule `R` on truth values. Any byte but zero is true, and results are 0 or 1.
pub struct Logical<R>(PhantomData<R>);

impl<R: Rule<Acc = u8>> Rule for Logical<R> {
    type Lane = u8;
    type Acc = u8;
    type Single = Self;

    #[inline(always)]
    fn enter(lane: u8, _: f64, _: usize) -> u8 {
        u8::from(lane != 0)
    }

    #[inline(always)]
    fn combine(left: u8, right: u8) -> u8 {
        R::combine(left, right)
    }

    #[inline(always)]
    fn leave(acc: u8, _: usize) -> u8 {
        acc
    }
}
