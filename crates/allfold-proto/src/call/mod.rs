//! Checks a collective call: first one rank's arguments, then that all ranks made the same call.
//!
//! [`Call::check`] validates the arguments and produces a [`Signature`]. The ranks exchange their
//! signatures, and [`compare`] lists who called what if they differ.
//!
//! A *block* is the part of a buffer that is for one peer, or comes from one. Blocks are *uneven*
//! if their lengths differ, as in `MPI_Alltoallv`.

pub mod balance;
pub mod check;
pub mod matching;
mod name;
mod shape;
mod shard;
pub mod signature;

pub use balance::{Summarised, Summary, blocks_agree};
pub use check::{Call, Checked, InvalidCall};
pub use matching::{Posted, Side, compare};
pub use name::{CallName, Collective, Variant};
pub use shape::PackedShape;
pub use shard::shard;
pub use signature::{Signature, describe_payload, name_ranks};
