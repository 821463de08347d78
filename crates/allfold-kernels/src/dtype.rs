//! The element types of a call, as run-time tags that ranks can compare.

use std::fmt;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The run-time tag of an element type.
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
    Opaque(u32),
}

/// The opaque types that errors can name, each of one byte. Their fingerprints are their places
/// here.
const NAMED: [&str; 9] = [
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "pickle",
];

/// They come first in [`NAMED`].
const FLOAT8_TYPES: u8 = 8;

/// The code of the opaque type with fingerprint zero. Lower codes are the types that can be
/// reduced.
const FIRST_OPAQUE: u32 = DType::ALL.len() as u32 - 1;

impl DType {
    /// Every [`code`](Self::code) fits in this many bits, which is what a signature has room for.
    pub const CODE_BITS: u32 = 26;

    /// The bytes of a pickled Python object.
    pub const PICKLE: Self = Self::Opaque(FLOAT8_TYPES as u32);

    /// The types that can be reduced, in the order of their codes, and one that can't.
    #[rustfmt::skip]
    pub const ALL: [Self; 16] = [
        Self::F16, Self::BF16, Self::F32, Self::F64,
        Self::I8, Self::I16, Self::I32, Self::I64,
        Self::U8, Self::U16, Self::U32, Self::U64,
        Self::Bool, Self::C64, Self::C128, Self::Opaque(0),
    ];

    /// The opaque type that the words of `description` stand for, with elements of `unit`
    /// bytes. Two descriptions get the same fingerprint once in 67 million times. Under one
    /// description, units below that never do.
    pub fn opaque<'a>(description: impl IntoIterator<Item = &'a [u8]>, unit: usize) -> Self {
        let hash = description.into_iter().fold(0, |hash, it| xxh3_64_with_seed(it, hash));
        let hash = (hash >> 1).wrapping_add(unit as u64);
        let named = NAMED.len() as u32;
        let fingerprints = (1 << Self::CODE_BITS) - FIRST_OPAQUE - named;
        Self::Opaque(named + (hash % u64::from(fingerprints)) as u32)
    }

    /// The 8-bit float at this place in DLPack's list of them.
    pub fn float8(index: u8) -> Option<Self> {
        (index < FLOAT8_TYPES).then_some(Self::Opaque(index.into()))
    }

    /// The 8-bit float that DLPack, torch and `ml_dtypes` know by this name.
    pub fn float8_named(name: &str) -> Option<Self> {
        Self::float8(NAMED.iter().position(|&it| it == name)? as u8)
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
    pub const fn alignment(self) -> usize {
        if matches!(self, Self::C64 | Self::C128) { self.size() / 2 } else { self.size() }
    }

    /// The number that stands for this type between ranks.
    #[inline]
    pub const fn code(self) -> u32 {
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

    /// The type whose [`code`](Self::code) is in the lowest bits of `word`.
    #[inline]
    pub fn from_code(word: u64) -> Self {
        let code = word as u32 % (1 << Self::CODE_BITS);
        code.checked_sub(FIRST_OPAQUE).map_or_else(|| Self::ALL[code as usize], Self::Opaque)
    }

    /// Its place in [`ALL`](Self::ALL). All opaque types share the last.
    #[inline]
    pub fn index(self) -> usize {
        self.code().min(FIRST_OPAQUE) as usize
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
            Self::Opaque(fingerprint) => match NAMED.get(*fingerprint as usize) {
                Some(name) => name,
                None if f.alternate() => "bytes",
                None => return write!(f, "bytes of type {fingerprint:07x}"),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_round_trip() {
        for (index, dtype) in DType::ALL.into_iter().enumerate() {
            assert_eq!((dtype.index(), dtype.code() as usize), (index, index));
        }
        let mut codes = (0..1 << DType::CODE_BITS).rev().step_by(997).chain(0..100);
        assert!(codes.all(|code| DType::from_code(code.into()).code() == code));
    }

    #[test]
    fn a_thousand_record_types_have_a_thousand_fingerprints() {
        let record = |field| DType::opaque([format!("T{{f:x{field}:}}").as_bytes()], 4).code();
        let codes: std::collections::HashSet<_> = (0..1000).map(record).collect();
        assert_eq!(codes.len(), 1000);
        assert!(codes.iter().all(|code| code >> DType::CODE_BITS == 0));
    }
}
