//! Divides a reduction among the ranks, so that each folds one *shard* of the buffer.

use std::ops::Range;

/// The bytes that `rank` folds of a buffer of `bytes`. Shards are whole cache lines, so that no two
/// ranks write to the same line.
#[inline]
pub fn shard(bytes: usize, rank: usize, size: usize) -> Range<usize> {
    let each = bytes.div_ceil(size).next_multiple_of(64);
    (rank * each).min(bytes)..((rank + 1) * each).min(bytes)
}
