//! A pinned block through which bytes pass between the host and a device.

use super::device_span::DeviceSpan;
use super::span::Span;
use crate::device;
use crate::device::{Block, Device, Errand, Event, Stream, StreamRole};
use crate::error::{Error, Result};

/// The host must keep off the bytes that the device works on, until it [`is_idle`](Self::is_idle).
pub(crate) struct PinnedBuffer {
    device: Device,
    block: Option<Block>,
    pinning: Errand<Block>,
    /// After the work that has been queued.
    busy_until: Option<Event>,
}

impl PinnedBuffer {
    pub fn new(device: Device) -> Self {
        Self { device, block: None, pinning: Errand::default(), busy_until: None }
    }

    /// Only while it is idle. The contents may be lost. Returns false while the room is being
    /// pinned, and is then called again.
    pub fn make_room(&mut self, bytes: usize) -> Result<bool> {
        while self.span().len() < bytes {
            self.block = Block::get(self.device, bytes, &mut self.pinning)?;
            if self.block.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn span(&self) -> Span<'_> {
        self.block.as_ref().map_or(Span::EMPTY, |it| Span::flat(it.start(), it.len(), true))
    }

    /// Begins to copy `from` to the start of the block.
    pub fn load(&mut self, from: DeviceSpan<'_>) -> Result<()> {
        self.queue(StreamRole::Publish, |(_, block), stream| {
            from.copy_to(block.part(0, from.len())?, stream)
        })
    }

    /// Begins to fill `to` from the start of the block.
    pub fn store(&mut self, to: DeviceSpan<'_>) -> Result<()> {
        self.queue(StreamRole::Collect, |(_, block), stream| {
            block.part(0, to.len())?.copy_to(to, stream)
        })
    }

    /// Has `work` queue anything on a stream. It gets the block as the host and the device see it.
    pub fn queue<E: From<Error>>(
        &mut self,
        stream_role: StreamRole,
        work: impl FnOnce((Span<'_>, DeviceSpan<'_>), &Stream) -> Result<(), E>,
    ) -> Result<(), E> {
        let stream = self.device.stream_for(stream_role);
        let block = self.block.as_ref().map_or(DeviceSpan::EMPTY, DeviceSpan::of_block);
        let queued = work((self.span(), block), &stream);
        // Also after an error, since earlier work is under way.
        self.busy_until = Some(stream.seal()?);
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

    /// As of the last look.
    pub fn is_busy(&self) -> bool {
        self.busy_until.is_some() || self.pinning.is_pending()
    }

    /// For a call that has failed: what it has to wait for before it lets go of its buffers.
    pub fn unfinished(&self) -> Option<Event> {
        self.busy_until.clone()
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        device::release_after(self.busy_until.take().into_iter().collect(), self.block.take());
    }
}
