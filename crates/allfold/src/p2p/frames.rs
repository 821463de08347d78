//! The kinds of frame that carry sends and receives, and what the three words of each header hold.
//!
//! A *location* packs a staging pool and an offset into one word. The upper bits are zero for the
//! pool in shared memory, and for a device pool they are one more than its GPU's ordinal.

/// A whole small message. Words: tag, length in bytes, the send's id.
pub(super) const EAGER: u16 = 0;
/// Announces a message. Words: tag, length, the send's id. The length is packed like a location, so
/// that it also names the device pool that the sender offers, if any.
pub(super) const OFFER: u16 = 1;
/// Answers an offer. Words: one if the receiver can use that device pool, zero, the send's id.
pub(super) const ACCEPT: u16 = 2;
/// Part of an accepted message. Words: `IN_BODY` or its location, length, the send's id.
pub(super) const CHUNK: u16 = 3;

/// In place of a location: the chunk is the frame's own body.
pub(super) const IN_BODY: u64 = u64::MAX;

/// How many of a location's lower bits are its offset.
const DEVICE_POOL_SHIFT: u32 = 48;

pub(super) fn location_in_device_pool(ordinal: usize, offset: usize) -> usize {
    (ordinal + 1) << DEVICE_POOL_SHIFT | offset
}

/// Returns the GPU's ordinal, if the location is in a device pool, and the offset.
pub(super) fn split_location(location: u64) -> (Option<usize>, u64) {
    let ordinal = ((location >> DEVICE_POOL_SHIFT) as usize).checked_sub(1);
    (ordinal, location % (1 << DEVICE_POOL_SHIFT))
}
