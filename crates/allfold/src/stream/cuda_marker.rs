//! Marks the point on a CUDA stream at which an item was queued, so that the item can wait for the
//! device work before it.

use std::sync::{Arc, OnceLock};

use crate::device::{CudaEvent, CudaStream, StreamRole};
use crate::error::Result;

pub(super) struct CudaMarker {
    /// Is reached after the device work that was queued before the item.
    pub event: CudaEvent,
    /// Only if calls or closures were still ahead of the item: a second event, recorded once they
    /// have ended too. It gives the item's time.
    late_event: Option<OnceLock<Result<CudaEvent>>>,
}

impl CudaMarker {
    /// Records the event. Do so before locking the stream, and then [`place`](Self::place) it.
    pub fn new(stream: &CudaStream) -> Result<Self> {
        stream.refuse_capture()?;
        Ok(Self { event: stream.record_with_time()?, late_event: None })
    }

    pub fn place(self, is_behind_others: bool) -> Arc<Self> {
        Arc::new(Self { late_event: is_behind_others.then(OnceLock::new), ..self })
    }

    /// Whether the device has passed the marker. Call it only once the items ahead have ended.
    pub fn is_passed(&self) -> Result<bool> {
        let Some(late_event) = &self.late_event else {
            return self.event.is_reached();
        };
        if late_event.get().is_none() && self.event.is_reached()? {
            // Not on the user's stream, which may have taken on later work meanwhile.
            _ = late_event
                .set(self.event.device().stream_for(StreamRole::Spare).record_with_time());
        }
        late_event.get().map_or(Ok(false), |event| event.clone()?.is_reached())
    }

    /// The event that holds the time at which the marker was passed.
    pub fn clock(&self) -> Option<&CudaEvent> {
        match &self.late_event {
            None => Some(&self.event),
            Some(late_event) => late_event.get()?.as_ref().ok(),
        }
    }
}
