//! The shared memory through which the ranks of one host exchange data and signals.

pub(crate) mod copy_trial;
pub(super) mod flag;
pub(crate) mod mailbox;
#[cfg(all(test, loom))]
mod models;
pub(crate) mod ring;
pub(crate) mod transport;
