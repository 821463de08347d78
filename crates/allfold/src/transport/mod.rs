//! Moves bytes and signals between members. It knows no collectives.
//!
//! On one host, data goes through shared memory. A Unix socket between each pair carries what is
//! rare: the descriptors of that memory, verdicts and farewells. Between hosts, data goes over a
//! *wire*, and the rest over a *line*, which is a TCP connection of its own.

mod device_pool;
mod message;
mod outbox;
mod peer;
mod pipe;
mod shm;
mod socket_queue;
mod tcp;

pub(crate) use device_pool::{DevicePool, PeerDevicePool};
pub(crate) use message::{Dispatch, FirstMessage, Message, Note, Notice, PROTOCOL, Purpose};
pub(crate) use outbox::Outbox;
pub(crate) use peer::{Offer, Peer, Whereabouts};
pub(crate) use pipe::{Pipe, Rings};
pub(crate) use shm::flag::{Listener, Notifier};
pub(crate) use shm::mailbox::{Cell, Channel, Mailbox, Track};
pub(crate) use shm::ring::Frame;
pub(crate) use tcp::{ChannelId, DataConnection, Reactor, Waker, WireStatus};
