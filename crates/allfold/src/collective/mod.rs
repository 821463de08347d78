//! Runs one collective: `shm` on one host, and `program` across hosts.

pub(crate) mod program;
pub(crate) mod shm;
