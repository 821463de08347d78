//! What a call means, and which bytes move when. Pure: no I/O, no clock.
//!
//! A rank's input holds a *block* for each rank that needs some of it. A reduction that everyone
//! gets is cut into *shards*, which are blocks too. Blocks are cut into *pieces* of one length,
//! and the k-th pieces of all blocks are *slice* k. A slice waits for its readers in a *slot*.

mod balance;
mod call;
pub(crate) mod hosts;
mod matching;
mod pipeline;
mod shape;
mod signature;
mod steps;
mod swaps;
pub(crate) mod tuning;

pub(crate) use balance::{Summarised, Summary, blocks_agree};
pub use call::Split;
pub(crate) use call::{Call, Checked};
pub(crate) use matching::{Posted, Side, compare};
pub(crate) use pipeline::{Next, Peers, Pipeline, Stage};
pub(crate) use shape::Shape;
pub use signature::Collective;
pub(crate) use signature::{Signature, describe_payload, name_ranks};
pub(crate) use steps::{Block, Piece, Plan, Returns, Slots, Step};
pub(crate) use swaps::{Round, Swap};
