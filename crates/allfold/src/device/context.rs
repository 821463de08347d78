//! Opens a GPU: retains its primary context, and creates allfold's streams and kernels in it.

use std::ffi::CStr;
use std::fmt;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use super::driver::{self, attribute, call, failure, sys};
use super::gpu_id::GpuId;
use super::kernels::CudaKernels;
use super::topology::Topology;
use super::types::StreamRole;
use crate::error::{Error, Result};

/// A CUDA device. allfold works in its primary context, as the CUDA runtime and PyTorch do.
#[derive(Clone, Copy)]
pub struct Device(pub(super) &'static DeviceContext);

/// What allfold keeps for one GPU. It lasts as long as the process, like the CUDA runtime's
/// context.
pub(super) struct DeviceContext {
    pub raw: sys::CUcontext,
    pub handle: sys::CUdevice,
    pub topology: Topology,
    pub kernels: CudaKernels,
    ordinal: usize,
    name: String,
    pub streams: [sys::CUstream; StreamRole::COUNT],
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for DeviceContext {}

impl StreamRole {
    /// How many streams there are in all.
    pub const COUNT: usize = 4;
}

impl Device {
    /// How many devices this process can see. Without NVIDIA's driver, the error says so.
    pub fn count() -> Result<usize> {
        driver::load()?;
        let mut count = 0;
        // SAFETY: there is room for the answer.
        driver::guarded(|| unsafe { call!(cuDeviceGetCount(&raw mut count)) })?;
        Ok(count as usize)
    }

    /// The model of each device, for `allfold doctor`. It creates no context.
    pub(crate) fn names() -> Result<Vec<String>> {
        let count = Self::count()?;
        driver::guarded(|| Topology::query(count)?.handles.into_iter().map(name_of).collect())
    }

    /// The device with this number, which counts as in `CUDA_VISIBLE_DEVICES`.
    ///
    /// The first time, it loads the kernels. That may wait for running work, and takes seconds on
    /// a machine whose driver has not compiled them before.
    pub fn new(ordinal: usize) -> Result<Self> {
        // Held while a GPU is opened, so that it is opened only once.
        static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        driver::load()?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&device) = open.iter().find(|device| device.ordinal() == ordinal) {
            return Ok(device);
        }
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::invalid(format_args!(
                "there is no CUDA device {ordinal}: this process can see {count}"
            )));
        }
        let context = driver::guarded(|| DeviceContext::open(ordinal, count))
            .map_err(|error| error.within(format_args!("opening cuda:{ordinal} failed")))?;
        let device = Self(Box::leak(Box::new(context)));
        open.push(device);
        Ok(device)
    }

    /// Its number in this process.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// Its model.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn gpu_id(self) -> GpuId {
        GpuId::new(&self.0.topology.ids, self.ordinal())
    }

    /// Whether this GPU can use the memory of another process's: either they are one GPU, or both
    /// processes see the same GPUs, and the driver reports peer access.
    pub(crate) fn is_linked_to(self, other: GpuId) -> bool {
        let (own, reach) = (self.gpu_id(), &self.0.topology.reach[self.ordinal()]);
        own.is_same_gpu(other)
            || own.sees_same_gpus(other) && reach.get(other.ordinal()) == Some(&true)
    }

    /// Runs driver calls in this device's context, and leaves the thread as it was.
    pub(super) fn with<T>(self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        driver::guarded(|| within(self.0.raw, calls))
    }
}

impl DeviceContext {
    fn open(ordinal: usize, count: usize) -> Result<Self> {
        use sys::CUdevice_attribute::*;
        let topology = Topology::query(count)?;
        let (handle, mut raw) = (topology.handles[ordinal], null_mut());
        if attribute(handle, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)? == 0 {
            return Err(failure("it has no unified addressing"));
        }
        let major = attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if (major, minor) < (7, 5) {
            return Err(failure(format_args!(
                "it has compute capability {major}.{minor}, and 7.5 is needed"
            )));
        }
        let name = name_of(handle)?;
        // SAFETY: there is room for the answer.
        unsafe { call!(cuDevicePrimaryCtxRetain(&raw mut raw, handle)) }?;
        within(raw, || {
            let mut streams = [null_mut(); StreamRole::COUNT];
            for stream in &mut streams {
                *stream = create_stream(true)?;
            }
            let kernels = CudaKernels::load(handle)?;
            Ok(Self { raw, handle, topology, kernels, ordinal, name, streams })
        })
    }
}

/// Creates a stream in the current context. It does not synchronize with the default stream.
pub(super) fn create_stream(is_high_priority: bool) -> Result<sys::CUstream> {
    let (mut raw, mut lowest, mut highest) = (null_mut(), 0, 0);
    let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    // SAFETY: there is room for the answers.
    unsafe {
        call!(cuCtxGetStreamPriorityRange(&raw mut lowest, &raw mut highest))?;
        let priority = if is_high_priority { highest } else { lowest };
        call!(cuStreamCreateWithPriority(&raw mut raw, flags, priority))?;
    }
    Ok(raw)
}

fn name_of(device: sys::CUdevice) -> Result<String> {
    let mut name = [0u8; 256];
    // SAFETY: there is room for the name, and its last byte stays zero.
    unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)) }?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
}

/// Runs `calls` in `context`, with the thread in relaxed capture mode. In any other mode, they
/// would invalidate a graph that another thread is capturing.
fn within<T>(context: sys::CUcontext, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: there is room for the old mode.
    let mut swap_modes = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) };
    // SAFETY: we have retained the context, and never release it.
    unsafe { call!(cuCtxPushCurrent_v2(context)) }?;
    let outcome = swap_modes().and_then(|()| {
        let outcome = calls();
        swap_modes().and(outcome)
    });
    let mut popped = null_mut();
    // SAFETY: it pops what was pushed above.
    let restored = unsafe { call!(cuCtxPopCurrent_v2(&raw mut popped)) };
    outcome.and_then(|value| restored.map(|()| value))
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal() == other.ordinal()
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.ordinal())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self}, {:?})", self.name())
    }
}
