//! Runs one collective on one rank. Each folder has one [`Algorithm`]: `shm` for ranks that all
//! share a host, and `program` for a group that spans hosts. The runtime's `runner` chooses.
//!
//! The schedules come from `allfold_proto`, which does no I/O. This layer applies them to real
//! memory, connections and GPUs. Nothing here blocks: the runtime polls a call until it ends.

mod algorithm;
pub(crate) mod program;
pub(crate) mod shm;

pub(crate) use algorithm::{Algorithm, CallContext};
