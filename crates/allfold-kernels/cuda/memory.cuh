// Finds an operand's bytes, and holds them in registers.
#pragma once

#include "arguments.h"

constexpr u32 PACK_BYTES = 16;

// The most that one instruction loads or stores.
struct Pack {
    u32 words[PACK_BYTES / 4];
};

template <class To, class From>
DEVICE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// How far the operand's byte number `byte` lies from its address. The distance may wrap.
DEVICE u64 locate(const Layout& layout, u64 byte) {
    if (layout.axes == 0) return byte;
    u64 runs = (layout.start + byte) / layout.run;
    u64 offset = layout.start + byte - runs * layout.run;
#pragma unroll 1
    for (u32 axis = u32(layout.axes) - 1; axis > 0; axis--) {
        u64 outer = runs / layout.lens[axis];
        offset += (runs - outer * layout.lens[axis]) * u64(layout.strides[axis]);
        runs = outer;
    }
    return offset + runs * u64(layout.strides[0]);
}

// A number that a power of two divides only if the layout keeps pieces of that size whole and
// aligned. Such numbers and addresses can be joined with `|`.
DEVICE u32 alignment_bits(const Layout& layout) {
    if (layout.axes == 0) return 0;
    u32 bits = u32(layout.start | layout.run);
#pragma unroll 1
    for (u32 axis = 0; axis < u32(layout.axes); axis++) bits |= u32(layout.strides[axis]);
    return bits;
}
