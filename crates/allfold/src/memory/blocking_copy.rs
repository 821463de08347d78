//! Blocking copies between the host and a borrow of device memory.

use std::time::Duration;

use super::borrow::Borrow;
use super::device_span::DeviceSpan;
use super::pinned_buffer::PinnedBuffer;
use super::span::{BadRange, Span};
use crate::device;
use crate::device::{Device, StreamRole, poll_until};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::Settings;
use crate::stream::{Limit, WaitError};

/// The most bytes that pass through the pinned buffer at once.
const PIECE_BYTES: usize = 1 << 20;

impl Borrow {
    /// Copies the borrowed bytes to `to`. Like `upload` and `zero`, it returns the borrow if it
    /// succeeds. Otherwise the borrow ends once the device is done with it.
    pub(super) fn download(self, device: Device, to: Span<'_>) -> Result<Self> {
        self.in_pieces(device, |pinned, piece, at, limit| {
            pinned.queue(|block, stream| piece.copy_to(block.part(0, piece.len())?, stream))?;
            wait(device, limit, || pinned.is_idle())?;
            let staged = pinned.span().part(0, piece.len());
            staged.and_then(|staged| staged.copy_to(to.part(at, piece.len())?)).map_err(differs)
        })
    }

    pub(super) fn upload(self, device: Device, from: Span<'_>) -> Result<Self> {
        self.in_pieces(device, |pinned, piece, at, limit| {
            let staged = pinned.span().part(0, piece.len());
            staged
                .and_then(|staged| from.part(at, piece.len())?.copy_to(staged))
                .map_err(differs)?;
            pinned.queue(|block, stream| block.part(0, piece.len())?.copy_to(piece, stream))?;
            wait(device, limit, || pinned.is_idle())
        })
    }

    pub(super) fn zero(self, device: Device) -> Result<Self> {
        let stream = device.stream_for(StreamRole::Spare);
        self.device_span().zero(&stream)?;
        let event = stream.record_or_drain()?;
        match limit().and_then(|mut limit| wait(device, &mut limit, || event.is_reached())) {
            Ok(()) => Ok(self),
            Err(error) => {
                device::release_after(vec![event], self);
                Err(error)
            }
        }
    }

    /// Calls `copy` for each piece of the borrowed bytes, with its offset.
    fn in_pieces(
        self,
        device: Device,
        copy: impl Fn(&mut PinnedBuffer, DeviceSpan<'_>, usize, &mut TimeLimit) -> Result<()>,
    ) -> Result<Self> {
        let (mut pinned, mut limit, bytes) =
            (PinnedBuffer::new(device), limit()?, self.view().bytes());
        wait(device, &mut limit, || pinned.make_room(bytes.min(PIECE_BYTES)))?;
        let outcome = (0..bytes).step_by(PIECE_BYTES).try_for_each(|at| {
            let piece = self.device_span().part(at, PIECE_BYTES.min(bytes - at))?;
            copy(&mut pinned, piece, at, &mut limit)
        });
        match outcome {
            Ok(()) => Ok(self),
            Err(error) => {
                device::release_after(pinned.unfinished().into_iter().collect(), self);
                Err(error)
            }
        }
    }
}

fn differs(_: BadRange) -> Error {
    Error::invalid("the two sides of a copy differ in length")
}

/// The limit on one whole copy, and its length for the error.
type TimeLimit = (Limit, Duration);

fn limit() -> Result<TimeLimit> {
    let timeout = Settings::from_env()?.sync_timeout;
    Ok((Limit::after(timeout), timeout))
}

fn wait(
    device: Device,
    (limit, timeout): &mut TimeLimit,
    mut is_over: impl FnMut() -> Result<bool>,
) -> Result<()> {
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
