//! The user's own CUDA code, which calls the driver and not allfold.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use allfold::cuda::Device;
use allfold::{Buffer, Event, Stream};
use cudarc::driver::sys::{self, CUresult};

/// After this, a stall ends by itself.
pub const LONGEST_STALL: Duration = Duration::from_secs(5);

/// Makes a driver call that has to succeed.
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: this file passes only live handles, and pointers to locals or checked ranges.
        let result = unsafe { sys::$function($($argument),*) };
        assert_eq!(result, CUresult::CUDA_SUCCESS, stringify!($function));
    }};
}

/// Leaves no context current, so that allfold cannot lean on the test's.
fn in_context<T>(device: &Device, body: impl FnOnce() -> T) -> T {
    let (mut handle, mut context) = (0, null_mut());
    cu!(cuDeviceGet(&mut handle, device.ordinal() as i32));
    cu!(cuDevicePrimaryCtxRetain(&mut context, handle));
    cu!(cuCtxPushCurrent_v2(context));
    let result = body();
    cu!(cuCtxPopCurrent_v2(&mut context));
    result
}

pub fn has_current_context() -> bool {
    let mut context = null_mut();
    cu!(cuCtxGetCurrent(&mut context));
    !context.is_null()
}

pub fn used_bytes(device: &Device) -> usize {
    let (mut free, mut total) = (0, 0);
    in_context(device, || cu!(cuMemGetInfo_v2(&mut free, &mut total)));
    total - free
}

/// Memory from `cuMemAlloc`.
pub struct Allocation(Device, pub u64);

impl Allocation {
    pub fn new(device: &Device, bytes: usize) -> Self {
        let mut address = 0;
        in_context(device, || cu!(cuMemAlloc_v2(&mut address, bytes)));
        Self(*device, address)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        in_context(&self.0, || cu!(cuMemFree_v2(self.1)));
    }
}

/// One CUDA stream, as allfold and as the driver know it. A raw one is never destroyed.
#[derive(Clone)]
pub struct UserStream {
    pub stream: Stream,
    device: Device,
}

impl UserStream {
    pub fn own(device: &Device) -> Self {
        Self { stream: device.stream().unwrap(), device: *device }
    }

    pub fn adopted(device: &Device) -> Self {
        let mut raw = null_mut();
        in_context(device, || cu!(cuStreamCreate(&mut raw, 0)));
        Self::adopting(device, raw)
    }

    fn adopting(device: &Device, raw: sys::CUstream) -> Self {
        // SAFETY: the stream is of this device's primary context, and is never destroyed.
        let stream = unsafe { device.adopt_stream(raw.cast()) }.unwrap();
        assert_eq!(stream.cuda_handle(), Some(raw.cast()));
        Self { stream, device: *device }
    }

    /// Ours, the user's, and the legacy default stream, which torch uses.
    pub fn of_each_kind(device: &Device) -> [Self; 3] {
        [Self::own(device), Self::adopted(device), Self::adopting(device, null_mut())]
    }

    fn with(&self, body: impl FnOnce(sys::CUstream)) {
        in_context(&self.device, || body(self.stream.cuda_handle().unwrap().cast()));
    }

    /// Holds up the device work that is queued from now on, until the result is dropped. A test
    /// that blocks behind it goes on in the end, and finds the stream running.
    pub fn stall(&self) -> Sender<()> {
        self.stall_at_most(LONGEST_STALL)
    }

    /// Stands for a kernel that takes this long.
    pub fn work_for(&self, time: Duration) {
        std::mem::forget(self.stall_at_most(time));
    }

    fn stall_at_most(&self, time: Duration) -> Sender<()> {
        unsafe extern "C" fn wait(data: *mut c_void) {
            // SAFETY: it is the box from below, and the driver calls this once.
            let (released, time) =
                *unsafe { Box::from_raw(data.cast::<(Receiver<()>, Duration)>()) };
            let _ = released.recv_timeout(time);
        }
        let (blocker, released) = channel();
        let data = Box::into_raw(Box::new((released, time))).cast();
        self.with(|raw| cu!(cuLaunchHostFunc(raw, Some(wait), data)));
        blocker
    }

    /// Stands for a kernel that writes a contiguous buffer, which has to outlive it.
    pub fn fill(&self, buffer: &Buffer<u8>, value: u8) {
        let address = buffer.device_address().unwrap();
        self.with(|raw| cu!(cuMemsetD8Async(address, value, buffer.len(), raw)));
    }

    /// Stands for a kernel that reads one buffer and writes another.
    pub fn copy(&self, from: &Buffer<u8>, to: &Buffer<u8>) {
        assert_eq!(from.len(), to.len());
        let [source, dest] = [from, to].map(|buffer| buffer.device_address().unwrap());
        self.with(|raw| cu!(cuMemcpyAsync(dest, source, to.len(), raw)));
    }

    /// Records an event of the user's, adopts it, and destroys the original.
    pub fn adopted_event(&self) -> Event {
        let mut event = null_mut();
        self.with(|raw| {
            cu!(cuEventCreate(&mut event, 0));
            cu!(cuEventRecord(event, raw));
        });
        // SAFETY: the event is of this device's primary context, and lives until the next line.
        let adopted = unsafe { self.device.adopt_event(event.cast()) }.unwrap();
        self.with(|_| cu!(cuEventDestroy_v2(event)));
        adopted
    }

    /// Runs `body` while the stream is captured into a graph. The capture has to stay valid.
    pub fn capture(&self, body: impl FnOnce()) {
        let (mode, mut graph) =
            (sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL, null_mut());
        self.with(|raw| cu!(cuStreamBeginCapture_v2(raw, mode)));
        body();
        self.with(|raw| {
            cu!(cuStreamEndCapture(raw, &mut graph));
            cu!(cuGraphDestroy(graph));
        });
    }
}
