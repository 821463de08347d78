//! Takes the place of `mod.rs` without the feature `cuda`.
//!
//! Asking for a [`Device`] fails, and nothing on a GPU can be had without one. So the types here
//! have no values, and the layers above need no `cfg`. Only those that need no driver are shared.

#[expect(dead_code, reason = "only a device makes or compares ids")]
mod gpu_id;
mod poll;
#[expect(dead_code, reason = "only the driver reads these fields")]
mod types;

use std::any::Any;
use std::convert::Infallible;
use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use allfold_kernels::{DType, Op};
pub(crate) use gpu_id::GpuId;
pub(crate) use poll::poll_until;
pub use types::MAX_AXES;
pub(crate) use types::{MAX_SOURCES, Operand, SharingHandle, StreamRole, Strides};

use crate::error::{Error, ErrorKind, Result};

fn unavailable<T>() -> Result<T> {
    let message = "CUDA is not available: allfold was built without its Cargo feature `cuda`";
    Err(Error::new(ErrorKind::Device, message))
}

/// A CUDA device. There is none, since allfold was built without the feature `cuda`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device(Infallible);

impl Device {
    /// Fails, with an error that names the feature.
    pub fn count() -> Result<usize> {
        unavailable()
    }

    pub(crate) fn names() -> Result<Vec<String>> {
        unavailable()
    }

    /// Fails, with an error that names the feature.
    pub fn new(_ordinal: usize) -> Result<Self> {
        unavailable()
    }

    /// Its number in this process.
    pub fn ordinal(&self) -> usize {
        match self.0 {}
    }

    /// Its model.
    pub fn name(&self) -> &str {
        match self.0 {}
    }

    pub(crate) fn gpu_id(self) -> GpuId {
        match self.0 {}
    }

    pub(crate) fn is_linked_to(self, _: GpuId) -> bool {
        match self.0 {}
    }

    pub(crate) fn stream_for(self, _: StreamRole) -> CudaStream {
        match self.0 {}
    }

    pub(crate) fn allocate(self, _: usize) -> Result<Extent> {
        match self.0 {}
    }

    pub(crate) unsafe fn adopt_memory(
        self,
        _: u64,
        _: usize,
        _: Arc<dyn Any + Send + Sync>,
    ) -> Result<Extent> {
        match self.0 {}
    }

    pub(crate) fn allocate_shared(self, _: usize) -> Result<Option<(Extent, SharingHandle)>> {
        match self.0 {}
    }

    pub(crate) fn map_shared(self, _: &SharingHandle) -> Result<Extent> {
        match self.0 {}
    }

    pub(crate) fn write_marker(self, _: &Extent) -> Result<u64> {
        match self.0 {}
    }

    pub(crate) fn reaches(self, _: &Extent, _: u64, _: usize) -> Result<bool> {
        match self.0 {}
    }
}

impl fmt::Display for Device {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {}
    }
}

#[derive(Debug)]
pub(crate) struct CudaStream(Infallible);

impl CudaStream {
    pub fn new(device: Device) -> Result<Self> {
        match device.0 {}
    }

    pub unsafe fn borrowed(device: Device, _: *mut c_void) -> Self {
        match device.0 {}
    }

    pub fn handle(&self) -> *mut c_void {
        match self.0 {}
    }

    pub fn check_context(&self) -> Result<()> {
        match self.0 {}
    }

    pub fn refuse_capture(&self) -> Result<()> {
        match self.0 {}
    }

    pub fn record(&self) -> Result<CudaEvent> {
        match self.0 {}
    }

    pub fn record_or_drain(&self) -> Result<CudaEvent> {
        match self.0 {}
    }

    pub fn record_with_time(&self) -> Result<CudaEvent> {
        match self.0 {}
    }

    pub fn wait(&self, _: &CudaEvent) -> Result<()> {
        match self.0 {}
    }

    pub unsafe fn wait_for_foreign(&self, _: *mut c_void) -> Result<()> {
        match self.0 {}
    }

    pub unsafe fn copy(&self, _: Operand, _: Operand, _: usize) -> Result<()> {
        match self.0 {}
    }

    pub unsafe fn zero(&self, _: u64, _: usize) -> Result<()> {
        match self.0 {}
    }

    pub unsafe fn fold(
        &self,
        _: (DType, Op),
        _: (&[Operand], Operand),
        _: &[f64],
        _: usize,
        _: bool,
    ) -> Result<()> {
        match self.0 {}
    }
}

#[derive(Clone)]
pub(crate) struct CudaEvent(Infallible);

impl CudaEvent {
    pub fn device(&self) -> Device {
        match self.0 {}
    }

    pub fn is_reached(&self) -> Result<bool> {
        match self.0 {}
    }

    pub fn is_pending(&self) -> bool {
        match self.0 {}
    }

    pub fn elapsed_since(&self, _: &Self) -> Result<Option<Duration>> {
        match self.0 {}
    }
}

#[derive(Clone)]
pub(crate) struct Extent(Infallible);

impl Extent {
    pub fn address(&self) -> u64 {
        match self.0 {}
    }

    pub fn len(&self) -> usize {
        match self.0 {}
    }
}

pub(crate) struct PinnedBlock(Infallible);

impl PinnedBlock {
    pub fn get(
        device: Device,
        _: usize,
        _: &mut BackgroundAllocation<Self>,
    ) -> Result<Option<Self>> {
        match device.0 {}
    }

    pub fn start(&self) -> *mut u8 {
        match self.0 {}
    }

    pub fn address(&self) -> u64 {
        match self.0 {}
    }

    pub fn len(&self) -> usize {
        match self.0 {}
    }
}

/// No allocation is ever under way.
pub(crate) struct BackgroundAllocation<T>(PhantomData<T>);
pub(crate) type CachedAllocation<T> = BackgroundAllocation<T>;

impl<T> Default for BackgroundAllocation<T> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T> BackgroundAllocation<T> {
    pub fn get(&self, _: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        unavailable()
    }

    pub fn collect(&mut self) -> Result<Option<T>> {
        Ok(None)
    }

    pub fn is_pending(&self) -> bool {
        false
    }
}

/// There are no events to wait for, so this drops `kept` at once.
pub(crate) fn release_after(_: Vec<CudaEvent>, kept: impl Send + 'static) {
    drop(kept);
}
