//! A pinned block through which bytes pass between the host and a device.

use super::device_span::DeviceSpan;
use super::span::Span;
use crate::device::{self, Block, Device, Duty, Event};
use crate::error::Result;

/// The host must keep off the block from a `load` or a `store` until it [`is_idle`](Self::is_idle).
pub(crate) struct Berth {
    device: Device,
    block: Option<Block>,
    /// After the copies that have been queued.
    busy_until: Option<Event>,
}

impl Berth {
    pub fn new(device: Device) -> Self {
        Self { device, block: None, busy_until: None }
    }

    /// Only while it is idle. The contents may be lost.
    pub fn make_room(&mut self, bytes: usize) -> Result<()> {
        if self.block.as_ref().map_or(0, Block::len) < bytes {
            self.block = Some(Block::new(self.device, bytes)?);
        }
        Ok(())
    }

    pub fn span(&self) -> Span<'_> {
        self.block.as_ref().map_or(Span::EMPTY, |it| Span::flat(it.start(), it.len(), true))
    }

    /// Begins to copy each span to its offset in the block.
    pub fn load<'a>(
        &mut self,
        spans: impl IntoIterator<Item = Result<(DeviceSpan<'a>, usize)>>,
    ) -> Result<()> {
        self.copy(Duty::Publish, spans)
    }

    /// Begins to fill each span from its offset in the block.
    pub fn store<'a>(
        &mut self,
        spans: impl IntoIterator<Item = Result<(DeviceSpan<'a>, usize)>>,
    ) -> Result<()> {
        self.copy(Duty::Collect, spans)
    }

    fn copy<'a>(
        &mut self,
        duty: Duty,
        spans: impl IntoIterator<Item = Result<(DeviceSpan<'a>, usize)>>,
    ) -> Result<()> {
        let stream = self.device.stream_for(duty);
        let block = self.block.as_ref().map_or(DeviceSpan::EMPTY, DeviceSpan::of_block);
        let mut has_queued = false;
        let queued = spans.into_iter().try_for_each(|entry| {
            let (span, at) = entry?;
            let pinned = block.part(at, span.len())?;
            let (from, to) = if duty == Duty::Publish { (span, pinned) } else { (pinned, span) };
            has_queued |= span.len() > 0;
            from.copy_to(to, &stream)
        });
        // Also after an error, since earlier copies are under way.
        if has_queued {
            self.busy_until = Some(stream.seal()?);
        }
        queued
    }

    pub fn is_idle(&mut self) -> Result<bool> {
        if let Some(event) = &self.busy_until
            && event.is_reached()?
        {
            self.busy_until = None;
        }
        Ok(self.busy_until.is_none())
    }

    /// As of the last look.
    pub fn is_busy(&self) -> bool {
        self.busy_until.is_some()
    }

    /// For a call that has failed: what it has to wait for before it lets go of its buffers.
    pub fn unfinished(&self) -> Option<Event> {
        self.busy_until.clone()
    }
}

impl Drop for Berth {
    fn drop(&mut self) {
        device::release_after(self.busy_until.take().into_iter().collect(), self.block.take());
    }
}
