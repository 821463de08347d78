//! Each level's encodings of partial results, against a rounding that knows no range.

use fastrand::Rng;
use half::{bf16, f16};

use crate::DType::{BF16, F16};
use crate::encoding::Encoding::{Extended, RoundedF32, ScaledDown, ScaledUp};
use crate::level::Level;
use crate::reference::round_to;

#[test]
fn an_encoding_rounds_once_and_keeps_the_range_that_it_is_for() {
    // With the powers of two that a host of 1,024 ranks can reach.
    let rows = [
        (F16, ScaledDown, -14..26),
        (F16, ScaledUp, -34..15),
        (F16, RoundedF32, -149..128),
        (BF16, ScaledUp, -149..128),
        (BF16, Extended, -126..128),
    ];
    let rng = &mut Rng::with_seed(1);
    for (dtype, encoding, exponents) in rows {
        let digits = if dtype == F16 { f16::MANTISSA_DIGITS } else { bf16::MANTISSA_DIGITS };
        for len in (0..100).chain([5000]) {
            let draw = |_| {
                // Few bits, so that many are ties.
                let mantissa = 1.0 + f64::from(rng.u32(..1 << 13)) / f64::from(1 << 13);
                let magnitude = match rng.u8(..50) {
                    0 => 0.0,
                    1 => f32::INFINITY,
                    2 => f32::from_bits(u32::MAX >> 1),
                    3 if exponents.end == 128 => f32::MAX.next_down(),
                    _ => (mantissa * 2f64.powi(rng.i32(exponents.clone()))) as f32,
                };
                if rng.bool() { magnitude } else { -magnitude }
            };
            let values: Vec<f32> = (0..len).map(draw).collect();
            let bytes = encoding.bytes_for(2 * len);
            assert_eq!(encoding.plain_bytes(bytes), 2 * len);
            for level in Level::available() {
                let (mut words, mut decoded) = (vec![0; bytes / 2], vec![0.0; len]);
                // SAFETY: the CPU has the level.
                unsafe {
                    (level.codec.encode)(encoding, dtype, &mut values.clone(), &mut words);
                    (level.codec.decode)(encoding, dtype, &words, &mut decoded);
                }
                for (&value, got) in values.iter().zip(decoded) {
                    let wanted = round_to(digits, value);
                    let is_right =
                        got.to_bits() == wanted.to_bits() || got.is_nan() && wanted.is_nan();
                    assert!(
                        is_right,
                        "{}, {dtype} {encoding:?}: {value:e} is {got:e}",
                        level.features
                    );
                }
            }
        }
    }
}
