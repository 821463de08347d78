//! Points in a stream that other streams, or the host, can wait for.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::cuda_marker::CudaMarker;
use super::node::{Kind, Node};
use super::work::Work;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{AtomicBool, Ordering};

/// On a CUDA stream: the item that waits for the device, and what it waits for.
pub(super) type DeviceWait = (Arc<Node>, Arc<CudaMarker>);

/// A point in a [`Stream`](crate::Stream), made by [`record`](crate::Stream::record). It is
/// reached when everything queued before it has ended. Clones are the same event.
#[derive(Clone)]
pub struct Event {
    marker: Work,
    on_device: Option<DeviceWait>,
    is_awaited: Arc<AtomicBool>,
}

impl Event {
    pub(super) fn new(marker: Work, on_device: Option<DeviceWait>) -> Self {
        let is_awaited = Arc::new(AtomicBool::new(false));
        Self { marker, on_device, is_awaited }
    }

    pub(super) fn cuda_marker(&self) -> Option<&CudaMarker> {
        self.on_device.as_ref().map(|(_, cuda_marker)| &**cuda_marker)
    }

    /// The marker, for a stream that will wait for it.
    pub(super) fn hand_over(&self) -> &Work {
        self.is_awaited.store(true, Ordering::Relaxed);
        &self.marker
    }

    /// Whether the event has been reached.
    pub fn query(&self) -> bool {
        // The thread that polls the device for this item may be asleep for another millisecond.
        if let Some((node, cuda_marker)) = &self.on_device
            && !node.is_done()
            && !node.fork_guard.is_inherited()
            && node.clearance().is_some()
            && cuda_marker.is_passed() == Ok(true)
        {
            node.finish(Ok(()));
        }
        self.marker.is_done()
    }

    /// True until something has been ordered after this event, by
    /// [`Stream::wait_event`](crate::Stream::wait_event) or by a `synchronize` that saw it reached.
    pub fn is_wait_owed(&self) -> bool {
        !self.is_awaited.load(Ordering::Relaxed)
    }

    /// Waits for the event as [`Stream::synchronize`](crate::Stream::synchronize) does.
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_timeout(self.marker.deadline)
    }

    /// Like [`synchronize`](Self::synchronize), with a time-out of the caller's.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        let outcome = self.marker.wait_timeout(timeout);
        if !self.query() {
            return outcome;
        }
        self.is_awaited.store(true, Ordering::Relaxed);
        match outcome {
            Err(error) if error.kind() == ErrorKind::TimedOut => self.marker.wait(),
            outcome => outcome,
        }
    }

    /// The time from `start` to this event. Both must have been reached, in that order. Between
    /// two events of one GPU, it is by that GPU's clock.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let time = |event: &Event, which: &str| {
            match &event.marker.node.kind {
                Kind::Marker(time) if event.query() => time.get().copied(),
                _ => None,
            }
            .ok_or_else(|| {
                Error::invalid(format_args!("the {which} event has not been reached yet"))
            })
        };
        let by_host = time(self, "end")?.checked_duration_since(time(start, "start")?);
        let clocks = [self, start].map(|event| event.cuda_marker().and_then(CudaMarker::clock));
        let elapsed = match clocks {
            [Some(end), Some(start)] if end.device() == start.device() => {
                end.elapsed_since(start)?
            }
            _ => by_host,
        };
        elapsed.ok_or_else(|| Error::invalid("the end event was reached before the start event"))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({})", if self.marker.node.is_done() { "reached" } else { "pending" })
    }
}
