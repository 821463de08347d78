// Folds one piece of every source in the promised order: a balanced tree, whose left subtree holds
// the largest power of two of the sources that leaves some for the right.
#pragma once

#include "memory.cuh"

// How many sources a thread loads before it uses any of them.
constexpr u32 BATCH = 4;

// One thread's share of each operand: a whole pack, or one element at the start of a pack.
// An element is PARTS scalars of SCALAR bytes.
template <u32 SCALAR, u32 PARTS>
struct Piece {
    static constexpr u32 ELEMENT_BYTES = SCALAR * PARTS;
    bool is_pack;
    u64 offset;
    u64 strided_source_offset;

    // Loads the sources from `first` on, as far as there are any.
    DEVICE void load_batch(const Fold& fold, u32 first, Pack (&packs)[BATCH]) const {
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            u32 source = first + i;
            if (source >= fold.source_count) break;
            u64 address = fold.sources[source] +
                          (source == fold.strided_source ? strided_source_offset : offset);
            u32* words = packs[i].words;
            if (is_pack) {
                load<PACK_BYTES>(address, words);
            } else {
                load<SCALAR>(address, words);
                if constexpr (PARTS == 2) load<SCALAR>(address + SCALAR, words + SCALAR / 4);
            }
        }
    }

    DEVICE void store_at(u64 address, const Pack& pack) const {
        if (is_pack) {
            store<PACK_BYTES>(address, pack.words);
        } else {
            store<SCALAR>(address, pack.words);
            if constexpr (PARTS == 2) store<SCALAR>(address + SCALAR, pack.words + SCALAR / 4);
        }
    }
};

// A rule, applied to all the lanes of a pack.
template <class Rule>
struct Partial {
    static constexpr u32 LANES = PACK_BYTES / sizeof(typename Rule::Lane);
    struct Lanes {
        typename Rule::Lane at[LANES];
    };
    typename Rule::Acc accs[LANES];

    static DEVICE Partial enter(const Rule& rule, const Pack& pack, u32 source) {
        Lanes lanes = bit_cast<Lanes>(pack);
        Partial result;
#pragma unroll
        for (u32 i = 0; i < LANES; i++) result.accs[i] = rule.enter(lanes.at[i], source);
        return result;
    }

    DEVICE Partial combine(const Rule& rule, const Partial& right) const {
        Partial result;
#pragma unroll
        for (u32 i = 0; i < LANES; i++) result.accs[i] = rule.combine(accs[i], right.accs[i]);
        return result;
    }

    DEVICE void divide(const Rule& rule) {
#pragma unroll
        for (u32 i = 0; i < LANES; i++) accs[i] = rule.divide(accs[i]);
    }

    DEVICE Pack leave(const Rule& rule) const {
        Lanes lanes;
#pragma unroll
        for (u32 i = 0; i < LANES; i++) lanes.at[i] = rule.leave(accs[i]);
        return bit_cast<Pack>(lanes);
    }
};

// The subtree of the batch that begins with source `first`.
template <class Rule, class Piece>
DEVICE Partial<Rule> fold_batch(const Fold& fold, const Rule& rule, const Piece& piece, u32 first) {
    Pack packs[BATCH] = {};
    piece.load_batch(fold, first, packs);
    auto leaf = [&](u32 i) { return Partial<Rule>::enter(rule, packs[i], first + i); };

    u32 count = fold.source_count - first;
    Partial<Rule> left = leaf(0);
    if (count > 1) left = left.combine(rule, leaf(1));
    if (count > 2) {
        Partial<Rule> right = leaf(2);
        if (count > 3) right = right.combine(rule, leaf(3));
        left = left.combine(rule, right);
    }
    return left;
}

// The whole tree. Finished subtrees wait on a stack, one for each set bit of the batch's number.
// Its top is kept in registers, so that up to eight sources need no local memory.
template <class Rule, class Piece>
DEVICE Partial<Rule> fold_tree(const Fold& fold, const Rule& rule, const Piece& piece) {
    Partial<Rule> top = {}, below[3];
    static_assert(MAX_SOURCES / BATCH <= 1 << 4);
    u32 depth = 0;
#pragma unroll 1
    for (u32 batch = 0;; batch++) {
        Partial<Rule> subtree = fold_batch(fold, rule, piece, batch * BATCH);
        bool is_last = (batch + 1) * BATCH >= fold.source_count;
        // Subtrees of equal size join, like carries in a counter. After the last batch, all do.
#pragma unroll 1
        for (u32 carries = is_last ? (1 << depth) - 1 : batch; carries & 1; carries >>= 1) {
            subtree = top.combine(rule, subtree);
            if (--depth > 0) top = below[depth - 1];
        }
        if (is_last) return subtree;
        if (depth > 0) below[depth - 1] = top;
        top = subtree;
        depth++;
    }
}
