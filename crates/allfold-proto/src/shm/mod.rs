//! Plans a collective on one host: which bytes move through shared memory, and when.
//!
//! A rank's input holds a *block* for each rank that needs some of it. A reduction is cut into
//! *shards*, one for each rank to fold, which are blocks too. Blocks are cut into *pieces* of one
//! length, and the k-th pieces of all blocks are *slice* k. A rank copies a slice into a *slot* of
//! shared memory, where its peers read it.
//!
//! A [`Pipeline`] says which stage of which slice a rank can run next, and a [`Plan`] says which
//! bytes that stage moves.
//!
//! In a small group, every rank reads every peer's signature. A large one compares them through a
//! tree of [`Node`]s.

mod pipeline;
mod steps;
mod swaps;
mod tree;
pub mod tuning;

pub use pipeline::{Next, Peers, Pipeline, SliceStage};
pub use steps::{Block, Piece, Plan, Returns, Slots, Step};
pub use swaps::{Swap, SwapRound};
pub use tree::Node;
