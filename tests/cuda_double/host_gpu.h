// Stands in for the kernels' gpu.cuh, so that their source compiles for the host.
// A launch runs its threads one after another, and checks every load and store.
#pragma once

#include <bit>
#include <cstring>
#include <vector>

#include "arguments.h"
#include "regions.h"

#define DEVICE inline
// Inlined, so that a thread does not copy the parameter.
#define KERNEL static inline __attribute__((always_inline))

struct Launch {
    const char* kernel;
    int device;
    u64 threads;
    u64 thread = 0;

    // For each use, the regions that have been checked, and the last that was needed.
    std::vector<Region> regions[2] = {};
    std::size_t latest[2] = {};

    // Aborts unless the access is aligned and allowed.
    const Region& region_for(Use use, u64 address, u32 size);
};

inline thread_local Launch* launch __attribute__((tls_model("initial-exec")));

inline u64 thread_index() { return launch->thread; }
inline u64 thread_count() { return launch->threads; }

template <u32 SIZE>
inline void load(u64 address, u32* words) {
    const Region& region = launch->region_for(READ, address, SIZE);
    count_host_access(region, READ, SIZE);
    unsigned char bytes[SIZE], flip = region.flipped_bits();
    memcpy(bytes, region.bytes + (address - region.start), SIZE);
    for (unsigned char& byte : bytes) byte ^= flip;
    memcpy(words, bytes, SIZE);
}

template <u32 SIZE>
inline void store(u64 address, const u32* words) {
    const Region& region = launch->region_for(WRITE, address, SIZE);
    count_host_access(region, WRITE, SIZE);
    unsigned char bytes[SIZE], flip = region.flipped_bits();
    memcpy(bytes, words, SIZE);
    for (unsigned char& byte : bytes) byte ^= flip;
    memcpy(region.bytes + (address - region.start), bytes, SIZE);
}

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline float f16_to_f32(u16 bits) { return std::bit_cast<Half>(bits); }
inline u16 f32_to_f16(float value) { return std::bit_cast<u16>(Half(value)); }
inline u32 leading_zeros(u32 bits) { return std::countl_zero(bits); }
