//! The sizes at which a collective on one host changes its method. None of them changes a result.

use crate::call::Collective;

/// Input up to this size shares a cache line with the signature.
pub const INLINE_BYTES: usize = 32;

/// Input up to this size is posted whole, in the mailbox cell that holds the signature.
pub const CELL_BYTES: usize = 32 << 10;

/// Below this, copying a shared buffer into the cell beats waiting for peers to be done with it.
pub const LEAST_SHARED_BYTES: usize = 4 << 10;

/// Up to this, a core can ask for all cache lines at once, ahead of writing them. Beyond it, it is
/// faster to take turns with the reader.
pub const CLAIMED_BYTES: usize = 2 << 10;

/// Whether staged pieces of `bytes` that have one reader each are long enough for `Span::trade` in
/// the `allfold` crate to pay off.
#[inline(always)]
pub fn is_worth_trading(bytes: usize) -> bool {
    bytes > CLAIMED_BYTES
}

/// Slots for each call: one is filled while the other is read. More slots, or separate slots for
/// results, are no faster.
pub const DEPTH: usize = 2;

/// The length of a piece where no slot limits it. It bounds the time between two checks of the
/// deadline.
pub const LONGEST_PIECE: usize = 1 << 20;

/// The most ranks for which a cell still holds a slot with an element for each.
pub const MAX_HOST_RANKS: usize = 1024;

/// From this many ranks, signatures go through a tree. With fewer, a rank reads hardly more cache
/// lines without one, and those reads overlap. The best value has not been measured on many cores.
pub const LEAST_TREE_RANKS: usize = 16;

/// The most children of a node of that tree.
pub const TREE_RADIX: usize = 8;

/// The longest all-reduce that the tree folds. One rank folds each node, while the others wait.
pub const TREE_BYTES: usize = 1 << 10;

/// A shorter operand is likely to be in the calling core's cache, so other threads would slow its call.
pub const LEAST_THREADED_BYTES: usize = 1 << 20;

/// The least of a piece that is worth handing to another thread.
pub const LEAST_SHARE_BYTES: usize = 32 << 10;

/// The largest group that the programs across hosts have been simulated with. A signature has
/// room for no higher root.
pub const MAX_RANKS: usize = 4096;

/// A slice costs about a microsecond in flags and in starting the prefetchers, which shorter pieces
/// don't repay.
const LEAST_OVERLAPPING_PIECE: usize = 32 << 10;

/// The piece length to ask the staging pool for, if a slot holds `columns` pieces. The slots, and
/// the input that goes with them, should fit in half of a core's own cache. But ranks that share
/// cores pay a context switch for each slice, so they use longer pieces.
pub fn best_piece(columns: usize, is_oversubscribed: bool, cache_bytes: usize) -> usize {
    let pieces = if is_oversubscribed { DEPTH } else { 2 * DEPTH * (columns + 1) };
    (cache_bytes / pieces / PAGE).max(2) * PAGE
}

/// The longest piece for a `block` that goes one way. The reader idles during the first slice.
#[inline]
pub fn overlapping_piece(block: usize) -> usize {
    (block / 4).next_multiple_of(128).max(LEAST_OVERLAPPING_PIECE)
}

/// The longest piece for a `block` that is swapped: half goes out, and half comes back.
pub fn swapped_piece(block: usize) -> usize {
    block.div_ceil(2).max(1).next_multiple_of(128)
}

/// The longest piece length for which all slots fit in `bytes`. It is a multiple of a cache line,
/// or if it is shorter, of the largest element.
pub fn piece_within(bytes: usize, columns: usize) -> usize {
    let piece = bytes / (DEPTH * columns);
    piece - piece % if piece >= 64 { 64 } else { 16 }
}

/// A processor compares a load with recent stores by their addresses modulo this many bytes.
pub const PAGE: usize = 4096;

/// How far past `offset` to start the slots, so that they lie half a page off the input. At the
/// same place in a page, each load of a copy would wait for the store before it.
#[inline]
pub fn stagger(offset: usize, input_place: usize) -> usize {
    (input_place / 64 * 64 + PAGE / 2).wrapping_sub(offset) % PAGE
}

/// Whether each rank that gets a reduction folds all of it, instead of one shard. That saves an
/// exchange, and costs reading every rank's whole input.
#[inline]
pub fn folds_whole(
    collective: Collective,
    bytes: usize,
    size: usize,
    is_oversubscribed: bool,
) -> bool {
    let budget = if is_oversubscribed { 32 << 10 } else { 2 << 10 };
    let is_small = bytes <= INLINE_BYTES || bytes.saturating_mul(size - 1) <= budget;
    match collective {
        Collective::AllReduce => is_small,
        // With two ranks, one copies while the other folds.
        Collective::Reduce => is_small || size == 2,
        _ => false,
    }
}
