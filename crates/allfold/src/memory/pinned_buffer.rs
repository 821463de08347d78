//! A pinned buffer, through which bytes pass between the host and a GPU.

use super::device_span::DeviceSpan;
use super::span::Span;
use crate::device;
use crate::device::{BackgroundAllocation, CudaEvent, CudaStream, Device, PinnedBlock, StreamRole};
use crate::error::{Error, Result};

/// A pinned block, with the event that says when the device has finished with it. The host must not
/// touch bytes that the device works on, until [`is_idle`](Self::is_idle) returns true.
pub(crate) struct PinnedBuffer {
    device: Device,
    block: Option<PinnedBlock>,
    pinning: BackgroundAllocation<PinnedBlock>,
    /// Reached once the work that has been queued on the block has run.
    busy_until: Option<CudaEvent>,
}

impl PinnedBuffer {
    pub fn new(device: Device) -> Self {
        Self { device, block: None, pinning: BackgroundAllocation::default(), busy_until: None }
    }

    /// Grows the buffer to at least `bytes`, which may lose its contents. It must be idle. Returns
    /// false while the memory is being pinned: call it again later.
    pub fn make_room(&mut self, bytes: usize) -> Result<bool> {
        while self.span().len() < bytes {
            self.block = PinnedBlock::get(self.device, bytes, &mut self.pinning)?;
            if self.block.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn span(&self) -> Span<'_> {
        let Some(block) = &self.block else { return Span::EMPTY };
        // SAFETY: the span borrows the block, which is writable and has no other user.
        unsafe { Span::flat(block.start(), block.len(), true) }
    }

    /// Has `work` queue anything on a stream. It gets the block as the device sees it. The buffer
    /// must be idle, since it may get another stream each time.
    pub fn queue<E: From<Error>>(
        &mut self,
        work: impl FnOnce(DeviceSpan<'_>, &CudaStream) -> Result<(), E>,
    ) -> Result<(), E> {
        let stream = self.device.stream_for(StreamRole::Calls);
        let block = self.block.as_ref().map_or(DeviceSpan::EMPTY, DeviceSpan::of_block);
        let queued = work(block, &stream);
        // Also after an error, since earlier work is under way.
        self.busy_until = Some(stream.record_or_drain()?);
        queued
    }

    pub fn is_idle(&mut self) -> Result<bool> {
        if let Some(block) = self.pinning.collect()? {
            self.block = Some(block);
        }
        if let Some(event) = &self.busy_until
            && event.is_reached()?
        {
            self.busy_until = None;
        }
        Ok(self.busy_until.is_none())
    }

    /// Whether work was under way at the last poll.
    pub fn is_busy(&self) -> bool {
        self.busy_until.is_some() || self.pinning.is_pending()
    }

    /// The event that a failed call has to wait for, before it releases its buffers.
    pub fn unfinished(&self) -> Option<CudaEvent> {
        self.busy_until.clone()
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        device::release_after(self.busy_until.take().into_iter().collect(), self.block.take());
    }
}
