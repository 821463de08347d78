//! Runs copies and folds, on the CPU or on a GPU. It knows no ranks.
//!
//! An [`Executor`] runs one [`Batch`] of jobs at a time, and owns the scratch memory through which
//! their bytes reach a transport. Whoever wants several batches under way has several executors.

mod cpu;
mod cuda;
#[allow(missing_docs, reason = "it is public only for the simulator")]
mod interface;

pub use cpu::CpuExecutor;
pub(crate) use cuda::CudaExecutor;
pub use interface::{Batch, Executor, Fault};
