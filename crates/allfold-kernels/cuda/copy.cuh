// The copy kernel, which packs and unpacks strided operands.
#pragma once

#include "memory.cuh"

// Copies the bytes from `begin` on in pieces of SIZE, and returns where the last whole one ends.
template <u32 SIZE>
DEVICE u64 copy_pieces(const Copy& copy, u64 begin) {
    u64 end = copy.bytes - copy.bytes % SIZE;
#pragma unroll 1
    for (u64 byte = begin + thread_index() * SIZE; byte < end; byte += thread_count() * SIZE) {
        Pack piece = {};
        load<SIZE>(copy.from + locate(copy.from_layout, byte), piece.words);
        store<SIZE>(copy.to + locate(copy.to_layout, byte), piece.words);
    }
    return end;
}

// Uses the widest pieces that both operands allow, and single bytes for what is left.
DEVICE void copy_all(const Copy& copy) {
    u32 bits = u32(copy.from | copy.to) | alignment_bits(copy.from_layout) |
               alignment_bits(copy.to_layout);
    u64 done = bits % 16 == 0  ? copy_pieces<16>(copy, 0)
               : bits % 8 == 0 ? copy_pieces<8>(copy, 0)
               : bits % 4 == 0 ? copy_pieces<4>(copy, 0)
               : bits % 2 == 0 ? copy_pieces<2>(copy, 0)
                               : 0;
    copy_pieces<1>(copy, done);
}
