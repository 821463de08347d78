//! What the simulator runs, and the interfaces that it implements. **Unstable.**

pub use crate::collective::program::interpreter::{
    Bindings, Direction, Interpreter, Resources, Trace,
};
pub use crate::executor::{Batch, CpuExecutor, Executor, Fault};
pub use crate::memory::pool::StagingLease;
pub use crate::memory::span::{BadRange, Span};
pub use crate::transport::{Operation, Polled, Tag, Transport, Waker};
