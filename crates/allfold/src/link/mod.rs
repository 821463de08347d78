//! Moves bytes and signals between the members of one host. It knows no collectives.
//!
//! Data goes through shared memory. A Unix socket between each pair carries what is rare: the
//! descriptors of that memory, verdicts and farewells.

mod flag;
mod mailbox;
mod message;
#[cfg(all(test, loom))]
mod models;
mod peer;
mod pool;
mod ring;

pub(crate) use flag::{Bell, Listener};
pub(crate) use mailbox::{Cell, Channel, Mailbox};
pub(crate) use message::{Hello, Message, Notice, PROTOCOL};
pub(crate) use peer::{Offer, Peer};
pub(crate) use pool::{Lease, Pool};
pub(crate) use ring::{Body, Frame, Reader, Ring, Writer};
