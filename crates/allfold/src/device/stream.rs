//! Wraps CUDA streams and events.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::context::{Device, create_stream};
use super::driver::{self, call, sys};
use super::symbols::invoke;
use super::types::StreamRole;
use crate::error::{Error, Result};

pub(crate) struct CudaStream {
    device: Device,
    pub(super) raw: sys::CUstream,
    is_ours: bool,
}

/// A CUDA event that is recorded once, when it is made. Clones are the same event.
#[derive(Clone)]
pub(crate) struct CudaEvent(Arc<RawEvent>);

struct RawEvent {
    device: Device,
    raw: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaStream {}
// SAFETY: as for `Send`.
unsafe impl Sync for CudaStream {}
// SAFETY: as for a stream.
unsafe impl Send for RawEvent {}
// SAFETY: as for a stream.
unsafe impl Sync for RawEvent {}

impl Device {
    /// allfold's own stream for this role.
    pub(crate) fn stream_for(self, stream_role: StreamRole) -> CudaStream {
        static TURN: AtomicUsize = AtomicUsize::new(0);
        let index = match stream_role {
            StreamRole::Spare => 0,
            StreamRole::Calls => 1 + TURN.fetch_add(1, Ordering::Relaxed) % (StreamRole::COUNT - 1),
        };
        // SAFETY: it is this context's, and is never destroyed.
        unsafe { CudaStream::borrowed(self, self.0.streams[index].cast()) }
    }
}

impl CudaStream {
    pub fn new(device: Device) -> Result<Self> {
        device.with(|| create_stream(false)).map(|raw| Self { device, raw, is_ours: true })
    }

    /// # Safety
    /// `raw` must be a stream that outlives the result.
    pub unsafe fn borrowed(device: Device, raw: *mut c_void) -> Self {
        Self { device, raw: raw.cast(), is_ours: false }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn handle(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// Checks that a stream of the caller's is one stream, in the device's primary context.
    pub fn check_context(&self) -> Result<()> {
        const PER_THREAD: usize = 2;
        if self.raw.addr() == PER_THREAD {
            return Err(Error::invalid(
                "the per-thread default stream is another one on each thread",
            ));
        }
        let (device, mut context) = (self.device, null_mut());
        // SAFETY: the stream is alive, and there is room for the answer.
        device.with(|| unsafe { call!(cuStreamGetCtx(self.raw, &raw mut context)) })?;
        if context != device.0.raw {
            let message = format_args!("the stream is not in the primary context of {device}");
            return Err(Error::invalid(message));
        }
        Ok(())
    }

    /// Fails if the user is capturing the stream into a graph, since its events would never be
    /// reached.
    pub fn refuse_capture(&self) -> Result<()> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is alive, and there is room for the answer.
        let ask = |status| unsafe { invoke!(cuStreamIsCapturing(self.raw, status)) };
        let is_captured = self.device.with(|| match ask(&raw mut status) {
            // The default stream, while one that synchronizes with it is captured.
            sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            result => driver::check("cuStreamIsCapturing", result).map(|()| status != none),
        });
        if is_captured? {
            return Err(Error::invalid("the stream is being captured into a CUDA graph"));
        }
        Ok(())
    }

    /// An event that is reached once everything queued so far has run.
    pub fn record(&self) -> Result<CudaEvent> {
        self.record_with(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// Records an event after work whose memory must be kept until it has run. If recording fails,
    /// this waits for the work itself, so that the caller can safely free the memory.
    pub fn record_or_drain(&self) -> Result<CudaEvent> {
        // SAFETY: the stream is alive.
        let drain = || self.device.with(|| unsafe { call!(cuStreamSynchronize(self.raw)) });
        self.record().or_else(|error| drain().and(Err(error)))
    }

    /// Records an event with a timestamp, for [`CudaEvent::elapsed_since`].
    pub fn record_with_time(&self) -> Result<CudaEvent> {
        self.record_with(sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn record_with(&self, flags: sys::CUevent_flags) -> Result<CudaEvent> {
        // SAFETY: the stream is alive, and the event is made in its context.
        self.device.with(|| unsafe {
            let mut raw = null_mut();
            call!(cuEventCreate(&raw mut raw, flags as u32))?;
            let event = CudaEvent(Arc::new(RawEvent { device: self.device, raw }));
            call!(cuEventRecord(raw, self.raw)).map(|()| event)
        })
    }

    /// Makes the work that is queued from now on wait for `event`.
    pub fn wait(&self, event: &CudaEvent) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.wait_for_foreign(event.0.raw.cast()) }
    }

    /// # Safety
    /// `raw` must be an event. It may be destroyed, or recorded again, once this has returned.
    pub unsafe fn wait_for_foreign(&self, raw: *mut c_void) -> Result<()> {
        // SAFETY: the stream is alive, and the caller vouches for the event.
        self.device.with(|| unsafe { call!(cuStreamWaitEvent(self.raw, raw.cast(), 0)) })
    }
}

impl CudaEvent {
    pub fn device(&self) -> Device {
        self.0.device
    }

    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.0.device.with(|| match unsafe { invoke!(cuEventQuery(self.0.raw)) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => driver::check("cuEventQuery", result).map(|()| true),
        })
    }

    /// Whether the work before the event may still run, for use after a failure. A device that has
    /// failed as a whole runs nothing more, and fails every query. One failed query does not prove
    /// that, so this asks twice.
    pub fn is_pending(&self) -> bool {
        self.is_reached().or_else(|_| self.is_reached()) == Ok(false)
    }

    /// Both must have been reached, on one device. `None` if `start` was the later.
    pub fn elapsed_since(&self, start: &Self) -> Result<Option<Duration>> {
        let (start, end) = (&*start.0, &*self.0);
        let mut ms = 0.0;
        // SAFETY: both are alive, and there is room for the answer.
        let measure = || unsafe { call!(cuEventElapsedTime(&raw mut ms, start.raw, end.raw)) };
        end.device.with(measure)?;
        Ok(Duration::try_from_secs_f64(f64::from(ms) / 1e3).ok())
    }
}

impl std::fmt::Debug for CudaStream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:p} on {}", self.raw, self.device)
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if self.is_ours {
            // SAFETY: this is the only owner. The driver lets queued work finish.
            driver::warn_if_failed(
                self.device.with(|| unsafe { call!(cuStreamDestroy_v2(self.raw)) }),
            );
        }
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. Streams that wait for it are not affected.
        driver::warn_if_failed(self.device.with(|| unsafe { call!(cuEventDestroy_v2(self.raw)) }));
    }
}
