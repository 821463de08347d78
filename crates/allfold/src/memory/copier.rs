//! Copies a range of device memory to or from the host, in order, without blocking.
//!
//! The range is cut into *windows*, which pass through two pinned buffers in turn. The host works
//! on one buffer while the device works on the other.

use super::device_span::DeviceSpan;
use super::pinned_buffer::PinnedBuffer;
use super::span::Span;
use crate::device::{CudaEvent, Device};
use crate::error::{Error, Result};

/// The most bytes that pass through a pinned buffer at once.
pub(crate) const WINDOW_BYTES: usize = 1 << 20;

/// One copier serves one copy, in one direction: `fetch` from the device, or `room` and `commit` to
/// it. Every method must be given the same `data`.
pub(crate) struct HostDeviceCopier {
    pinned_buffers: [PinnedBuffer; 2],
    /// How many windows the device has been asked to load or to store.
    windows: usize,
    /// In a copy to the device: the bytes in those windows, and in the one that is being filled.
    stored: usize,
    filled: usize,
}

fn too_long() -> Error {
    Error::invalid("a peer's chunk is longer than a window")
}

impl HostDeviceCopier {
    pub fn new(device: Device) -> Self {
        Self {
            pinned_buffers: [device; 2].map(PinnedBuffer::new),
            windows: 0,
            stored: 0,
            filled: 0,
        }
    }

    /// The bytes from `at` to the end of their window, once they are on the host. Those of earlier
    /// windows must not be needed any more.
    pub fn fetch(&mut self, data: DeviceSpan<'_>, at: usize) -> Result<Option<Span<'_>>> {
        let window = at / WINDOW_BYTES;
        let len_of = |window: usize| (data.len() - window * WINDOW_BYTES).min(WINDOW_BYTES);
        while self.windows < (window + 2).min(data.len().div_ceil(WINDOW_BYTES)) {
            let (pinned_buffer, len) =
                (&mut self.pinned_buffers[self.windows % 2], len_of(self.windows));
            if !pinned_buffer.make_room(len)? {
                break;
            }
            pinned_buffer.load(data.part(self.windows * WINDOW_BYTES, len)?)?;
            self.windows += 1;
        }
        let (pinned_buffer, skip) = (&mut self.pinned_buffers[window % 2], at % WINDOW_BYTES);
        let is_loaded = window < self.windows || data.len() == 0;
        if !is_loaded || !pinned_buffer.is_idle()? {
            return Ok(None);
        }
        pinned_buffer.span().part(skip, len_of(window) - skip).map(Some).map_err(|_| too_long())
    }

    /// Returns whether the first [`room`](Self::room) for data of this length will be there at
    /// once.
    pub fn prepare(&mut self, bytes: usize) -> Result<bool> {
        self.pinned_buffers[0].make_room(bytes.min(WINDOW_BYTES))
    }

    /// Where to put the next `len` bytes, once there is room. It is the same place until
    /// [`commit`](Self::commit).
    pub fn room(&mut self, data: DeviceSpan<'_>, len: usize) -> Result<Option<Span<'_>>> {
        data.part(self.stored + self.filled, len)?;
        if self.filled + len > WINDOW_BYTES {
            self.store(data)?;
        }
        let pinned_buffer = &mut self.pinned_buffers[self.windows % 2];
        if !pinned_buffer.is_idle()? || !pinned_buffer.make_room(data.len().min(WINDOW_BYTES))? {
            return Ok(None);
        }
        pinned_buffer.span().part(self.filled, len).map(Some).map_err(|_| too_long())
    }

    /// Notes that `len` bytes have been written to the span from [`room`](Self::room).
    pub fn commit(&mut self, data: DeviceSpan<'_>, len: usize) -> Result<()> {
        self.filled += len;
        if self.filled == WINDOW_BYTES || self.stored + self.filled == data.len() {
            self.store(data)?;
        }
        Ok(())
    }

    fn store(&mut self, data: DeviceSpan<'_>) -> Result<()> {
        if self.filled > 0 {
            self.pinned_buffers[self.windows % 2].store(data.part(self.stored, self.filled)?)?;
        }
        (self.windows, self.stored, self.filled) = (self.windows + 1, self.stored + self.filled, 0);
        Ok(())
    }

    /// Whether the device has done all that it was asked to.
    pub fn is_idle(&mut self) -> Result<bool> {
        Ok(self.pinned_buffers[0].is_idle()? & self.pinned_buffers[1].is_idle()?)
    }

    /// Whether work was under way at the last poll.
    pub fn is_busy(&self) -> bool {
        self.pinned_buffers.iter().any(PinnedBuffer::is_busy)
    }

    pub fn unfinished(&self) -> Vec<CudaEvent> {
        self.pinned_buffers.iter().filter_map(PinnedBuffer::unfinished).collect()
    }
}
