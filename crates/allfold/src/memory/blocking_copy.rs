//! Blocking copies between the host and a borrow of device memory.

use super::borrow::Borrow;
use super::copier::{HostDeviceCopier, WINDOW_BYTES};
use super::span::Span;
use crate::device;
use crate::device::{Device, StreamRole, poll_until};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::Settings;
use crate::stream::{Limit, WaitError};

impl Borrow {
    /// Copies the borrowed bytes to `to`. Like `upload` and `zero`, it returns the borrow if it
    /// succeeds. Otherwise the borrow ends once the device is done with it.
    pub(super) fn download(self, device: Device, to: Span<'_>) -> Result<Self> {
        self.run_copier(device, |copier, borrow, at| {
            let Some(bytes) = copier.fetch(borrow.device_span(), at)? else { return Ok(0) };
            let copied = to.part(at, bytes.len()).and_then(|to| bytes.copy_to(to));
            debug_assert!(copied.is_ok());
            Ok(bytes.len())
        })
    }

    pub(super) fn upload(self, device: Device, from: Span<'_>) -> Result<Self> {
        self.run_copier(device, |copier, borrow, at| {
            let (data, len) = (borrow.device_span(), (from.len() - at).min(WINDOW_BYTES));
            let Some(room) = copier.room(data, len)? else { return Ok(0) };
            let copied = from.part(at, len).and_then(|from| from.copy_to(room));
            debug_assert!(copied.is_ok());
            copier.commit(data, len).map(|()| len)
        })
    }

    pub(super) fn zero(self, device: Device) -> Result<Self> {
        let stream = device.stream_for(StreamRole::Spare);
        self.device_span().zero(&stream)?;
        let event = stream.record_or_drain()?;
        match wait(device, || event.is_reached()) {
            Ok(()) => Ok(self),
            Err(error) => {
                device::release_after(vec![event], self);
                Err(error)
            }
        }
    }

    /// Calls `step` until all bytes have moved, and waits for the device. `step` moves some bytes
    /// from the given offset on, and returns how many.
    fn run_copier(
        self,
        device: Device,
        mut step: impl FnMut(&mut HostDeviceCopier, &Self, usize) -> Result<usize>,
    ) -> Result<Self> {
        let (mut copier, mut at, bytes) = (HostDeviceCopier::new(device), 0, self.view().bytes());
        let outcome = wait(device, || {
            while at < bytes {
                match step(&mut copier, &self, at)? {
                    0 => return Ok(false),
                    moved => at += moved,
                }
            }
            copier.is_idle()
        });
        match outcome {
            Ok(()) => Ok(self),
            Err(error) => {
                device::release_after(copier.unfinished(), self);
                Err(error)
            }
        }
    }
}

fn wait(device: Device, mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
    let timeout = Settings::from_env()?.sync_timeout;
    let mut limit = Limit::after(timeout);
    poll_until(|| match limit.look() {
        Ok(_) => is_over(),
        Err(WaitError::Interrupted) => {
            Err(Error::new(ErrorKind::Interrupted, "the wait for a copy was interrupted"))
        }
        Err(WaitError::TimedOut) => {
            let message = format!("a copy on {device} did not end within {timeout:?}");
            Err(Error::new(ErrorKind::TimedOut, message))
        }
    })
}
