//! The device's side of a send or a receive of CUDA memory.
//!
//! Between two GPUs of one host that can reach each other, chunks pass through the sender's depot.
//! Otherwise they pass through pinned windows, and the peer can't tell them from the host's.

use std::time::Instant;

use super::transfer::{Direction, Envelope};
use crate::device::{Device, Event, StreamRole};
use crate::error::Result;
use crate::group::GroupState;
use crate::memory::{DeviceSpan, HostDeviceCopier, Lease};

/// No eager message is longer.
const MOST_EAGER_BYTES: usize = 64 << 10;

pub(super) struct Hold {
    pub device: Device,
    pub copier: HostDeviceCopier,
    /// After the copy of a chunk into or out of a depot.
    crossing: Option<Event>,
    /// Whether the last look found a depot being allocated or mapped for it.
    pub is_setting_up: bool,
    /// The slots of a send that has failed, which a crossing may still write to.
    pub abandoned: Option<Lease>,
    failed_at: Option<Instant>,
}

impl Hold {
    pub fn new(device: Device) -> Box<Self> {
        let copier = HostDeviceCopier::new(device);
        Box::new(Self {
            device,
            copier,
            crossing: None,
            is_setting_up: false,
            abandoned: None,
            failed_at: None,
        })
    }

    /// Returns whether the memory is there that the transfer can't wait for once it has begun: room
    /// for an eager message, or the depot.
    pub fn prepare(
        &mut self,
        group: &GroupState,
        envelope: &Envelope,
        bytes: usize,
    ) -> Result<bool> {
        let is_near = envelope.peer.is_some_and(|peer| group.peers[peer].far().is_none());
        match (envelope.direction, bytes <= MOST_EAGER_BYTES) {
            (Direction::Recv, true) => self.copier.prepare(bytes),
            (Direction::Send, false) if is_near => {
                self.is_setting_up = group.context.awaits_device_pool(self.device);
                Ok(!self.is_setting_up)
            }
            _ => Ok(true),
        }
    }

    /// Copies a chunk on the device. Returns false until that has ended, and must then be called
    /// again for the same chunk.
    pub fn cross(
        &mut self,
        from: DeviceSpan<'_>,
        to: DeviceSpan<'_>,
        stream_role: StreamRole,
    ) -> Result<bool> {
        let event = match &self.crossing {
            Some(event) => event,
            None => {
                let stream = self.device.stream_for(stream_role);
                from.copy_to(to, &stream)?;
                self.crossing.insert(stream.seal()?)
            }
        };
        if event.is_reached()? {
            self.crossing = None;
        }
        Ok(self.crossing.is_none())
    }

    /// As of the last look.
    pub fn is_busy(&self) -> bool {
        self.is_setting_up || self.crossing.is_some() || self.copier.is_busy()
    }

    /// For a group that has failed. See [`GroupState::outwait_device`].
    pub fn outwait(&mut self, group: &GroupState) -> Option<bool> {
        let mut unfinished = self.copier.unfinished();
        unfinished.extend(self.crossing.clone());
        group.outwait_device(unfinished, &mut self.failed_at)
    }
}
