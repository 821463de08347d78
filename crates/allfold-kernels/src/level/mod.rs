//! The SIMD levels: each compiles the same kernels for one instruction set.

use crate::copy::CopyLong;
use crate::encoding::{Codec, Encoding};
use crate::format::Format;
use crate::kernel::Job;
use crate::rule::Rule;
use crate::table::Entry;
use crate::trade::Traders;
use crate::{DType, Op, table};

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
#[cfg(target_arch = "x86_64")]
mod x86_moves;

/// Entry points that are compiled with one set of target features, which the CPU must have.
pub(super) trait InstructionSet {
    const FEATURES: &'static str;

    /// How this instruction set converts 16-bit floats.
    type F16: Format;
    type Bf16: Format;

    /// A [`Kernel`](super::kernel::Kernel) for `N` sources.
    unsafe fn fold<R: Rule, const N: usize>(job: &Job);
    /// These two make a [`Codec`].
    unsafe fn decode(encoding: Encoding, dtype: DType, words: &[u16], values: &mut [f32]);
    unsafe fn encode(encoding: Encoding, dtype: DType, values: &mut [f32], words: &mut [u16]);
    /// A [`CopyLong`].
    unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize);
    /// A [`TradeBlocks`](super::trade::TradeBlocks).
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

        impl super::InstructionSet for $name {
            const FEATURES: &'static str = $features;
            type F16 = $f16;
            type Bf16 = $bf16;

            #[target_feature(enable = $features)]
            unsafe fn fold<R: super::Rule, const N: usize>(job: &super::Job) {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::kernel::fold::<R, N, $block_bytes>(job) }
            }

            #[target_feature(enable = $features)]
            unsafe fn decode(
                encoding: super::Encoding,
                dtype: super::DType,
                words: &[u16],
                values: &mut [f32],
            ) {
                encoding.decode::<$f16>(dtype, words, values)
            }

            #[target_feature(enable = $features)]
            unsafe fn encode(
                encoding: super::Encoding,
                dtype: super::DType,
                values: &mut [f32],
                words: &mut [u16],
            ) {
                encoding.encode::<$f16>(dtype, values, words)
            }

            #[target_feature(enable = $features)]
            unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize) {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::copy::copy_long(from, to, bytes) }
            }

            #[target_feature(enable = $features)]
            unsafe fn trade_blocks<const TAKES: bool, const GIVES: bool>(
                slot: *mut u8,
                out: *mut u8,
                next: *const u8,
                bytes: usize,
            ) {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::trade::trade_blocks::<TAKES, GIVES>(slot, out, next, bytes) }
            }
        }
    };
}
use define_instruction_set;

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(super) struct Level {
    pub features: &'static str,
    pub codec: Codec,
    entry: fn(DType, Op) -> Entry,
    copy_long: CopyLong,
    traders: Traders,
}

impl Level {
    fn of<I: InstructionSet>() -> Self {
        Self {
            features: I::FEATURES,
            codec: Codec { decode: I::decode, encode: I::encode },
            entry: table::entry::<I>,
            copy_long: I::copy_long,
            traders: Traders {
                take: I::trade_blocks::<true, false>,
                give: I::trade_blocks::<false, true>,
                both: I::trade_blocks::<true, true>,
                #[cfg(target_arch = "x86_64")]
                stream: x86_moves::stream_blocks::<true>,
                #[cfg(not(target_arch = "x86_64"))]
                stream: I::trade_blocks::<true, false>,
                hands_back: true,
            },
        }
    }

    /// Every level of this CPU, from the baseline up.
    pub fn available() -> impl Iterator<Item = Self> {
        std::iter::once(arch::baseline()).chain(arch::extensions())
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or_else(arch::baseline)
    }

    pub fn entry(self, dtype: DType, op: Op) -> Entry {
        (self.entry)(dtype, op)
    }

    pub fn copy_long(self) -> CopyLong {
        self.copy_long
    }

    pub fn traders(self) -> Traders {
        self.traders
    }
}
