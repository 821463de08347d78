//! Runs plans over links. `docs/architecture.md` says which thread does what.
//!
//! An [`Endpoint`] owns the threads and connections. A [`Team`] is one group's membership and
//! fate, and its two [`Lane`]s hold the collectives and the transfers that have not ended.

mod carrier;
mod cells;
mod census;
mod collectives;
mod crane;
mod deadlines;
mod desk;
mod directory;
mod endpoint;
mod export;
mod failed;
mod far_port;
mod far_run;
mod form;
mod group;
mod hold;
mod home;
mod identity;
mod lane;
mod mover;
mod news;
mod operator;
mod owner;
mod pager;
mod progress;
mod quick;
mod reform;
mod route;
mod run;
mod runner;
mod session;
mod sessions;
mod shutdown;
mod spread;
mod switchboard;
mod task;
mod team;
mod traced_port;
mod transfer;
mod transfers;
mod watch;

pub use endpoint::Endpoint;
pub(crate) use export::alloc;
pub(crate) use form::Charter;
pub(crate) use group::Engine;
pub(crate) use mover::Operands;
pub(crate) use reform::Succession;
pub(crate) use session::{Growth, Session};
pub(crate) use task::Task;
pub(crate) use transfer::{Direction, Envelope};
