//! The device's side of a send or a receive of CUDA memory.
//!
//! Between two GPUs of one host that can reach each other, chunks pass through the sender's depot.
//! Otherwise they pass through pinned windows, and the peer can't tell them from the host's.

use std::time::Instant;

use super::team::Team;
use crate::buffer::{DeviceSpan, Ferry};
use crate::device::{Device, Duty, Event};
use crate::error::Result;

pub(super) struct Hold {
    pub device: Device,
    pub ferry: Ferry,
    /// After the copy of a chunk into or out of a depot.
    crossing: Option<Event>,
    failed_at: Option<Instant>,
}

impl Hold {
    pub fn new(device: Device) -> Box<Self> {
        Box::new(Self { device, ferry: Ferry::new(device), crossing: None, failed_at: None })
    }

    /// Copies a chunk on the device. Returns false until that has ended, and must then be called
    /// again for the same chunk.
    pub fn cross(&mut self, from: DeviceSpan<'_>, to: DeviceSpan<'_>, duty: Duty) -> Result<bool> {
        let event = match &self.crossing {
            Some(event) => event,
            None => {
                let stream = self.device.stream_for(duty);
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
        self.crossing.is_some() || self.ferry.is_busy()
    }

    /// For a group that has failed. See [`Team::outwait_device`].
    pub fn outwait(&mut self, team: &Team) -> Option<bool> {
        let mut unfinished = self.ferry.unfinished();
        unfinished.extend(self.crossing.clone());
        team.outwait_device(unfinished, &mut self.failed_at)
    }
}
