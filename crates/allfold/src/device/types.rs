//! The types of this layer that need no driver.

use std::sync::Arc;

use crate::sys::fork::UnsharedFd;

/// The most sources of one fold on a GPU.
pub(crate) const MAX_SOURCES: usize = 64;
/// The most axes of a view on a GPU, once those that can have been merged.
pub const MAX_AXES: usize = 8;

/// Bytes that a kernel reads or writes.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub address: u64,
    pub strides: Strides,
}

/// The layout of an operand. The default is for contiguous bytes. Otherwise they come in runs of
/// `run` bytes, one for each index into the axes. It is part of the kernels' parameters.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Strides {
    /// The logical byte at which the operand begins.
    pub start: u64,
    pub run: u64,
    pub axes: u64,
    pub lens: [u64; MAX_AXES],
    pub strides: [i64; MAX_AXES],
}

/// What each of allfold's own streams is for. All groups share them, since nothing on them waits
/// for long.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StreamRole {
    /// The work of calls. It takes several streams in turn, so that slices overlap.
    Calls,
    /// Whatever is not part of a call.
    Spare,
}

/// What another process needs in order to map the memory.
#[derive(Clone)]
pub(crate) struct SharingHandle {
    /// A forked child that kept it would keep the memory too.
    pub fd: Arc<UnsharedFd>,
    pub bytes: usize,
}
