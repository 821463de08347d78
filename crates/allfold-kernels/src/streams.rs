//! The order in which a loop visits its blocks.
//!
//! A core's prefetcher keeps only so many lines of one stream in flight. When those lines come from
//! another die or from memory, working through two halves side by side is a quarter faster.

/// Below two pages, the halves would be one stream to the prefetcher.
const LEAST_BYTES: usize = 8192;

/// The length of each of the two halves of `bytes`, in whole blocks; or zero if it is too short.
#[inline(always)]
pub(super) fn half(bytes: usize, block_bytes: usize) -> usize {
    if bytes < LEAST_BYTES { 0 } else { bytes / 2 / block_bytes * block_bytes }
}
