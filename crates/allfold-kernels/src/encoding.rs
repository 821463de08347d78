//! How the partial results of a reduction across hosts lie in memory and on the network.
//!
//! A host's result for f16 or bf16 is rounded to the type's precision, but may lie outside its
//! range: 60000 + 60000 is too large for f16, and the mean of the least number and zero too small
//! for either type. One more bit for each element covers that. It says that the stored number was
//! first multiplied by a power of two.
//!
//! The largest f32 round up to 2¹²⁸, which no f32 can hold. Every encoding keeps that number as
//! `f32::MAX`. It is still finite, and still becomes infinite as a final result.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;
use crate::format::Format;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    /// The call's own elements.
    #[default]
    Plain,
    /// bf16, with [`BF16_LIMIT`] as one more number. It holds any host's sum.
    Extended,
    /// Blocks of f16, in which large numbers are scaled down. It holds any host's sum.
    ScaledDown,
    /// Blocks of f16 or bf16, in which subnormal numbers are scaled up. It holds any host's mean,
    /// and for bf16 all of f32's range.
    ScaledUp,
    /// f32 with the precision of f16.
    RoundedF32,
    F32,
}

/// The functions of these names, as compiled for one level. The CPU must have it.
#[derive(Clone, Copy)]
pub(super) struct Codec {
    pub decode: unsafe fn(Encoding, DType, &[u16], &mut [f32]),
    pub encode: unsafe fn(Encoding, DType, &mut [f32], &mut [u16]),
    pub are_below: AreBelow,
}

pub(super) type AreBelow = unsafe fn(u16, *const u16, usize) -> bool;

/// A block is up to this many elements, and then a `u32` with a bit for each that is scaled. Its
/// elements fill a cache line, which is the unit in which programs cut their buffers.
const BLOCK: usize = 32;
const BLOCK_BYTES: usize = 2 * BLOCK;
const FLAG_WORDS: usize = 2;
const FLAG_BYTES: usize = 2 * FLAG_WORDS;

/// The bits of 2¹²⁸ in an encoding of bf16. They are a signalling NaN, which no conversion yields.
const BF16_LIMIT: u16 = bf16::INFINITY.to_bits() | 1;

/// A table, since SSE2 cannot shift each lane by another amount.
const FLAGS: [u32; BLOCK] = {
    let (mut flags, mut index) = ([0; BLOCK], 0);
    while index < BLOCK {
        flags[index] = 1 << index;
        index += 1;
    }
    flags
};

impl Encoding {
    /// The encoded length of `plain_bytes` of plain elements. For whole cache lines, that is also
    /// the offset of what follows them.
    pub fn bytes_for(self, plain_bytes: usize) -> usize {
        match self {
            Self::Plain | Self::Extended => plain_bytes,
            Self::ScaledDown | Self::ScaledUp => {
                plain_bytes + FLAG_BYTES * plain_bytes.div_ceil(BLOCK_BYTES)
            }
            Self::RoundedF32 | Self::F32 => 2 * plain_bytes,
        }
    }

    /// The reverse of [`bytes_for`](Self::bytes_for).
    pub fn plain_bytes(self, bytes: usize) -> usize {
        match self {
            Self::Plain | Self::Extended => bytes,
            Self::ScaledDown | Self::ScaledUp => {
                bytes.saturating_sub(FLAG_BYTES * bytes.div_ceil(BLOCK_BYTES + FLAG_BYTES))
            }
            Self::RoundedF32 | Self::F32 => bytes / 2,
        }
    }

    /// Whether a fold of f32 can read it as it is.
    pub(super) fn is_f32(self) -> bool {
        matches!(self, Self::RoundedF32 | Self::F32)
    }

    /// The magnitudes that a block scales, and the factor.
    fn scaling(self, dtype: DType) -> (Range<f32>, f32) {
        const UP: f32 = (1 << 24) as f32;
        match (self, dtype) {
            (Self::ScaledDown, _) => (32768.0..f32::INFINITY, 1.0 / 32768.0),
            (_, DType::F16) => (0.0..f16::MIN_POSITIVE.to_f32_const(), UP),
            _ => (0.0..f32::MIN_POSITIVE, UP),
        }
    }

    /// Reads half floats exactly. `words` is as long as `values` are in this encoding. `F` is
    /// a level's format for f16, which keeps them in order.
    #[inline(always)]
    pub(super) fn decode<F: Format>(self, dtype: DType, words: &[u16], values: &mut [f32]) {
        match self {
            Self::Plain if dtype == DType::BF16 => {
                bytemuck::cast_slice::<_, bf16>(words).convert_to_f32_slice(values)
            }
            Self::Plain | Self::Extended => widen::<F>(dtype, words, values),
            Self::ScaledDown | Self::ScaledUp => {
                let factor = 1.0 / self.scaling(dtype).1;
                let (blocks, last_block) = words.as_chunks::<{ BLOCK + FLAG_WORDS }>();
                let (values, last_values) = values.as_chunks_mut::<BLOCK>();
                for (block, values) in blocks.iter().zip(values) {
                    decode_block::<F>(dtype, factor, block, values);
                }
                if !last_values.is_empty() {
                    decode_block::<F>(dtype, factor, last_block, last_values);
                }
            }
            Self::RoundedF32 | Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(words),
        }
    }

    /// The reverse of [`decode`](Self::decode). It rounds to nearest, and overwrites `values`.
    #[inline(always)]
    pub(super) fn encode<F: Format>(self, dtype: DType, values: &mut [f32], words: &mut [u16]) {
        match self {
            Self::Plain if dtype == DType::BF16 => {
                bytemuck::cast_slice_mut::<_, bf16>(words).convert_from_f32_slice(values)
            }
            Self::Plain | Self::Extended => narrow::<F>(dtype, values, words),
            Self::ScaledDown | Self::ScaledUp => {
                let scaling = self.scaling(dtype);
                let (blocks, last_block) = words.as_chunks_mut::<{ BLOCK + FLAG_WORDS }>();
                let (values, last_values) = values.as_chunks_mut::<BLOCK>();
                for (block, values) in blocks.iter_mut().zip(values) {
                    encode_block::<F>(dtype, &scaling, values, block);
                }
                if !last_values.is_empty() {
                    encode_block::<F>(dtype, &scaling, last_values, last_block);
                }
            }
            Self::RoundedF32 => {
                for value in &mut *values {
                    *value = to_f16_precision(*value);
                }
                words.copy_from_slice(bytemuck::cast_slice(values));
            }
            Self::F32 => words.copy_from_slice(bytemuck::cast_slice(values)),
        }
    }
}

/// Whether every magnitude is below the half float with the bits `limit`. That of a NaN is not.
///
/// # Safety
///
/// `len` half floats can be read at `halves`, with any alignment.
#[inline(always)]
pub(super) unsafe fn are_below(limit: u16, halves: *const u16, len: usize) -> bool {
    // SAFETY: the index is below `len`. SSE2 has the maximum of signed words only.
    let magnitude = |index| unsafe { halves.add(index).read_unaligned() } as i16 & i16::MAX;
    (0..len).map(magnitude).fold(0, i16::max) < limit as i16
}

/// Writes whole blocks of f16 as [`Encoding::ScaledDown`], unless one of them is so large that it
/// may need scaling. Returns whether it did.
///
/// # Safety
///
/// `dest` can be written for the encoded length of `halves`.
#[inline]
pub(super) unsafe fn write_unscaled(halves: &[u16], dest: *mut u8) -> bool {
    const LIMIT: u16 = f16::from_f32_const(32768.0).to_bits();
    // SAFETY: they are a slice.
    if !unsafe { are_below(LIMIT, halves.as_ptr(), halves.len()) } {
        return false;
    }
    for (index, block) in halves.as_chunks::<BLOCK>().0.iter().enumerate() {
        // SAFETY: this block and its flags lie within the encoded length.
        unsafe {
            let dest = dest.add(index * (BLOCK_BYTES + FLAG_BYTES));
            dest.cast::<[u16; BLOCK]>().write_unaligned(*block);
            dest.add(BLOCK_BYTES).cast::<u32>().write_unaligned(0);
        }
    }
    true
}

/// Reads whole blocks without their flags. Returns whether no element was scaled.
///
/// # Safety
///
/// `source` can be read for the encoded length of `halves`.
#[inline]
pub(super) unsafe fn read_unscaled(source: *const u8, halves: &mut [u16]) -> bool {
    let mut flags = 0;
    for (index, block) in halves.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
        // SAFETY: this block and its flags lie within the encoded length.
        unsafe {
            let source = source.add(index * (BLOCK_BYTES + FLAG_BYTES));
            *block = source.cast::<[u16; BLOCK]>().read_unaligned();
            flags |= source.add(BLOCK_BYTES).cast::<u32>().read_unaligned();
        }
    }
    flags == 0
}

#[inline(always)]
fn decode_block<F: Format>(dtype: DType, factor: f32, block: &[u16], values: &mut [f32]) {
    let (halves, flags) = block.split_at(values.len());
    widen::<F>(dtype, halves, values);
    scale(values, u32::from(flags[0]) | u32::from(flags[1]) << 16, factor);
}

#[inline(always)]
fn encode_block<F: Format>(
    dtype: DType,
    scaling: &(Range<f32>, f32),
    values: &mut [f32],
    block: &mut [u16],
) {
    let (halves, flag_words) = block.split_at_mut(values.len());
    let flags = flags_of(values, &scaling.0);
    scale(values, flags, scaling.1);
    narrow::<F>(dtype, values, halves);
    flag_words.copy_from_slice(&[flags as u16, (flags >> 16) as u16]);
}

#[inline(always)]
fn flags_of(values: &[f32], magnitudes: &Range<f32>) -> u32 {
    let mut flags = 0;
    for (value, flag) in values.iter().zip(&FLAGS) {
        // With no branch, so that it is vectorised.
        let is_within = (magnitudes.start <= value.abs()) & (value.abs() < magnitudes.end);
        flags |= if is_within { *flag } else { 0 };
    }
    flags
}

#[inline(always)]
fn scale(values: &mut [f32], flags: u32, factor: f32) {
    if flags != 0 {
        for (value, flag) in values.iter_mut().zip(&FLAGS) {
            *value *= if flags & flag != 0 { factor } else { 1.0 };
        }
    }
}

/// How many f16 the format converts at once.
const fn lanes<F: Format>() -> usize {
    assert!(size_of::<F::Acc>() == 2 * size_of::<F>());
    size_of::<F>() / size_of::<f16>()
}

#[inline(always)]
fn widen<F: Format>(dtype: DType, halves: &[u16], values: &mut [f32]) {
    if dtype == DType::BF16 {
        for (&half, value) in halves.iter().zip(values) {
            let plain = f32::from_bits(u32::from(half) << 16);
            *value = if half & 0x7fff == BF16_LIMIT { f32::MAX.copysign(plain) } else { plain };
        }
        return;
    }
    let mut halves = halves.chunks_exact(const { lanes::<F>() });
    let mut values = values.chunks_exact_mut(const { lanes::<F>() });
    for (halves, values) in (&mut halves).zip(&mut values) {
        // SAFETY: the chunks are as long as an `F` and its `Acc`, which are nothing but numbers.
        unsafe {
            let wide = halves.as_ptr().cast::<F>().read_unaligned().widen();
            values.as_mut_ptr().cast::<F::Acc>().write_unaligned(wide);
        }
    }
    for (&half, value) in halves.remainder().iter().zip(values.into_remainder()) {
        *value = f16::from_bits(half).to_f32();
    }
}

#[inline(always)]
fn narrow<F: Format>(dtype: DType, values: &[f32], halves: &mut [u16]) {
    if dtype == DType::BF16 {
        for (&value, half) in values.iter().zip(halves) {
            let plain = bf16::from_f32(value);
            let is_limit = plain.is_infinite() & value.is_finite();
            *half = plain.to_bits() | if is_limit { BF16_LIMIT } else { 0 };
        }
        return;
    }
    let mut values = values.chunks_exact(const { lanes::<F>() });
    let mut halves = halves.chunks_exact_mut(const { lanes::<F>() });
    for (values, halves) in (&mut values).zip(&mut halves) {
        // SAFETY: as in `widen`.
        unsafe {
            let narrow = F::narrow(values.as_ptr().cast::<F::Acc>().read_unaligned());
            halves.as_mut_ptr().cast::<F>().write_unaligned(narrow);
        }
    }
    for (&value, half) in values.remainder().iter().zip(halves.into_remainder()) {
        *half = f16::from_f32(value).to_bits();
    }
}

/// Rounds to nearest, ties to even. It goes through f64, where no f32 is subnormal.
#[inline(always)]
fn to_f16_precision(value: f32) -> f32 {
    const CUT: u32 = f64::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;
    let bits = f64::from(value).to_bits();
    let rounded = bits.wrapping_add((1 << (CUT - 1)) - 1 + (bits >> CUT & 1)) >> CUT << CUT;
    let rounded = (f64::from_bits(rounded) as f32).clamp(f32::MIN, f32::MAX);
    if value.is_finite() { rounded } else { value }
}
