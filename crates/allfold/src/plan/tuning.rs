//! Every size at which the method changes. None of them changes a result.

use super::signature::Collective;

/// Input up to this size shares a cache line with the signature.
pub(crate) const INLINE_BYTES: usize = 32;

/// Input up to this size is posted whole, with the signature.
pub(crate) const CELL_BYTES: usize = 32 << 10;

/// Below this, copying a shared buffer into the cell beats waiting for peers to be done with it.
pub(crate) const LEAST_SHARED_BYTES: usize = 4 << 10;

/// Slots for each call: one is filled while the other is read.
pub(crate) const DEPTH: usize = 2;

/// The piece where no slot limits it. It bounds the time between two looks at the deadline.
pub(crate) const LONGEST_PIECE: usize = 1 << 20;

/// The same on a GPU, where each slice costs its ranks a round of launches, and a switch of
/// contexts if they share the card.
pub(crate) const LONGEST_DEVICE_PIECE: usize = 16 << 20;

/// A GPU does not take slots for less than this.
pub(crate) const LEAST_DEVICE_PIECE: usize = 256;

/// The most ranks for which a cell still holds a slot with an element for each.
pub(crate) const MAX_HOST_RANKS: usize = 1024;

/// The most that the plans across hosts have been simulated with.
pub(crate) const MAX_RANKS: usize = 4096;

/// The piece to ask the pool for. It should stay in the cache from publishing to collecting; but
/// ranks that share cores pay a context switch for each slice, so they want few.
pub(crate) fn best_piece(size: usize, is_crowded: bool) -> usize {
    match is_crowded {
        true => 256 << 10,
        false => ((128 << 10) / size.next_power_of_two()).max(16 << 10),
    }
}

/// The longest piece of which `bytes` hold all slots: whole cache lines, or else whole elements.
pub(crate) fn piece_within(bytes: usize, columns: usize) -> usize {
    let piece = bytes / (DEPTH * columns);
    piece - piece % if piece >= 64 { 64 } else { 16 }
}

/// Processors tell a load from recent stores by the address within this many bytes.
pub(crate) const PAGE: usize = 4096;

/// How far past `offset` to start the slots, so that they lie half a page off the input. At the
/// same place in a page, each load of a copy would wait for the store before it.
pub(crate) fn stagger(offset: usize, input_place: usize) -> usize {
    (input_place / 64 * 64 + PAGE / 2).wrapping_sub(offset) % PAGE
}

/// Whether each rank that gets a reduction folds all of it, instead of one shard. That saves an
/// exchange, and costs reading every rank's whole input.
#[inline]
pub(crate) fn folds_whole(
    collective: Collective,
    bytes: usize,
    size: usize,
    is_crowded: bool,
) -> bool {
    let budget = if is_crowded { 32 << 10 } else { 2 << 10 };
    let is_small = bytes <= INLINE_BYTES || bytes.saturating_mul(size - 1) <= budget;
    match collective {
        Collective::AllReduce => is_small,
        // With two ranks, one copies while the other folds.
        Collective::Reduce => is_small || size == 2,
        _ => false,
    }
}

/// [`folds_whole`] on a GPU, which reads megabytes in the time of one exchange.
pub(crate) fn device_folds_whole(collective: Collective, bytes: usize, size: usize) -> bool {
    matches!(collective, Collective::AllReduce | Collective::Reduce)
        && (size == 2 || bytes.saturating_mul(size - 1) <= 4 << 20)
}
