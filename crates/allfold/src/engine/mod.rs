//! Runs plans over links. `docs/architecture.md` says which thread does what.
//!
//! An [`Endpoint`] owns the threads and connections. A [`Team`] is one group's membership and
//! fate, and its two [`Lane`]s hold the collectives and the transfers that have not ended.

mod collectives;
mod endpoint;
mod failed;
mod far;
mod forming;
mod group;
mod lane;
mod near;
mod task;
mod team;
mod transfers;
mod watch;

pub use endpoint::Endpoint;
pub(crate) use forming::form::Charter;
pub(crate) use forming::reform::Succession;
pub(crate) use forming::session::{Growth, Session};
pub(crate) use group::Engine;
pub(crate) use near::export::alloc;
pub(crate) use near::mover::Operands;
pub(crate) use task::Task;
pub(crate) use transfers::transfer::{Direction, Envelope};
