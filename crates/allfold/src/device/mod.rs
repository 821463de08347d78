//! CUDA: the driver, streams, memory and kernels. It knows nothing of ranks.
//!
//! Nothing that is queued here ever waits for another process, or for the caller's stream. The
//! engine polls [`Event`]s, and queues only work that can run at once. `docs/cuda-driver.md` lists
//! the driver's rules that this relies on.

mod background;
mod context;
mod driver;
mod gpu_id;
mod launch;
mod memory;
mod pinned;
mod probe;
mod reaper;
mod sharing;
mod stream;
mod symbols;

pub(crate) use background::{Errand, Provision};
pub use context::Device;
pub(crate) use context::StreamRole;
pub(crate) use gpu_id::GpuId;
pub use launch::MAX_AXES;
pub(crate) use launch::{MAX_SOURCES, Operand, Strides};
pub(crate) use memory::Extent;
pub(crate) use pinned::Block;
pub(crate) use reaper::release_after;
pub(crate) use sharing::Ticket;
pub(crate) use stream::{Event, Stream, poll_until};
