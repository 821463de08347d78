//! The sizes at which a program changes its method. None of them changes a result.

use super::host_map::HostMap;

/// The data of a call of up to this many bytes in all travels with the signature exchange.
pub(super) const SMALL_CALL_BYTES: usize = 8 << 10;

/// The same for an all-reduce between two ranks, where that sends no more bytes.
pub(super) const PAIR_SMALL_CALL_BYTES: usize = 512 << 10;

/// For less than this, lending host memory saves less than negotiating it costs.
pub(super) const LEAST_LENDING_BYTES: usize = 128 << 10;

/// The most hosts, or groups of hosts, that exchange directly. A power of two, as the fold tree's
/// subtrees are.
pub(super) const RADIX: usize = 8;

/// The same for the top level, where any number will do. Up to here, more messages cost less than
/// another level's two hops.
pub(super) const TOP_RADIX: usize = 16;

/// Levels of the tree, the one inside a host included.
pub(super) const MAX_LEVELS: usize = 6;

/// A host uses fewer rails rather than shorter ones.
pub(super) const LEAST_RAIL: usize = 8 << 10;

/// Hosts use fewer reducers rather than shorter shards.
pub(super) const LEAST_SHARD: usize = 4 << 10;

/// From about this length, a message keeps a fast uplink busy for as long as it does its sender.
pub(super) const FULL_MESSAGE: usize = 32 << 10;

/// Blocks go from rank to rank in pieces of at least this, however many ranks there are.
pub(super) const LEAST_PIECE: usize = 4 << 10;

/// Whether each of the top level's `children` folds all `bytes`, rather than its share. That saves
/// a hop, and sends more unless there are two.
pub(super) fn folds_whole(bytes: usize, children: usize) -> bool {
    bytes <= 64 << 10 && bytes * (children - 1) * (children - 2) / children <= 64 << 10
}

/// How calls are cut into slices. It is the same on all ranks of a group.
#[derive(Clone, Copy, Debug)]
pub struct Slicing {
    pub slice_bytes: usize,
    /// The same for a call on CUDA memory.
    pub device_slice_bytes: usize,
    /// How many slices of a call may be under way.
    pub depth: usize,
}

impl Slicing {
    const MAX_DEPTH: usize = 16;

    /// Takes the least slice size that any rank asks for, the least staging that any has, and the
    /// smallest device pool.
    pub fn new(
        map: &HostMap,
        asked_bytes: Option<usize>,
        staging_bytes: usize,
        device_pool_bytes: Option<usize>,
    ) -> Self {
        // Two calls overlap. A slice needs an eighth more than its length. Where ranks lend, it
        // needs up to twice its shard besides, and its leases are rounded up.
        let widest = map.widest();
        let eighths = if widest == 1 { 9 } else { 10 + 14 / widest };
        let room = staging_bytes / 2 / eighths * 8;
        let fastest = if widest == 1 { 1 << 20 } else { 512 << 10 };
        let fitting = (room / 3).clamp(16 << 10, fastest);
        let slice_bytes = asked_bytes.unwrap_or(fitting).next_multiple_of(64).max(64);
        let depth = (room / slice_bytes).clamp(2, Self::MAX_DEPTH);
        let device_slice_bytes = match device_pool_bytes {
            // Each round of a slice waits for a GPU, so longer slices pay off. A call has at most
            // half the device pool, and a slice lends up to twice its length.
            Some(bytes) if asked_bytes.is_none() && (widest > 1 || map.hosts() == 1) => {
                let most = if map.hosts() == 1 { 16 << 20 } else { 4 * slice_bytes };
                (bytes / 2 / 8 * 7 / 2 / depth).clamp(16 << 10, most) / 64 * 64
            }
            _ => slice_bytes,
        };
        Self { slice_bytes, device_slice_bytes, depth }
    }

    pub(super) fn on_device(self) -> Self {
        Self { slice_bytes: self.device_slice_bytes, ..self }
    }

    /// For a call whose slices need `growth` times their length in scratch.
    pub(super) fn narrowed(self, growth: usize) -> Self {
        Self { slice_bytes: (self.slice_bytes / growth).next_multiple_of(64), ..self }
    }

    /// The longest slice for a call of `bytes`. Wide hosts cut even a short call in two or three,
    /// so that the uplinks are not idle for long while their ranks exchange it.
    pub(super) fn slice_for(self, bytes: usize, map: &HostMap) -> usize {
        match map.widest() {
            ..=2 => self.slice_bytes,
            _ if map.hosts() == 1 => self.slice_bytes,
            _ => self.slice_bytes.min(bytes.div_ceil(3).max(map.hosts() * (96 << 10))),
        }
    }
}
