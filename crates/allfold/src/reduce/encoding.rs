//! How the partial results of a reduction across hosts lie in memory and on the network.
//!
//! A host's result for f16 or bf16 is rounded to the type's precision, but may lie outside its
//! range: 60000 + 60000 is too large for f16, and the mean of the least number and zero too small
//! for either type. One more bit for each element covers that. It says that the stored number was
//! first multiplied by a power of two.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::element::DType;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Encoding {
    /// The call's own elements.
    #[default]
    Plain,
    /// Blocks of f16, in which large numbers are scaled down. It holds any host's sum.
    ScaledDown,
    /// Blocks of f16 or bf16, in which subnormal numbers are scaled up. It holds any host's mean,
    /// and for bf16 all of f32's range.
    ScaledUp,
    /// f32 with the precision of f16.
    RoundedF32,
    F32,
}

/// A block is up to this many elements, and then a `u32` with a bit for each that is scaled. Its
/// elements fill a cache line, which is the unit in which plans cut their buffers.
const BLOCK: usize = 32;
const BLOCK_BYTES: usize = 2 * BLOCK;
const FLAG_WORDS: usize = 2;
const FLAG_BYTES: usize = 2 * FLAG_WORDS;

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
    /// The length of what takes `plain_bytes` as plain elements. For whole cache lines, that is also
    /// the offset of what follows them.
    pub fn bytes_for(self, plain_bytes: usize) -> usize {
        match self {
            Self::Plain => plain_bytes,
            Self::ScaledDown | Self::ScaledUp => {
                plain_bytes + FLAG_BYTES * plain_bytes.div_ceil(BLOCK_BYTES)
            }
            Self::RoundedF32 | Self::F32 => 2 * plain_bytes,
        }
    }

    /// The reverse of [`bytes_for`](Self::bytes_for).
    pub fn plain_bytes(self, bytes: usize) -> usize {
        match self {
            Self::Plain => bytes,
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

    /// Reads half floats exactly. `words` is as long as `values` are in this encoding.
    pub(super) fn decode(self, dtype: DType, words: &[u16], values: &mut [f32]) {
        match self {
            Self::Plain => widen(dtype, words, values),
            Self::ScaledDown | Self::ScaledUp => {
                let factor = 1.0 / self.scaling(dtype).1;
                for (block, values) in
                    words.chunks(BLOCK + FLAG_WORDS).zip(values.chunks_mut(BLOCK))
                {
                    let (halves, flags) = block.split_at(values.len());
                    widen(dtype, halves, values);
                    scale(values, u32::from(flags[0]) | u32::from(flags[1]) << 16, factor);
                }
            }
            Self::RoundedF32 | Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(words),
        }
    }

    /// The reverse of [`decode`](Self::decode). It rounds to nearest, and spoils `values`.
    pub(super) fn encode(self, dtype: DType, values: &mut [f32], words: &mut [u16]) {
        match self {
            Self::Plain => narrow(dtype, values, words),
            Self::ScaledDown | Self::ScaledUp => {
                let (magnitudes, factor) = self.scaling(dtype);
                for (block, values) in
                    words.chunks_mut(BLOCK + FLAG_WORDS).zip(values.chunks_mut(BLOCK))
                {
                    let (halves, flag_words) = block.split_at_mut(values.len());
                    let flags = flags_of(values, &magnitudes);
                    scale(values, flags, factor);
                    narrow(dtype, values, halves);
                    flag_words.copy_from_slice(&[flags as u16, (flags >> 16) as u16]);
                }
            }
            Self::RoundedF32 => {
                values.iter_mut().for_each(|value| *value = to_f16_precision(*value));
                Self::F32.encode(dtype, values, words);
            }
            Self::F32 => words.copy_from_slice(bytemuck::cast_slice(values)),
        }
    }
}

fn flags_of(values: &[f32], magnitudes: &Range<f32>) -> u32 {
    // With no branch, so that it is vectorised.
    let is_within = |value: f32| (magnitudes.start <= value.abs()) & (value.abs() < magnitudes.end);
    let flags =
        values.iter().zip(FLAGS).map(|(&value, flag)| if is_within(value) { flag } else { 0 });
    flags.fold(0, |all, flag| all | flag)
}

fn scale(values: &mut [f32], flags: u32, factor: f32) {
    if flags != 0 {
        for (value, flag) in values.iter_mut().zip(FLAGS) {
            *value *= if flags & flag != 0 { factor } else { 1.0 };
        }
    }
}

fn widen(dtype: DType, halves: &[u16], values: &mut [f32]) {
    match dtype {
        DType::F16 => bytemuck::cast_slice::<_, f16>(halves).convert_to_f32_slice(values),
        _ => bytemuck::cast_slice::<_, bf16>(halves).convert_to_f32_slice(values),
    }
}

fn narrow(dtype: DType, values: &[f32], halves: &mut [u16]) {
    match dtype {
        DType::F16 => bytemuck::cast_slice_mut::<_, f16>(halves).convert_from_f32_slice(values),
        _ => bytemuck::cast_slice_mut::<_, bf16>(halves).convert_from_f32_slice(values),
    }
}

/// Rounds to nearest, ties to even. It goes through f64, where no f32 is subnormal.
fn to_f16_precision(value: f32) -> f32 {
    const CUT: u32 = f64::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;
    let bits = f64::from(value).to_bits();
    let rounded = bits.wrapping_add((1 << (CUT - 1)) - 1 + (bits >> CUT & 1)) >> CUT << CUT;
    if value.is_nan() { value } else { f64::from_bits(rounded) as f32 }
}
