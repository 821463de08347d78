//! The one level of aarch64.

use std::arch::aarch64::*;
use std::arch::asm;

use super::functions::Level;
use crate::format::{Bf16Pair, Format, impl_real};
use crate::instruction_set::define_instruction_set;

define_instruction_set!(Neon, features: "neon", block_bytes: 64, f16: NeonF16<4>, bf16: Bf16Pair);

pub fn baseline() -> Level {
    Level::of::<Neon>()
}

pub fn extensions() -> impl Iterator<Item = Level> {
    std::iter::empty()
}

/// Up to four f16. The conversions are in assembly because their intrinsics need a newer Rust.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct NeonF16<const N: usize>([u16; N]);

impl<const N: usize> Format for NeonF16<N> {
    type Acc = F32x4;
    type Single = NeonF16<1>;

    #[inline(always)]
    fn widen(self) -> F32x4 {
        let mut halves = [0; 4];
        halves[..N].copy_from_slice(&self.0);
        let floats;
        // SAFETY: every aarch64 CPU has this instruction, and the load reads the four halves.
        unsafe {
            asm!(
                "fcvtl {:v}.4s, {:v}.4h",
                lateout(vreg) floats,
                in(vreg) vld1_u16(halves.as_ptr()),
                options(pure, nomem, nostack),
            );
        }
        F32x4(floats)
    }

    #[inline(always)]
    fn narrow(acc: F32x4) -> Self {
        let mut halves = [0; 4];
        // SAFETY: every aarch64 CPU has this instruction, and the store fills the four halves.
        unsafe {
            let rounded: uint16x4_t;
            asm!(
                "fcvtn {:v}.4h, {:v}.4s",
                lateout(vreg) rounded,
                in(vreg) acc.0,
                options(pure, nomem, nostack),
            );
            vst1_u16(halves.as_mut_ptr(), rounded);
        }
        let mut lane = [0; N];
        lane.copy_from_slice(&halves[..N]);
        Self(lane)
    }
}

#[derive(Clone, Copy)]
struct F32x4(float32x4_t);

impl_real!(F32x4, vdupq_n_f32, vaddq_f32, vmulq_f32, vdivq_f32);
