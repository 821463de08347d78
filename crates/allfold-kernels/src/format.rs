//! How floats are stored, and the wider type in which they are added.

use std::ops::{Add, Div, Mul};

use half::{bf16, f16};

/// A float, or a few side by side, in which a fold accumulates.
pub(super) trait Real:
    Copy + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// Rounds `value` to this type. A NaN loses its payload, as [`round_to_bf16`] needs.
    fn constant(value: f64) -> Self;
}

impl Real for f32 {
    #[inline(always)]
    fn constant(value: f64) -> Self {
        if value.is_nan() { Self::NAN } else { value as Self }
    }
}

impl Real for f64 {
    #[inline(always)]
    fn constant(value: f64) -> Self {
        if value.is_nan() { Self::NAN } else { value }
    }
}

/// Implements [`Real`] for a tuple struct, given its splat and its three operators.
macro_rules! impl_real {
    ($type:ident, $splat:expr, $add:expr, $mul:expr, $div:expr) => {
        impl $crate::format::Real for $type {
            #[inline(always)]
            fn constant(value: f64) -> Self {
                // SAFETY: only kernels of a level that has these instructions use this type.
                Self(unsafe { $splat(<f32 as $crate::format::Real>::constant(value)) })
            }
        }
        impl_real!(@operator $type, Add, add, $add);
        impl_real!(@operator $type, Mul, mul, $mul);
        impl_real!(@operator $type, Div, div, $div);
    };
    (@operator $type:ident, $trait:ident, $method:ident, $intrinsic:expr) => {
        impl std::ops::$trait for $type {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: only kernels of a level that has these instructions use this type.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    };
}
pub(super) use impl_real;

/// One float as it lies in memory, or a few that are cheaper to convert together.
pub(super) trait Format: Copy + 'static {
    type Acc: Real;
    /// The format of just one of these floats.
    type Single: Format;
    /// Whether these are 16-bit floats.
    const IS_HALF: bool = size_of::<Self::Single>() == 2;

    /// Converts exactly.
    fn widen(self) -> Self::Acc;
    /// Rounds to nearest, ties to even.
    fn narrow(acc: Self::Acc) -> Self;
}

macro_rules! accumulate_as_stored {
    ($($float:ty),*) => {$(
        impl Format for $float {
            type Acc = Self;
            type Single = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(acc: Self) -> Self {
                acc
            }
        }
    )*};
}
accumulate_as_stored!(f32, f64);

/// Converts in software, for CPUs that have no instruction for it.
impl Format for f16 {
    type Acc = f32;
    type Single = Self;

    #[inline(never)]
    fn widen(self) -> f32 {
        self.to_f32_const()
    }

    #[inline(never)]
    fn narrow(acc: f32) -> Self {
        Self::from_f32_const(acc)
    }
}

/// Returns the nearest bf16 in the upper 16 bits.
///
/// NaN needs no case of its own. Arithmetic yields the default NaN or the payload of an input, so
/// the lower 16 bits are zero and nothing carries out of them.
#[inline(always)]
fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff).wrapping_add((bits >> 16) & 1)
}

impl Format for bf16 {
    type Acc = f32;
    type Single = Self;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(acc: f32) -> Self {
        Self::from_bits((round_to_bf16(acc) >> 16) as u16)
    }
}

/// Two bf16 in one word. Vectors of these convert with a shift and a mask, and need no shuffles.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Bf16Pair(u32);

impl Format for Bf16Pair {
    type Acc = Pair<f32>;
    type Single = bf16;

    #[inline(always)]
    fn widen(self) -> Self::Acc {
        Pair(f32::from_bits(self.0 << 16), f32::from_bits(self.0 & 0xffff_0000))
    }

    #[inline(always)]
    fn narrow(Pair(low, high): Self::Acc) -> Self {
        Self((round_to_bf16(low) >> 16) | (round_to_bf16(high) & 0xffff_0000))
    }
}

/// The floats from the lower halves of words, and those from the upper halves.
#[derive(Clone, Copy)]
pub(super) struct Pair<R>(pub R, pub R);

impl<R: Real> Real for Pair<R> {
    #[inline(always)]
    fn constant(value: f64) -> Self {
        Self(R::constant(value), R::constant(value))
    }
}

macro_rules! pairwise {
    ($($trait:ident::$method:ident),*) => {$(
        impl<R: Real> $trait for Pair<R> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0), self.1.$method(other.1))
            }
        }
    )*};
}
pairwise!(Add::add, Mul::mul, Div::div);
