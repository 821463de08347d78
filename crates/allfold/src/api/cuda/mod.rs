//! The same calls on CUDA memory. NVIDIA's driver is loaded when a [`Device`] is first asked for.
//!
//! ```no_run
//! use allfold::{Group, Op, cuda::Device};
//!
//! let group = Group::from_env()?;
//! let device = Device::new(group.rank() % Device::count()?)?;
//! let (stream, values) = (device.stream()?, device.upload(&[1.0f32, 2.0])?);
//! group.queue_on(&stream).all_reduce(&values, &values, Op::Sum)?.wait()?;
//! println!("{:?}", values.try_borrow()?);
//! # Ok::<(), allfold::Error>(())
//! ```
//!
//! A call comes after the device work that was queued on its stream before it, and ends once the
//! device has finished all of it. It never holds the CUDA stream itself, so a lost peer cannot
//! either. Launch kernels that need its result after [`Work::wait`](crate::Work::wait), or in
//! [`Stream::run`].

#[cfg(feature = "unstable")]
#[doc(hidden)]
pub mod measure;

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use crate::device;
pub use crate::device::Device;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::memory::Buffer;
use crate::stream::{Event, Stream};

fn bytes_in<T>(len: usize) -> Result<usize> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.ok_or_else(|| Error::invalid(format_args!("no device can hold {len} such elements")))
}

impl Device {
    /// A zeroed buffer on this device.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = Buffer::on_device(*self, self.allocate(bytes_in::<T>(len)?)?, len);
        buffer.zero_on(*self).map(|()| buffer)
    }

    /// A buffer on this device with a copy of `values`.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer<T>> {
        let buffer = Buffer::on_device(*self, self.allocate(size_of_val(values))?, values.len());
        buffer.copy_from(values).map(|()| buffer)
    }

    /// A buffer over `len` elements that you have allocated on this device. Any thread may drop
    /// `owner`, once no view and no call is left. That must be brief, and must make no call.
    ///
    /// # Safety
    /// The memory must stay valid as long as `owner` lives. Borrows know nothing of your own
    /// kernels, or of another buffer that has adopted the same memory.
    pub unsafe fn adopt<T: Element>(
        &self,
        address: u64,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Buffer<T>> {
        // SAFETY: the caller vouches for the memory.
        let extent = unsafe { self.adopt_memory(address, bytes_in::<T>(len)?, Arc::new(owner)) }?;
        Ok(Buffer::on_device(*self, extent, len))
    }

    /// A new CUDA stream, which does not synchronize with the default stream.
    pub fn stream(&self) -> Result<Stream> {
        Stream::on_device(device::CudaStream::new(*self)?)
    }

    /// A [`Stream`] over a `CUstream` or `cudaStream_t` of yours. Null is the default stream.
    /// Adopt it once and clone the result, since two adoptions do not order each other's calls.
    ///
    /// # Safety
    /// `raw` must be a stream, and must outlive the result, its clones and their closures.
    pub unsafe fn adopt_stream(&self, raw: *mut c_void) -> Result<Stream> {
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { device::CudaStream::borrowed(*self, raw) };
        stream.check_context()?;
        Stream::on_device(stream)
    }

    /// An [`Event`] that is reached with a `CUevent` or `cudaEvent_t` of yours, as it was last
    /// recorded. One that was never recorded counts as reached.
    ///
    /// # Safety
    /// `raw` must be an event. You may record it again or destroy it once this has returned.
    pub unsafe fn adopt_event(&self, raw: *mut c_void) -> Result<Event> {
        let stream = device::CudaStream::new(*self)?;
        // SAFETY: the caller vouches for the event.
        unsafe { stream.wait_for_foreign(raw) }?;
        Stream::on_device(stream)?.record()
    }
}
