//! Marks the point on a CUDA stream at which an item was queued, so that the item can wait for the
//! device work before it.

use std::sync::{Arc, OnceLock};

use crate::device;
use crate::device::{Device, StreamRole};
use crate::error::Result;

pub(super) struct CudaMarker {
    device: Device,
    /// Is reached after the device work that was queued before the item.
    pub event: device::CudaEvent,
    /// Only if calls or closures were still ahead of the item: a second event, recorded once they
    /// have ended too. It gives the item's time.
    late_event: Option<OnceLock<Result<device::CudaEvent>>>,
}

impl CudaMarker {
    pub fn new(stream: &device::CudaStream, is_behind_others: bool) -> Result<Arc<Self>> {
        stream.refuse_capture()?;
        let (event, late_event) =
            (stream.record_with_time()?, is_behind_others.then(OnceLock::new));
        Ok(Arc::new(Self { device: stream.device(), event, late_event }))
    }

    /// Whether the device has passed the marker. Call it only once the items ahead have ended.
    pub fn is_passed(&self) -> Result<bool> {
        let Some(late_event) = &self.late_event else {
            return self.event.is_reached();
        };
        // Not on the user's stream, which may have taken on later work meanwhile.
        let record = || self.device.stream_for(StreamRole::Spare).record_with_time();
        Ok(self.event.is_reached()? && late_event.get_or_init(record).clone()?.is_reached()?)
    }

    /// The event that holds the time at which the marker was passed.
    pub fn clock(&self) -> Option<&device::CudaEvent> {
        match &self.late_event {
            None => Some(&self.event),
            Some(late_event) => late_event.get()?.as_ref().ok(),
        }
    }
}
