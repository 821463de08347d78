//! The levels of x86-64.

use std::arch::x86_64::*;

use super::functions::Level;
use crate::format::{Bf16Pair, Format, Pair, impl_real};
use crate::instruction_set::define_instruction_set;

define_instruction_set!(Sse2, features: "sse2", block_bytes: 64, f16: half::f16, bf16: Bf16Pair);
define_instruction_set!(Avx2, features: "avx2,f16c", block_bytes: 128, f16: F16c<8>, bf16: Bf16x16);
define_instruction_set!(Avx512, features: "avx512f,avx512bw,avx512dq,avx512vl", block_bytes: 256, f16: F16c<8>, bf16: Bf16x32);

pub fn baseline() -> Level {
    Level::of::<Sse2>()
}

/// The levels above the baseline that this CPU has, from slow to fast.
pub fn extensions() -> impl Iterator<Item = Level> {
    let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
    let avx512 = avx2
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl");
    [avx2.then(Level::of::<Avx2>), avx512.then(Level::of::<Avx512>)].into_iter().flatten()
}

/// Sixteen bf16. Rounding them all at once, in 16-bit lanes, is twice as fast as what the compiler
/// makes of a [`Bf16Pair`].
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Bf16x16([u16; 16]);

impl Format for Bf16x16 {
    type Acc = Pair<F32x8>;
    type Single = half::bf16;

    #[inline(always)]
    fn widen(self) -> Self::Acc {
        let pairs = bytemuck::cast(self.0);
        // SAFETY: only kernels of a level that has AVX2 use this type.
        unsafe {
            let odd = _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff));
            Pair(F32x8(bytemuck::cast(_mm256_slli_epi32::<16>(pairs))), F32x8(bytemuck::cast(odd)))
        }
    }

    /// NaN needs no case of its own, as for one bf16.
    #[inline(always)]
    fn narrow(Pair(even, odd): Self::Acc) -> Self {
        const FROM_ODD: i32 = 0b1010_1010;
        let (even, odd) = (bytemuck::cast(even.0), bytemuck::cast(odd.0));
        // SAFETY: only kernels of a level that has AVX2 use this type.
        unsafe {
            let kept = _mm256_blend_epi16::<FROM_ODD>(_mm256_srli_epi32::<16>(even), odd);
            let cut = _mm256_blend_epi16::<FROM_ODD>(even, _mm256_slli_epi32::<16>(odd));
            // The top bit of what is cut says to round up, once a tie on an even number is lowered.
            let is_even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
            let carry = _mm256_srli_epi16::<15>(_mm256_subs_epu16(cut, is_even));
            Self(bytemuck::cast(_mm256_add_epi16(kept, carry)))
        }
    }
}

/// The same for thirty-two.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Bf16x32([u16; 32]);

impl Format for Bf16x32 {
    type Acc = Pair<F32x16>;
    type Single = half::bf16;

    #[inline(always)]
    fn widen(self) -> Self::Acc {
        let pairs = bytemuck::cast(self.0);
        // SAFETY: only kernels of a level that has AVX-512 use this type.
        unsafe {
            let odd = _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff));
            Pair(
                F32x16(bytemuck::cast(_mm512_slli_epi32::<16>(pairs))),
                F32x16(bytemuck::cast(odd)),
            )
        }
    }

    /// Rounds with integer instructions. The CPU's own conversion to bf16 flushes subnormal numbers
    /// to zero, so it would change results.
    #[inline(always)]
    fn narrow(Pair(even, odd): Self::Acc) -> Self {
        const LOWER_HALVES: u64 = 0x3333_3333_3333_3333;
        let (even, odd) = (bytemuck::cast(even.0), bytemuck::cast(odd.0));
        // SAFETY: only kernels of a level that has AVX-512 use this type.
        unsafe {
            let swap_halves = _mm512_set4_epi32(0x0d0c_0f0e, 0x0908_0b0a, 0x0504_0706, 0x0100_0302);
            let kept = _mm512_mask_shuffle_epi8(odd, LOWER_HALVES, even, swap_halves);
            let cut = _mm512_mask_shuffle_epi8(even, !LOWER_HALVES, odd, swap_halves);
            // A tie on an odd number is raised above the half.
            let one = _mm512_set1_epi16(1);
            let cut = _mm512_or_si512(cut, _mm512_and_si512(kept, one));
            let rounds_up = _mm512_cmpgt_epu16_mask(cut, _mm512_set1_epi16(i16::MIN));
            Self(bytemuck::cast(_mm512_mask_add_epi16(kept, rounds_up, kept, one)))
        }
    }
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

#[derive(Clone, Copy)]
struct F32x16(__m512);

impl_real!(F32x16, _mm512_set1_ps, _mm512_add_ps, _mm512_mul_ps, _mm512_div_ps);
