//! Point-to-point messages: matches a group's sends with its receives, and moves their data.
//!
//! A small message is *eager*: it is sent at once, and waits at the receiver if it has to. Any other
//! is announced by a *request to send*, and moves once a receive has matched that and answered.
//! This is what MPI calls the rendezvous protocol. `protocol` lists the steps of both.
//!
//! Nothing here waits. The runtime locks the [`TransferTable`] and calls [`TransferTable::pass`],
//! which does a bounded amount of work for each peer. Other threads see only [`OpenCalls`].

mod device_staging;
mod envelope;
mod held;
mod matching;
mod open_calls;
mod peer_state;
mod protocol;
mod quick;
mod status;
mod stored;
mod table;
mod transfer;
mod unexpected;
mod waiting;

pub(crate) use envelope::{Direction, Envelope, Probe, Selector};
pub(crate) use open_calls::{Awaits, OpenCalls};
pub use status::Status;
pub(crate) use table::TransferTable;
pub(crate) use transfer::Owner;
