//! The SIMD levels: each compiles the same kernels for one instruction set.

use super::Op;
use super::copy::{CopyLong, RefillLines};
use super::format::Format;
use super::kernel::Job;
use super::rule::Rule;
use super::table::{self, Entry};
use crate::element::DType;

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;

/// Entry points that are compiled with one set of target features, which the CPU must have.
pub(super) trait InstructionSet {
    const FEATURES: &'static str;

    /// How this instruction set converts f16.
    type F16: Format;

    /// A [`Kernel`](super::kernel::Kernel) for `N` sources.
    unsafe fn fold<R: Rule, const N: usize>(job: &Job);
    /// A [`CopyLong`].
    unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize);
    /// A [`RefillLines`].
    unsafe fn refill_lines(slot: *mut u8, out: *mut u8, next: *const u8, bytes: usize);
}

/// Defines an [`InstructionSet`].
macro_rules! define_instruction_set {
    ($name:ident, features: $features:literal, block_bytes: $block_bytes:literal, f16: $f16:ty) => {
        struct $name;

        impl super::InstructionSet for $name {
            const FEATURES: &'static str = $features;
            type F16 = $f16;

            #[target_feature(enable = $features)]
            unsafe fn fold<R: super::Rule, const N: usize>(job: &super::Job) {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::reduce::kernel::fold::<R, N, $block_bytes>(job) }
            }

            #[target_feature(enable = $features)]
            unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize) {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::reduce::copy::copy_long(from, to, bytes) }
            }

            #[target_feature(enable = $features)]
            unsafe fn refill_lines(slot: *mut u8, out: *mut u8, next: *const u8, bytes: usize) {
                // SAFETY: the caller has the same contract.
                unsafe { $crate::reduce::copy::refill_lines(slot, out, next, bytes) }
            }
        }
    };
}
use define_instruction_set;

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(super) struct Level {
    pub features: &'static str,
    entry: fn(DType, Op) -> Entry,
    copy_long: CopyLong,
    refill_lines: RefillLines,
}

impl Level {
    fn of<I: InstructionSet>() -> Self {
        Self {
            features: I::FEATURES,
            entry: table::entry::<I>,
            copy_long: I::copy_long,
            refill_lines: I::refill_lines,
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

    pub fn refill_lines(self) -> RefillLines {
        self.refill_lines
    }
}
