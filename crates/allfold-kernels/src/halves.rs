//! Splits a long range into two halves, which a loop works through side by side.
//!
//! A core's prefetcher keeps only so many cache lines of one stream in flight. When those lines
//! come from another die or from memory, two streams are a quarter faster than one. Four or more
//! are no faster than two, and software prefetch of the other rank's cache lines gains nothing.

/// Below two pages, the halves would be one stream to the prefetcher.
const LEAST_BYTES: usize = 8192;

/// The length of each of the two halves of `bytes`, in whole blocks; or zero if it is too short.
#[inline(always)]
pub(super) fn half(bytes: usize, block_bytes: usize) -> usize {
    if bytes < LEAST_BYTES { 0 } else { bytes / 2 / block_bytes * block_bytes }
}
