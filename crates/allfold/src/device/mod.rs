//! Wraps the CUDA driver: devices, streams, memory and kernel launches. It knows nothing of ranks.
//!
//! No work that is queued here ever waits for another process, or for the caller's stream. The
//! layers above poll [`CudaEvent`]s, and queue only work that can run at once.
//! `docs/internals/cuda-driver.md` lists the driver's rules that this relies on.
//!
//! Without the feature `cuda`, `disabled.rs` takes the place of this file. What the layers above
//! use must be declared there too.

mod background;
mod context;
mod driver;
mod gpu_id;
mod kernels;
mod launch;
mod memory;
mod pinned;
mod poll;
mod probe;
mod reaper;
mod sharing;
mod stream;
mod symbols;
mod topology;
mod types;

pub(crate) use background::{BackgroundAllocation, CachedAllocation};
pub use context::Device;
pub(crate) use gpu_id::GpuId;
pub(crate) use memory::Extent;
pub(crate) use pinned::PinnedBlock;
pub(crate) use poll::poll_until;
pub(crate) use reaper::release_after;
pub(crate) use stream::{CudaEvent, CudaStream};
pub use types::MAX_AXES;
pub(crate) use types::{MAX_SOURCES, Operand, SharingHandle, StreamRole, Strides};
