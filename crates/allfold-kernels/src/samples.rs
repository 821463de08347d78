//! Random inputs that reach the corners of each type.

use fastrand::Rng;

use crate::DType;

/// The fields of a float, or of each part of a complex number.
#[derive(Clone, Copy)]
struct FloatLayout {
    bytes: usize,
    mantissa_bits: u32,
}

impl FloatLayout {
    fn of(dtype: DType) -> Option<Self> {
        let (bytes, mantissa_bits) = match dtype {
            DType::F16 => (2, 10),
            DType::BF16 => (2, 7),
            DType::F32 | DType::C64 => (4, 23),
            DType::F64 | DType::C128 => (8, 52),
            _ => return None,
        };
        Some(Self { bytes, mantissa_bits })
    }

    fn sign(self) -> u64 {
        1 << (8 * self.bytes - 1)
    }

    fn infinity(self) -> u64 {
        self.sign() - (1 << self.mantissa_bits)
    }

    fn random(self, rng: &mut Rng, kind: u8) -> u64 {
        let (sign, infinity, binade) = (self.sign(), self.infinity(), 1 << self.mantissa_bits);
        let one = (infinity >> 1) & infinity;
        let magnitude = match kind % 8 {
            0 => rng.u64(..sign),
            1 => rng.u64(..2 * binade),
            2 => rng.u64(infinity - binade..infinity),
            3 => rng.choice([0, 1, one, infinity - 1, infinity, infinity + 1, sign - 1]).unwrap(),
            4 => 0,
            // Values near 1 round differently in each order of addition.
            _ => rng.u64(one - 4 * binade..one + 4 * binade),
        };
        magnitude | if rng.bool() { sign } else { 0 }
    }
}

fn random_integer(rng: &mut Rng, kind: u8, bytes: usize) -> u64 {
    let sign = 1 << (8 * bytes - 1);
    match kind % 5 {
        0 => rng.choice([0, 1, sign - 1, sign, u64::MAX]).unwrap(),
        1 => 0,
        // A long product of these doesn't decay to zero.
        2 => rng.u64(..) | 1,
        _ => rng.u64(..),
    }
}

/// Elements at the same index are of one kind, or NaN would swallow every fold of many sources.
pub fn sources(rng: &mut Rng, dtype: DType, count: usize, bytes: usize) -> Vec<Vec<u8>> {
    let float = FloatLayout::of(dtype);
    let size = float.map_or(dtype.size(), |float| float.bytes);
    let mut sources = vec![Vec::with_capacity(bytes); count];
    for _ in 0..bytes / size {
        let kind = rng.u8(..);
        for source in &mut sources {
            let bits = match float {
                Some(float) => float.random(rng, kind),
                None => random_integer(rng, kind, size),
            };
            source.extend_from_slice(&bits.to_le_bytes()[..size]);
        }
    }
    sources
}

/// Replaces every NaN with the same one.
pub fn without_payloads(dtype: DType, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    if let Some(float) = FloatLayout::of(dtype) {
        for value in bytes.chunks_mut(float.bytes) {
            let mut bits = [0; 8];
            bits[..float.bytes].copy_from_slice(value);
            if u64::from_le_bytes(bits) & !float.sign() > float.infinity() {
                value.fill(0xff);
            }
        }
    }
    bytes
}
