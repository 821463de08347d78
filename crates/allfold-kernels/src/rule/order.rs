//! Min and max of floats, done on their bits.
//!
//! Flipping the magnitude of negative floats gives integer *keys* in the order
//! −NaN, −∞, …, −0, +0, …, +∞, +NaN. Adding the number of NaNs of one sign wraps the positive ones
//! round to the bottom, where an integer min finds them; subtracting it does the same for a max.

use std::marker::PhantomData;

use half::{bf16, f16};

use super::Rule;

pub struct Min<F>(PhantomData<F>);
pub struct Max<F>(PhantomData<F>);

macro_rules! ordered {
    ($($float:ty => $bits:ty),*) => {$(
        ordered!(@rule Min, $float, $bits, min, wrapping_add, wrapping_sub);
        ordered!(@rule Max, $float, $bits, max, wrapping_sub, wrapping_add);
    )*};
    (@rule $name:ident, $float:ty, $bits:ty, $pick:ident, $wrap:ident, $unwrap:ident) => {
        impl $name<$float> {
            const NANS_PER_SIGN: $bits = <$bits>::MAX - <$float>::INFINITY.to_bits() as $bits;

            #[inline(always)]
            fn flip_negative(bits: $bits) -> $bits {
                bits ^ ((bits >> (<$bits>::BITS - 1)) & <$bits>::MAX)
            }
        }

        impl Rule for $name<$float> {
            type Lane = $bits;
            type Acc = $bits;
            type Single = Self;

            #[inline(always)]
            fn enter(bits: $bits, _: f64, _: usize) -> $bits {
                Self::flip_negative(bits).$wrap(Self::NANS_PER_SIGN)
            }

            #[inline(always)]
            fn combine(left: $bits, right: $bits) -> $bits {
                left.$pick(right)
            }

            #[inline(always)]
            fn leave(key: $bits, _: usize) -> $bits {
                Self::flip_negative(key.$unwrap(Self::NANS_PER_SIGN))
            }
        }
    };
}
ordered!(f16 => i16, bf16 => i16, f32 => i32, f64 => i64);
