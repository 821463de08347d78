//! Queues copies and folds on a CUDA stream.
//!
//! The `repr(C)` structs here and `Strides` are the kernels' parameters, and must match
//! `cuda/arguments.h` in `allfold-kernels`.

use std::ptr::null_mut;

use allfold_kernels::{DType, Op};

use super::driver::{call, failure, sys};
use super::kernels::CudaKernels;
use super::stream::CudaStream;
use super::types::{MAX_SOURCES, Operand, Strides};
use crate::error::Result;

const THREADS: u32 = 256;
const VECTOR_BYTES: usize = 16;

#[repr(C)]
struct FoldJob {
    bytes: u64,
    op: u32,
    source_count: u32,
    strided_source: u32,
    unused: u32,
    source_strides: Strides,
    dest_strides: Strides,
    sources: [u64; MAX_SOURCES],
    dest: u64,
    factors: [f64; MAX_SOURCES],
}

#[repr(C)]
struct CopyJob {
    bytes: u64,
    addresses: [u64; 2],
    strides: [Strides; 2],
}

impl CudaStream {
    /// # Safety
    /// Until the copy has run, the device must be able to read `bytes` of one operand and write
    /// as many of the other. They must not overlap.
    pub unsafe fn copy(&self, from: Operand, to: Operand, bytes: usize) -> Result<()> {
        let device = self.device();
        let mut job = CopyJob {
            bytes: bytes as u64,
            addresses: [from.address, to.address],
            strides: [from.strides, to.strides],
        };
        // SAFETY: the caller vouches for the memory, and the job is that kernel's parameter.
        unsafe {
            if from.strides.axes > 0 || to.strides.axes > 0 {
                return self.launch(device.0.kernels.copy, &mut job, bytes);
            }
            device.with(|| call!(cuMemcpyAsync(to.address, from.address, bytes, self.raw)))
        }
    }

    /// # Safety
    /// The device must be able to write these bytes until that has been done.
    pub unsafe fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.device().with(|| unsafe { call!(cuMemsetD8Async(address, 0, bytes, self.raw)) })
    }

    /// Folds `sources`, which are in rank order, into `dest`. It and one source may be strided.
    /// `factors` are for a pre-multiplied sum. With `to_f32`, the sources are half floats, and
    /// `dest` gets twice `bytes` of adjacent f32.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), except that `dest` may be the same bytes as an equally long
    /// source.
    pub unsafe fn fold(
        &self,
        (dtype, op): (DType, Op),
        (sources, dest): (&[Operand], Operand),
        factors: &[f64],
        bytes: usize,
        to_f32: bool,
    ) -> Result<()> {
        let mut strided = (0..).zip(sources).filter(|(_, source)| source.strides.axes > 0);
        let (strided_source, source_strides) =
            strided.next().map_or((u32::MAX, Strides::default()), |it| (it.0, it.1.strides));
        let fits = (1..=MAX_SOURCES).contains(&sources.len()) && strided.next().is_none();
        let CudaKernels { folds, folds_to_f32, .. } = &self.device().0.kernels;
        let kernel = if to_f32 { folds_to_f32 } else { folds }.get(dtype.index());
        let Some(&kernel) = kernel.filter(|_| fits) else {
            return Err(failure("no kernel takes this fold's operands"));
        };
        let mut job = FoldJob {
            bytes: bytes as u64,
            op: op.code().into(),
            source_count: sources.len() as u32,
            strided_source,
            unused: 0,
            source_strides,
            dest_strides: dest.strides,
            sources: std::array::from_fn(|index| sources.get(index).map_or(0, |it| it.address)),
            dest: dest.address,
            factors: std::array::from_fn(|index| factors.get(index).copied().unwrap_or(1.0)),
        };
        // SAFETY: the caller vouches for the memory, and the job is that kernel's parameter.
        unsafe { self.launch(kernel, &mut job, bytes) }
    }

    /// # Safety
    /// `job` must be the kernel's one parameter, and safe to run. The driver copies it.
    unsafe fn launch<J>(&self, kernel: sys::CUfunction, job: &mut J, bytes: usize) -> Result<()> {
        let (device, mut parameters) = (self.device(), [std::ptr::from_mut(job).cast()]);
        let blocks = bytes.div_ceil(THREADS as usize * VECTOR_BYTES);
        let blocks = blocks.clamp(1, device.0.kernels.most_blocks as usize) as u32;
        let (stream, parameters, extra) = (self.raw, parameters.as_mut_ptr(), null_mut());
        // SAFETY: the caller vouches for the job.
        device.with(|| unsafe {
            call!(cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, extra))
        })
    }
}
