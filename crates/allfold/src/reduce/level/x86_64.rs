//! The levels of x86-64.

use std::arch::x86_64::*;

use super::{Level, define_instruction_set};
use crate::reduce::format::{Format, impl_real};

define_instruction_set!(Sse2, features: "sse2", block_bytes: 64, f16: half::f16);
define_instruction_set!(Avx2, features: "avx2,f16c", block_bytes: 128, f16: F16c<8>);
define_instruction_set!(Avx512, features: "avx512f,avx512bw,avx512dq,avx512vl", block_bytes: 256, f16: F16c<8>);

pub fn baseline() -> Level {
    Level::of::<Sse2>()
}

/// The levels above the baseline that this CPU has, from narrow to wide.
pub fn extensions() -> impl Iterator<Item = Level> {
    let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
    let avx512 = avx2
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl");
    [avx2.then(Level::of::<Avx2>), avx512.then(Level::of::<Avx512>)].into_iter().flatten()
}

/// Up to eight f16, converted by the F16C instructions, which the compiler won't pick by itself.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct F16c<const N: usize>([u16; N]);

impl<const N: usize> Format for F16c<N> {
    type Acc = F32x8;
    type Single = F16c<1>;

    #[inline(always)]
    fn widen(self) -> F32x8 {
        let mut halves = [0; 8];
        halves[..N].copy_from_slice(&self.0);
        // SAFETY: only kernels of a level that has F16C use this type.
        F32x8(unsafe { _mm256_cvtph_ps(bytemuck::cast(halves)) })
    }

    #[inline(always)]
    fn narrow(acc: F32x8) -> Self {
        // SAFETY: only kernels of a level that has F16C use this type.
        let halves: [u16; 8] =
            bytemuck::cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(acc.0) });
        let mut lane = [0; N];
        lane.copy_from_slice(&halves[..N]);
        Self(lane)
    }
}

#[derive(Clone, Copy)]
struct F32x8(__m256);

impl_real!(F32x8, _mm256_set1_ps, _mm256_add_ps, _mm256_mul_ps, _mm256_div_ps);
