//! Compiles the loops of this crate once for each set of CPU features, such as AVX2.

use crate::DType;
use crate::encoding::Encoding;
use crate::format::Format;
use crate::kernel::FoldArgs;
use crate::rule::Rule;

/// Entry points that are compiled with one set of target features, which the CPU must have.
pub(super) trait InstructionSet {
    const FEATURES: &'static str;

    /// How this instruction set converts 16-bit floats.
    type F16: Format;
    type Bf16: Format;

    /// A [`Kernel`](crate::kernel::Kernel) for `N` sources.
    unsafe fn fold<R: Rule, const N: usize>(args: &FoldArgs);
    /// These three make a [`Codec`](crate::encoding::Codec).
    unsafe fn decode(encoding: Encoding, dtype: DType, words: &[u16], values: &mut [f32]);
    unsafe fn encode(encoding: Encoding, dtype: DType, values: &mut [f32], words: &mut [u16]);
    unsafe fn are_below(limit: u16, halves: *const u16, len: usize) -> bool;
    /// A [`CopyLong`](crate::copy_loops::CopyLong).
    unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize);
    /// A [`TradeBlocks`](crate::trade_loops::TradeBlocks).
    unsafe fn trade_blocks<const TAKES: bool, const GIVES: bool>(
        slot: *mut u8,
        out: *mut u8,
        next: *const u8,
        bytes: usize,
    );
}

/// Defines an [`InstructionSet`].
macro_rules! define_instruction_set {
    ($name:ident, features: $features:literal, block_bytes: $block_bytes:literal, f16: $f16:ty, bf16: $bf16:ty) => {
        struct $name;

        impl $crate::instruction_set::InstructionSet for $name {
            const FEATURES: &'static str = $features;
            type F16 = $f16;
            type Bf16 = $bf16;

            #[target_feature(enable = $features)]
            unsafe fn fold<R: $crate::rule::Rule, const N: usize>(args: &$crate::kernel::FoldArgs) {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::kernel::fold::<R, N, $block_bytes>(args) }
            }

            #[target_feature(enable = $features)]
            unsafe fn decode(
                encoding: $crate::encoding::Encoding,
                dtype: $crate::dtype::DType,
                words: &[u16],
                values: &mut [f32],
            ) {
                encoding.decode::<$f16>(dtype, words, values)
            }

            #[target_feature(enable = $features)]
            unsafe fn encode(
                encoding: $crate::encoding::Encoding,
                dtype: $crate::dtype::DType,
                values: &mut [f32],
                words: &mut [u16],
            ) {
                encoding.encode::<$f16>(dtype, values, words)
            }

            #[target_feature(enable = $features)]
            unsafe fn are_below(limit: u16, halves: *const u16, len: usize) -> bool {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::encoding::are_below(limit, halves, len) }
            }

            #[target_feature(enable = $features)]
            unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize) {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::copy_loops::copy_long(from, to, bytes) }
            }

            #[target_feature(enable = $features)]
            unsafe fn trade_blocks<const TAKES: bool, const GIVES: bool>(
                slot: *mut u8,
                out: *mut u8,
                next: *const u8,
                bytes: usize,
            ) {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::trade_loops::trade_blocks::<TAKES, GIVES>(slot, out, next, bytes) }
            }
        }
    };
}
pub(super) use define_instruction_set;
