// The entry points. Each is right for any 1-D grid of blocks of BLOCK_THREADS threads.
//
// `gpu.cuh`, or a stand-in for it, comes before this file. After a change, run `make kernels`.
#pragma once

#include "copy.cuh"
#include "fold.cuh"

KERNEL void copy(const Copy arguments) { copy_all(arguments); }

// The names end with the type as `DType` displays it.
KERNEL void fold_f16(const Fold fold) { fold_all<Floats<F16>>(fold); }
KERNEL void fold_bf16(const Fold fold) { fold_all<Floats<BF16>>(fold); }
KERNEL void fold_f32(const Fold fold) { fold_all<Floats<F32>>(fold); }
KERNEL void fold_f64(const Fold fold) { fold_all<Floats<F64>>(fold); }
KERNEL void fold_i8(const Fold fold) { fold_all<Integers<i8, i32, u32>>(fold); }
KERNEL void fold_i16(const Fold fold) { fold_all<Integers<i16, i32, u32>>(fold); }
KERNEL void fold_i32(const Fold fold) { fold_all<Integers<i32, i32, u32>>(fold); }
KERNEL void fold_i64(const Fold fold) { fold_all<Integers<i64, i64, u64>>(fold); }
KERNEL void fold_u8(const Fold fold) { fold_all<Integers<u8, u32, u32>>(fold); }
KERNEL void fold_u16(const Fold fold) { fold_all<Integers<u16, u32, u32>>(fold); }
KERNEL void fold_u32(const Fold fold) { fold_all<Integers<u32, u32, u32>>(fold); }
KERNEL void fold_u64(const Fold fold) { fold_all<Integers<u64, u64, u64>>(fold); }
KERNEL void fold_bool(const Fold fold) { fold_all<Bools>(fold); }
KERNEL void fold_complex64(const Fold fold) { fold_all<Complexes<F32>>(fold); }
KERNEL void fold_complex128(const Fold fold) { fold_all<Complexes<F64>>(fold); }

KERNEL void fold_f16_to_f32(const Fold fold) { fold_all_to_f32<F16>(fold); }
KERNEL void fold_bf16_to_f32(const Fold fold) { fold_all_to_f32<BF16>(fold); }
