//! What the benchmark needs to know about each element type.

use std::fmt::Debug;

use allfold::{Complex, Element, bf16, f16};

/// Holds every value that the benchmark uses, of any type, exactly.
pub type Number = Complex<f64>;

#[derive(PartialEq)]
pub enum Kind {
    Bool,
    Integer,
    Real,
    Complex,
}

pub trait Sample: Element + Copy + Default + PartialEq + Debug {
    const KIND: Kind;
    /// The gap between 1 and the next value, for types that round.
    const EPSILON: f64 = 0.0;

    /// Floats round, and integers truncate and wrap.
    fn from_number(number: Number) -> Self;
    fn to_number(self) -> Number;
    /// Bit by bit.
    fn xor(self, other: Self) -> Self;
}

impl Sample for bool {
    const KIND: Kind = Kind::Bool;

    fn from_number(number: Number) -> Self {
        number.re != 0.0
    }

    fn to_number(self) -> Number {
        f64::from(self).into()
    }

    fn xor(self, other: Self) -> Self {
        self ^ other
    }
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        impl Sample for $int {
            const KIND: Kind = Kind::Integer;

            fn from_number(number: Number) -> Self {
                number.re as i64 as Self
            }

            fn to_number(self) -> Number {
                (self as f64).into()
            }

            #[inline]
            fn xor(self, other: Self) -> Self {
                self ^ other
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! reals {
    ($($real:ty: $widen:expr, $narrow:expr;)*) => {$(
        impl Sample for $real {
            const KIND: Kind = Kind::Real;
            const EPSILON: f64 = $widen(<$real>::EPSILON);

            fn from_number(number: Number) -> Self {
                $narrow(number.re)
            }

            fn to_number(self) -> Number {
                $widen(self).into()
            }

            #[inline]
            fn xor(self, other: Self) -> Self {
                Self::from_bits(self.to_bits() ^ other.to_bits())
            }
        }
    )*};
}
reals! {
    f16: f16::to_f64_const, f16::from_f64;
    bf16: bf16::to_f64_const, bf16::from_f64;
    f32: widen_f32, |wide| wide as f32;
    f64: std::convert::identity, std::convert::identity;
}

const fn widen_f32(narrow: f32) -> f64 {
    narrow as f64
}

impl<T: Sample> Sample for Complex<T>
where
    Self: Element + Default,
{
    const KIND: Kind = Kind::Complex;
    const EPSILON: f64 = T::EPSILON;

    fn from_number(number: Number) -> Self {
        Self::new(T::from_number(number.re.into()), T::from_number(number.im.into()))
    }

    fn to_number(self) -> Number {
        Number::new(self.re.to_number().re, self.im.to_number().re)
    }

    fn xor(self, other: Self) -> Self {
        Self::new(self.re.xor(other.re), self.im.xor(other.im))
    }
}
