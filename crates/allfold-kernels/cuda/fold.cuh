// The fold kernel: which rule serves which type and op, and how the threads share the work.
#pragma once

#include "rules.cuh"
#include "tree.cuh"

template <class Rule, class Piece>
DEVICE Pack apply(const Fold& fold, const Rule& rule, const Piece& piece) {
    return fold_tree(fold, rule, piece).leave(rule);
}

template <class Rule, class Piece>
DEVICE Partial<Rule> sum_tree(const Fold& fold, const Rule& rule, const Piece& piece) {
    Partial<Rule> total = fold_tree(fold, rule, piece);
    if (fold.op == AVG) total.divide(rule);
    return total;
}

template <class Rule, class Piece>
DEVICE Pack apply_sum(const Fold& fold, const Rule& rule, const Piece& piece) {
    return sum_tree(fold, rule, piece).leave(rule);
}

DEVICE bool is_extreme(Op op) { return op == MIN || op == MAX; }

// The families of types. The host has already refused any op that a type doesn't have.

template <class Format>
struct Floats {
    using Piece = ::Piece<sizeof(typename Format::Lane), 1>;

    static DEVICE Pack fold_piece(const Fold& fold, const Piece& piece) {
        if (fold.op == PRODUCT) return apply(fold, FloatProduct<Format>{}, piece);
        if (is_extreme(fold.op)) return apply(fold, FloatExtreme<Format>(fold.op), piece);
        return apply_sum(fold, FloatSum<Format>{fold}, piece);
    }
};

template <class Format>
struct Complexes {
    using Part = typename Format::Lane;
    using Piece = ::Piece<sizeof(Part), 2>;

    static DEVICE Pack fold_piece(const Fold& fold, const Piece& piece) {
        if (fold.op == PRODUCT) return apply(fold, ComplexProduct<Part>{}, piece);
        return apply_sum(fold, FloatSum<Format>{fold}, piece);
    }
};

template <class Int, class Wide, class Unsigned>
struct Integers {
    using Piece = ::Piece<sizeof(Int), 1>;

    static DEVICE Pack fold_piece(const Fold& fold, const Piece& piece) {
        if (fold.op == PRODUCT) return apply(fold, IntegerProduct<Int, Unsigned>{}, piece);
        if (is_extreme(fold.op)) return apply(fold, IntegerExtreme<Int>(fold.op), piece);
        if (fold.op >= AND) return apply(fold, Bitwise(fold.op), piece);
        return apply_sum(fold, IntegerSum<Int, Wide, Unsigned>{fold.source_count}, piece);
    }
};

struct Bools {
    using Piece = ::Piece<1, 1>;

    static DEVICE Pack fold_piece(const Fold& fold, const Piece& piece) {
        return apply(fold, Logical(fold.op), piece);
    }
};

DEVICE bool is_aligned_to_packs(const Fold& fold) {
    u32 bits = alignment_bits(fold.source_layout) | alignment_bits(fold.dest_layout);
    bits |= u32(fold.dest);
#pragma unroll 1
    for (u32 i = 0; i < fold.source_count; i++) bits |= u32(fold.sources[i]);
    return bits % PACK_BYTES == 0;
}

// The pieces are as many packs as the operands allow, and then single elements.
template <class Piece, class Visit>
DEVICE void for_each_piece(const Fold& fold, Visit visit) {
    u64 packs = is_aligned_to_packs(fold) ? fold.bytes / PACK_BYTES : 0;
    u64 pieces = packs + (fold.bytes - packs * PACK_BYTES) / Piece::ELEMENT_BYTES;
#pragma unroll 1
    for (u64 i = thread_index(); i < pieces; i += thread_count()) {
        u64 offset =
            i < packs ? i * PACK_BYTES : packs * PACK_BYTES + (i - packs) * Piece::ELEMENT_BYTES;
        visit(Piece{i < packs, offset, locate(fold.source_layout, offset)});
    }
}

// One thread reads all of a piece before it writes any, so the dest may be a source.
template <class Family>
DEVICE void fold_all(const Fold& fold) {
    using Piece = typename Family::Piece;
    for_each_piece<Piece>(fold, [&](const Piece& piece) {
        Pack result = Family::fold_piece(fold, piece);
        piece.store_at(fold.dest + locate(fold.dest_layout, piece.offset), result);
    });
}

// For half floats, with any op but MIN and MAX. The dest gets the results unrounded, as f32.
template <class Format>
DEVICE void fold_all_to_f32(const Fold& fold) {
    using Piece = typename Floats<Format>::Piece;
    struct Results {
        Pack packs[2];
    };
    for_each_piece<Piece>(fold, [&](const Piece& piece) {
        Results results;
        if (fold.op == PRODUCT) {
            results = bit_cast<Results>(fold_tree(fold, FloatProduct<Format>{}, piece));
        } else {
            results = bit_cast<Results>(sum_tree(fold, FloatSum<Format>{fold}, piece));
        }
        u64 address = fold.dest + 2 * piece.offset;
        if (piece.is_pack) {
            store<PACK_BYTES>(address, results.packs[0].words);
            store<PACK_BYTES>(address + PACK_BYTES, results.packs[1].words);
        } else {
            store<sizeof(float)>(address, results.packs[0].words);
        }
    });
}
