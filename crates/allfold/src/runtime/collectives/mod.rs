//! Runs a group's collectives in the order of their sequence numbers.
//!
//! On one host they run one at a time. Across hosts two run at a time, because the network would
//! otherwise be idle between them.

mod blocking;
mod pending;
mod queued;
mod runner;
#[cfg(test)]
mod tests;

pub(crate) use blocking::take_lazy_timeout;
pub use blocking::with_lazy_timeout;
pub(crate) use pending::Collectives;
