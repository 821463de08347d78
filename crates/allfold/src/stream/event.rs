//! Points in a stream that other streams, or the host, can wait for.

use std::sync::Arc;
use std::time::Duration;

use super::node::Kind;
use super::work::Work;
use crate::error::{Error, Result};
use crate::sync::{AtomicBool, Ordering};

/// A point in a [`Stream`](crate::Stream), made by [`record`](crate::Stream::record). It is
/// reached when everything queued before it has ended. Clones are the same event.
#[derive(Clone, Debug)]
pub struct Event {
    marker: Work,
    is_awaited: Arc<AtomicBool>,
}

impl Event {
    pub(super) fn new(marker: Work) -> Self {
        let is_awaited = Arc::new(AtomicBool::new(false));
        Self { marker, is_awaited }
    }

    /// The marker, for a stream that will wait for it.
    pub(super) fn hand_over(&self) -> &Work {
        self.is_awaited.store(true, Ordering::Relaxed);
        &self.marker
    }

    /// Whether the event has been reached.
    pub fn query(&self) -> bool {
        self.marker.is_done()
    }

    /// Whether nobody has yet ordered anything after this event, by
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
        if self.query() {
            self.is_awaited.store(true, Ordering::Relaxed);
        }
        outcome
    }

    /// The time from `start` to this event. Both must have been reached, in that order.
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
        time(self, "end")?
            .checked_duration_since(time(start, "start")?)
            .ok_or_else(|| Error::invalid("the end event was reached before the start event"))
    }
}
