//! Runs one collective on one rank. `shm` does so when all ranks share a host, and `program` when
//! the group spans hosts.
//!
//! The schedules come from `allfold_proto`, which does no I/O. This layer applies them to real
//! memory, connections and GPUs. Nothing here blocks: the runtime polls a call until it ends.

pub(crate) mod program;
pub(crate) mod shm;
