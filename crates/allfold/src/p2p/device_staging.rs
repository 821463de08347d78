//! Stages a send or a receive of CUDA memory, since a pipe can only carry host memory.
//!
//! Between two GPUs of one host that can reach each other, chunks pass through the sender's device
//! pool. Otherwise they pass through pinned buffers, and to the peer they look like any other
//! message from host memory.

use std::time::Instant;

use super::envelope::{Direction, Envelope};
use crate::device::{CudaEvent, Device, StreamRole};
use crate::error::Result;
use crate::group::GroupState;
use crate::memory::{DeviceSpan, HostDeviceCopier, StagingLease};

/// No eager message is longer.
const MOST_EAGER_BYTES: usize = 64 << 10;

/// The GPU's share of one transfer: the copies that it has queued there.
pub(crate) struct DeviceStaging {
    pub device: Device,
    pub copier: HostDeviceCopier,
    /// Is reached when the copy of a chunk into or out of a device pool has ended.
    pending_copy: Option<CudaEvent>,
    /// Whether the last poll found that a device pool was still being allocated or mapped.
    pub is_setting_up: bool,
    /// The slots of a send that has failed. `pending_copy` may still write to them.
    pub abandoned: Option<StagingLease>,
    failed_at: Option<Instant>,
}

impl DeviceStaging {
    pub fn new(device: Device) -> Box<Self> {
        let copier = HostDeviceCopier::new(device);
        Box::new(Self {
            device,
            copier,
            pending_copy: None,
            is_setting_up: false,
            abandoned: None,
            failed_at: None,
        })
    }

    /// Gets the memory that the transfer cannot wait for once it has begun: room for an eager
    /// message, or the device pool. Returns whether that memory is ready.
    pub fn prepare(
        &mut self,
        group: &GroupState,
        envelope: &Envelope,
        bytes: usize,
    ) -> Result<bool> {
        let is_local = envelope.peer.is_some_and(|peer| group.peers[peer].remote().is_none());
        match (envelope.direction, bytes <= MOST_EAGER_BYTES) {
            (Direction::Recv, true) => self.copier.prepare(bytes),
            (Direction::Send, false) if is_local => {
                self.is_setting_up = group.context.device_pool_on(self.device).is_pending();
                Ok(!self.is_setting_up)
            }
            _ => Ok(true),
        }
    }

    /// Copies a chunk on the device. Returns false until that has ended, and must then be called
    /// again for the same chunk.
    pub fn copy_on_device(
        &mut self,
        from: DeviceSpan<'_>,
        to: DeviceSpan<'_>,
        stream_role: StreamRole,
    ) -> Result<bool> {
        let event = match &self.pending_copy {
            Some(event) => event,
            None => {
                let stream = self.device.stream_for(stream_role);
                from.copy_to(to, &stream)?;
                self.pending_copy.insert(stream.record_or_drain()?)
            }
        };
        if event.is_reached()? {
            self.pending_copy = None;
        }
        Ok(self.pending_copy.is_none())
    }

    /// Whether the GPU was still working for this transfer at the last poll.
    pub fn is_busy(&self) -> bool {
        self.is_setting_up || self.pending_copy.is_some() || self.copier.is_busy()
    }

    /// For a group that has failed. See [`GroupState::await_device_work`].
    pub fn await_device(&mut self, group: &GroupState) -> Option<bool> {
        let mut unfinished = self.copier.unfinished();
        unfinished.extend(self.pending_copy.clone());
        group.await_device_work(unfinished, &mut self.failed_at)
    }
}
