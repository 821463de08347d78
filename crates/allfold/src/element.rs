//! The types that a call can carry, and the tags that ranks compare.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex;

/// The run-time tag of an [`Element`] type. Only `bindings` exports it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F16,
    BF16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Bool,
    C64,
    C128,
    /// The bytes of an [`Opaque`] type.
    Bytes,
}

impl DType {
    /// Every type, in the order of its code.
    #[rustfmt::skip]
    pub(crate) const ALL: [Self; 16] = [
        Self::F16, Self::BF16, Self::F32, Self::F64,
        Self::I8, Self::I16, Self::I32, Self::I64,
        Self::U8, Self::U16, Self::U32, Self::U64,
        Self::Bool, Self::C64, Self::C128, Self::Bytes,
    ];

    /// The bytes in one element. `Bytes` counts single bytes, whatever type they came from.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool | Self::Bytes => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 | Self::C64 => 8,
            Self::C128 => 16,
        }
    }

    /// What an element's address is a multiple of: its size, or that of a complex number's part.
    pub(crate) const fn alignment(self) -> usize {
        if matches!(self, Self::C64 | Self::C128) { self.size() / 2 } else { self.size() }
    }

    /// The number that stands for this type between ranks.
    #[inline]
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The type with this [`code`](Self::code), if there is one.
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::Bool => "bool",
            Self::C64 => "complex64",
            Self::C128 => "complex128",
            Self::Bytes => "bytes",
        })
    }
}

/// A type whose values ranks can exchange.
///
/// The floats (with [`f16`](struct@f16) and [`bf16`]), the integers up to 64 bits, `bool` and
/// [`Complex`] floats can also be reduced. To send a type of your own, implement [`Opaque`].
/// This trait is sealed.
pub trait Element:
    Copy + Send + Sync + 'static + bytemuck::NoUninit + bytemuck::Zeroable + sealed::Sealed
{
    #[doc(hidden)]
    const DTYPE: DType;
}

/// Marks plain data that travels as bytes: it can be sent, broadcast and gathered, but not reduced.
///
/// ```
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Particle {
///     position: [f32; 3],
///     id: u32,
/// }
///
/// impl allfold::Opaque for Particle {}
/// # fn is_element<T: allfold::Element>() {}
/// # is_element::<Particle>();
/// ```
pub trait Opaque: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync, const N: usize> Opaque for [T; N] {}

mod sealed {
    pub trait Sealed {}
}

impl<T: Opaque> sealed::Sealed for T {}

impl<T: Opaque> Element for T {
    const DTYPE: DType = DType::Bytes;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),* $(,)?) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        const _: () = assert!(size_of::<$type>() == DType::$dtype.size());
    )*};
}

elements! {
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    bool => Bool, Complex<f32> => C64, Complex<f64> => C128,
}

#[cfg(target_pointer_width = "64")]
elements! { isize => I64, usize => U64 }

#[cfg(target_pointer_width = "32")]
elements! { isize => I32, usize => U32 }

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_round_trip() {
        for dtype in DType::ALL {
            assert_eq!(DType::from_code(dtype.code()), Some(dtype));
        }
        assert_eq!(DType::from_code(DType::Bytes.code() + 1), None);
    }

    #[test]
    fn arrays_travel_as_bytes() {
        assert_eq!(<[f32; 3]>::DTYPE, DType::Bytes);
    }
}
