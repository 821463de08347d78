// What the host passes to the kernels. The Rust side declares the same structs.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

constexpr u32 BLOCK_THREADS = 256;
constexpr u32 MAX_AXES = 8;
constexpr u32 MAX_SOURCES = 64;

// Where an operand's bytes lie. With no axes they are contiguous. Otherwise they come in runs of
// `run` bytes, one at each point of a grid, and the operand begins `start` bytes into the sequence.
struct Layout {
    u64 start;
    u64 run;
    u64 axes;
    u64 lens[MAX_AXES];     // outermost first
    i64 strides[MAX_AXES];  // in bytes
};

// The values of `Op::code`.
enum Op : u32 { SUM = 1, AVG, PRODUCT, MIN, MAX, AND, OR, XOR, PREMUL_SUM };

// Folds `bytes` of each source, and writes the result to the dest.
//
// The dest is one of the sources, or disjoint from them all. Operands are aligned to their scalar,
// which for complex numbers is one part, and a run holds whole elements.
// The dest of a fold to f32 is twice as long, contiguous, and disjoint from the sources.
struct Fold {
    u64 bytes;
    Op op;
    u32 source_count;
    u32 strided_source;  // the one source that has `source_layout`
    u32 unused;
    Layout source_layout;
    Layout dest_layout;
    u64 sources[MAX_SOURCES];
    u64 dest;
    double factors[MAX_SOURCES];  // for PREMUL_SUM
};

// Copies between disjoint operands of any alignment.
struct Copy {
    u64 bytes;
    u64 from;
    u64 to;
    Layout from_layout;
    Layout to_layout;
};

static_assert(sizeof(Layout) == 152 && sizeof(Fold) == 1360 && sizeof(Copy) == 328);
