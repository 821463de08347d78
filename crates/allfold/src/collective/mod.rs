//! Runs one collective on one rank. Each folder has one [`Algorithm`]: `shm` is tuned for the CPUs
//! of one host, and `program` runs every other call. On one host, `one_host` chooses between them.
//!
//! The schedules come from `allfold_proto`, which does no I/O. This layer applies them to real
//! memory, connections and GPUs. Nothing here blocks: the runtime polls a call until it ends.

mod algorithm;
pub(crate) mod export;
pub(crate) mod one_host;
pub(crate) mod program;
pub(crate) mod shm;

pub(crate) use algorithm::{Algorithm, CallContext};
