//! Packs a tensor's shape into one word, so that ranks can compare shapes as well as lengths.

use std::fmt;

/// The first seven bytes hold each axis's length plus one, as a varint. The last byte says whether
/// this is such a list, a hash of a shape that did not fit, or no shape at all (zero).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PackedShape(pub u64);

const PACKED: u8 = 1;
const HASHED: u8 = 2;

impl PackedShape {
    pub const NONE: Self = Self(0);

    pub fn of(axes: &[usize]) -> Self {
        let (mut bytes, mut used) = ([0; 8], 0);
        for axis in axes {
            let Ok(written) = postcard::to_slice(&axis.saturating_add(1), &mut bytes[used..7])
            else {
                bytes = xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(axes)).to_le_bytes();
                bytes[7] = HASHED;
                return Self(u64::from_le_bytes(bytes));
            };
            used += written.len();
        }
        bytes[7] = PACKED;
        Self(u64::from_le_bytes(bytes))
    }
}

impl fmt::Display for PackedShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.0.to_le_bytes();
        if bytes[7] != PACKED {
            return write!(f, "a long shape with hash {:014x}", self.0 << 8 >> 8);
        }
        let (mut axes, mut rest) = (Vec::new(), &bytes[..7]);
        while let Ok((stored @ 1.., after)) = postcard::take_from_bytes::<u64>(rest) {
            axes.push(stored - 1);
            rest = after;
        }
        write!(f, "shape {axes:?}")
    }
}
