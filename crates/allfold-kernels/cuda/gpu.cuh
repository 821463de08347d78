// All that the kernels ask of the hardware. The driver's test double has its own version.
#pragma once

#include "arguments.h"

#define DEVICE __device__ __forceinline__
// Four resident blocks keep enough loads in flight, and leave each thread 64 registers.
#define KERNEL extern "C" __global__ __launch_bounds__(BLOCK_THREADS, 4)

DEVICE u64 thread_index() { return u64(blockIdx.x) * BLOCK_THREADS + threadIdx.x; }
DEVICE u64 thread_count() { return u64(gridDim.x) * BLOCK_THREADS; }

// Loads SIZE bytes into the start of `words`, from an address that is a multiple of SIZE.
// It is volatile so that the compiler leaves a batch of loads together, ahead of their uses.
template <u32 SIZE>
DEVICE void load(u64 address, u32* words) {
    if constexpr (SIZE == 16) {
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(address));
    } else if constexpr (SIZE == 8) {
        asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
                     : "=r"(words[0]), "=r"(words[1])
                     : "l"(address));
    } else {
        asm volatile("ld.global.u%2 %0, [%1];" : "=r"(words[0]) : "l"(address), "n"(8 * SIZE));
    }
}

// Stores the first SIZE bytes of `words`, at an address that is a multiple of SIZE.
template <u32 SIZE>
DEVICE void store(u64 address, const u32* words) {
    if constexpr (SIZE == 16) {
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                     :
                     : "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    } else if constexpr (SIZE == 8) {
        asm volatile("st.global.v2.u32 [%0], {%1, %2};"
                     :
                     : "l"(address), "r"(words[0]), "r"(words[1]));
    } else {
        asm volatile("st.global.u%2 [%0], %1;" : : "l"(address), "r"(words[0]), "n"(8 * SIZE));
    }
}

DEVICE float f16_to_f32(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds to nearest, ties to even.
DEVICE u16 f32_to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE u32 leading_zeros(u32 bits) { return __clz(bits); }
