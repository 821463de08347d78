//! Moves bytes and signals between members. It knows no collectives.
//!
//! On one host, data goes through shared memory. A Unix socket between each pair carries what is
//! rare: the descriptors of that memory, verdicts and farewells. Between hosts, data goes over a
//! *wire*, and the rest over a *line*, which is a TCP connection of its own.

mod depot;
mod flag;
mod mailbox;
mod message;
#[cfg(all(test, loom))]
mod models;
mod outbox;
mod peer;
mod pipe;
mod pool;
mod ring;
mod socket_queue;
mod wire;

pub(crate) use depot::{Depot, PeerDepot};
pub(crate) use flag::{Bell, Listener};
pub(crate) use mailbox::{Cell, Channel, Mailbox, Track};
pub(crate) use message::{Dispatch, FirstMessage, Message, Note, Notice, PROTOCOL, Purpose};
pub(crate) use outbox::Outbox;
pub(crate) use peer::{Offer, Peer, Whereabouts};
pub(crate) use pipe::{Pipe, Rings};
pub(crate) use pool::{Lease, Pool};
pub(crate) use ring::Frame;
pub(crate) use wire::{Antenna, ChannelId, Waker, Wire, WireStatus};
