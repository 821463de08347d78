//! The point on a CUDA stream at which an item was queued.

use std::sync::{Arc, OnceLock};

use crate::device;
use crate::device::{Device, StreamRole};
use crate::error::Result;

pub(super) struct CudaMarker {
    device: Device,
    /// After the device work that was queued before the item.
    pub event: device::Event,
    /// If calls or closures were still ahead of the item: an event from when they had ended too.
    late_event: Option<OnceLock<Result<device::Event>>>,
}

impl CudaMarker {
    pub fn new(stream: &device::Stream, is_behind_others: bool) -> Result<Arc<Self>> {
        stream.refuse_capture()?;
        let (event, late_event) =
            (stream.record_with_time()?, is_behind_others.then(OnceLock::new));
        Ok(Arc::new(Self { device: stream.device(), event, late_event }))
    }

    /// Only once the items ahead have ended.
    pub fn is_passed(&self) -> Result<bool> {
        let Some(late_event) = &self.late_event else {
            return self.event.is_reached();
        };
        // Not on the user's stream, which may have taken on later work meanwhile.
        let record = || self.device.stream_for(StreamRole::Spare).record_with_time();
        Ok(self.event.is_reached()? && late_event.get_or_init(record).clone()?.is_reached()?)
    }

    /// The event that has the time at which it was passed.
    pub fn clock(&self) -> Option<&device::Event> {
        match &self.late_event {
            None => Some(&self.event),
            Some(late_event) => late_event.get()?.as_ref().ok(),
        }
    }
}
