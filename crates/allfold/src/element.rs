//! The types that a call can carry, and the tags that ranks compare.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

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
    /// A type that moves as bytes and can't be reduced. [`DType::opaque`] gives its fingerprint.
    Opaque(u16),
}

/// The opaque types that errors can name, each of one byte. Their fingerprints are their places here.
const NAMED: [&str; 8] = [
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
];

/// The code of the opaque type with fingerprint zero. Lower codes are the types that can be reduced.
const FIRST_OPAQUE: u16 = DType::ALL.len() as u16 - 1;

impl DType {
    /// The types that can be reduced, in the order of their codes, and one that can't.
    #[rustfmt::skip]
    pub(crate) const ALL: [Self; 16] = [
        Self::F16, Self::BF16, Self::F32, Self::F64,
        Self::I8, Self::I16, Self::I32, Self::I64,
        Self::U8, Self::U16, Self::U32, Self::U64,
        Self::Bool, Self::C64, Self::C128, Self::Opaque(0),
    ];

    /// The opaque type that the words of `description` stand for, with elements of `unit`
    /// bytes. Two that differ get the same fingerprint once in 65,000 times.
    pub fn opaque<'a>(description: impl IntoIterator<Item = &'a [u8]>, unit: usize) -> Self {
        let hash =
            description.into_iter().fold(unit as u64, |hash, it| xxh3_64_with_seed(it, hash));
        let named = NAMED.len() as u16;
        Self::Opaque(named + (hash % u64::from(u16::MAX - FIRST_OPAQUE - named)) as u16)
    }

    /// The 8-bit float at this place in DLPack's list of them.
    pub fn float8(index: u8) -> Option<Self> {
        (usize::from(index) < NAMED.len()).then_some(Self::Opaque(index.into()))
    }

    /// Whether it moves as bytes.
    #[inline]
    pub const fn is_opaque(self) -> bool {
        matches!(self, Self::Opaque(_))
    }

    /// The bytes in one element. An opaque type counts single bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool | Self::Opaque(_) => 1,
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
    pub const fn code(self) -> u16 {
        match self {
            Self::F16 => 0,
            Self::BF16 => 1,
            Self::F32 => 2,
            Self::F64 => 3,
            Self::I8 => 4,
            Self::I16 => 5,
            Self::I32 => 6,
            Self::I64 => 7,
            Self::U8 => 8,
            Self::U16 => 9,
            Self::U32 => 10,
            Self::U64 => 11,
            Self::Bool => 12,
            Self::C64 => 13,
            Self::C128 => 14,
            Self::Opaque(fingerprint) => FIRST_OPAQUE.saturating_add(fingerprint),
        }
    }

    /// The type with this [`code`](Self::code).
    #[inline]
    pub fn from_code(code: u16) -> Self {
        code.checked_sub(FIRST_OPAQUE).map_or_else(|| Self::ALL[usize::from(code)], Self::Opaque)
    }

    /// Its place in [`ALL`](Self::ALL). All opaque types share the last.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.code().min(FIRST_OPAQUE).into()
    }
}

/// The alternate form leaves a fingerprint out.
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
            Self::Opaque(fingerprint) => match NAMED.get(usize::from(*fingerprint)) {
                Some(name) => name,
                None if f.alternate() => "bytes",
                None => return write!(f, "bytes of type {fingerprint:04x}"),
            },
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
    fn dtype() -> DType;
}

/// Marks plain data that travels as bytes: it can be sent, broadcast and gathered, but not reduced.
///
/// Ranks compare the type's name and size. They leave out the path of its module, so that two
/// programs can each declare it.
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
    fn dtype() -> DType {
        let paths = std::any::type_name::<T>().split_inclusive(['<', '[', ',', ';', ' ']);
        let names = paths.filter_map(|path| path.rsplit(':').next());
        DType::opaque(names.map(str::as_bytes), size_of::<T>())
    }
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),* $(,)?) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            #[inline(always)]
            fn dtype() -> DType {
                DType::$dtype
            }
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
        for (index, dtype) in DType::ALL.into_iter().enumerate() {
            assert_eq!((dtype.index(), usize::from(dtype.code())), (index, index));
        }
        assert!((0..=u16::MAX).all(|code| DType::from_code(code).code() == code));
    }
}
