//! Point-to-point messages: matches a group's sends with its receives, and moves their data.
//!
//! A small message is *eager*: it travels in one frame, and the sender is done. Any other message
//! is *offered*, is *accepted* once a receive matches it, and is then sent in chunks. This is what
//! MPI calls the rendezvous protocol.
//!
//! Nothing here waits for long. The runtime locks the [`TransferTable`] and calls
//! [`TransferTable::pass`], which does a bounded amount of work on every unfinished [`Transfer`].

mod device_staging;
mod envelope;
mod frames;
mod owner;
mod peer_state;
mod quick;
mod table;
mod transfer;

pub(crate) use envelope::{Direction, Envelope};
pub(crate) use owner::Owner;
pub(crate) use peer_state::PeerState;
pub(crate) use table::TransferTable;
pub(crate) use transfer::{Transfer, TransferState};
