// What each op does to one element. These give the same bits as the host's `reduce::rule`.
//
// A rule has a `Lane`, which is an element as it lies in memory, and an `Acc`, which is a partial
// result. For two sources it computes `leave(combine(enter(a, 0), enter(b, 1)))`.
// Related ops share a rule, because each rule costs PTX that the driver must compile.
#pragma once

#include "memory.cuh"

// How floats are stored. `Bits` is the signed integer of the same size.

template <class Float, class Int, Int INFINITE>
struct Native {
    using Lane = Float;
    using Acc = Float;
    using Bits = Int;
    static constexpr Bits INFINITY_BITS = INFINITE;

    static DEVICE Acc widen(Lane lane) { return lane; }
    static DEVICE Lane narrow(Acc acc) { return acc; }
};
using F32 = Native<float, i32, 0x7f800000>;
using F64 = Native<double, i64, 0x7ff0000000000000>;

struct F16 {
    using Lane = u16;
    using Acc = float;
    using Bits = i16;
    static constexpr Bits INFINITY_BITS = 0x7c00;

    static DEVICE Acc widen(Lane lane) { return f16_to_f32(lane); }
    static DEVICE Lane narrow(Acc acc) { return f32_to_f16(acc); }
};

// Converts with integers, since sm_75 has no instruction for it.
struct BF16 {
    using Lane = u16;
    using Acc = float;
    using Bits = i16;
    static constexpr Bits INFINITY_BITS = 0x7f80;

    static DEVICE Acc widen(Lane lane) { return bit_cast<float>(u32(lane) << 16); }

    // A GPU's NaN has a payload of all ones, which rounding would carry into the sign.
    static DEVICE Lane narrow(Acc acc) {
        u32 bits = bit_cast<u32>(acc);
        return acc != acc ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// SUM, AVG and PREMUL_SUM of floats: each source has a weight, and the total may have a divisor.
template <class Format>
struct FloatSum {
    using Lane = typename Format::Lane;
    using Acc = typename Format::Acc;
    const Fold& fold;

    // An average of half floats scales them down first, because a sum of bf16 can overflow f32.
    // The scale is one over the count's next power of two, so it loses nothing.
    DEVICE Acc scale() const {
        if (sizeof(Lane) != 2 || fold.op != AVG) return 1;
        u32 log2 = 32 - leading_zeros(fold.source_count - 1);
        return bit_cast<float>((127 - log2) << 23);
    }

    DEVICE Acc enter(Lane lane, u32 source) const {
        // Both are computed outside the choice, so that all lanes can share the work.
        Acc factor = Acc(fold.factors[source]), scaled = scale();
        return Format::widen(lane) * (fold.op == PREMUL_SUM ? factor : scaled);
    }
    DEVICE Acc combine(Acc left, Acc right) const { return left + right; }
    DEVICE Acc divide(Acc acc) const { return acc / (Acc(fold.source_count) * scale()); }
    DEVICE Lane leave(Acc acc) const { return Format::narrow(acc); }
};

template <class Format>
struct FloatProduct {
    using Lane = typename Format::Lane;
    using Acc = typename Format::Acc;

    DEVICE Acc enter(Lane lane, u32) const { return Format::widen(lane); }
    DEVICE Acc combine(Acc left, Acc right) const { return left * right; }
    DEVICE Lane leave(Acc acc) const { return Format::narrow(acc); }
};

// MIN and MAX of floats, done on their bits. The greatest is minus the least of the negated.
//
// Flipping the magnitude of negative floats gives integer keys in the order
// -NaN, -inf, .., -0, +0, .., +inf, +NaN. Adding the number of NaNs of one sign wraps the positive
// ones round to the bottom, so any NaN wins.
template <class Format>
struct FloatExtreme {
    using Lane = typename Format::Bits;
    using Acc = Lane;
    static constexpr u32 WIDTH = 8 * sizeof(Lane);
    static constexpr Lane MAGNITUDE = ~0ull >> (65 - WIDTH);
    static constexpr u64 NANS_PER_SIGN = MAGNITUDE - Format::INFINITY_BITS;
    Lane sign;

    DEVICE FloatExtreme(Op op) : sign(op == MAX ? ~MAGNITUDE : 0) {}
    static DEVICE Lane flip_negative(Lane bits) { return bits ^ (bits >> (WIDTH - 1) & MAGNITUDE); }

    DEVICE Acc enter(Lane lane, u32) const { return flip_negative(lane ^ sign) + NANS_PER_SIGN; }
    DEVICE Acc combine(Acc left, Acc right) const { return right < left ? right : left; }
    DEVICE Lane leave(Acc key) const { return flip_negative(key - NANS_PER_SIGN) ^ sign; }
};

// The textbook product. The other complex ops treat the parts as floats.
template <class Part>
struct ComplexProduct {
    struct Lane {
        Part re, im;
    };
    using Acc = Lane;

    DEVICE Acc enter(Lane lane, u32) const { return lane; }
    DEVICE Acc combine(Acc a, Acc b) const {
        return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    }
    DEVICE Lane leave(Acc acc) const { return acc; }
};

// Integers wrap in `Unsigned`, which is as wide as a register or more.

// SUM and AVG of integers. `Wide` has the sign of `Int` and the size of `Unsigned`.
template <class Int, class Wide, class Unsigned>
struct IntegerSum {
    using Lane = Int;
    using Acc = Unsigned;
    u32 count;

    DEVICE Acc enter(Lane lane, u32) const { return lane; }
    DEVICE Acc combine(Acc left, Acc right) const { return left + right; }
    DEVICE Acc divide(Acc acc) const { return Wide(Int(acc)) / Wide(count); }
    DEVICE Lane leave(Acc acc) const { return acc; }
};

template <class Int, class Unsigned>
struct IntegerProduct {
    using Lane = Int;
    using Acc = Unsigned;

    DEVICE Acc enter(Lane lane, u32) const { return lane; }
    DEVICE Acc combine(Acc left, Acc right) const { return left * right; }
    DEVICE Lane leave(Acc acc) const { return acc; }
};

// MIN and MAX of integers. Flipping every bit reverses their order.
template <class Int>
struct IntegerExtreme {
    using Lane = Int;
    using Acc = Int;
    Int flip;

    DEVICE IntegerExtreme(Op op) : flip(op == MAX ? Int(-1) : Int(0)) {}
    DEVICE Acc enter(Lane lane, u32) const { return lane ^ flip; }
    DEVICE Acc combine(Acc left, Acc right) const { return right < left ? right : left; }
    DEVICE Lane leave(Acc acc) const { return acc ^ flip; }
};

// AND, OR and XOR, on four bytes at a time whatever the type.
struct Bitwise {
    using Lane = u32;
    using Acc = u32;
    // The result where both bits are set, and where just one is.
    u32 both, one;

    DEVICE Bitwise(Op op) : both(op == XOR ? 0 : ~0u), one(op == AND ? 0 : ~0u) {}
    DEVICE Acc enter(Lane lane, u32) const { return lane; }
    DEVICE Acc combine(Acc a, Acc b) const { return (a & b & both) | ((a ^ b) & one); }
    DEVICE Lane leave(Acc acc) const { return acc; }
};

// Every op on four bools. Any byte but zero is true, and results are 0 or 1.
struct Logical : Bitwise {
    DEVICE Logical(Op op)
        : Bitwise(op == SUM || op == MAX ? OR : op == PRODUCT || op == MIN ? AND : op) {}

    // The addition carries into a byte's top bit if any of its lower bits is set.
    DEVICE Acc enter(Lane lane, u32) const {
        return (((lane & 0x7f7f7f7f) + 0x7f7f7f7f) | lane) >> 7 & 0x01010101;
    }
};
