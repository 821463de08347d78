//! Plans for a collective on one host: which bytes move through shared memory, and when.
//!
//! A rank's input holds a *block* for each rank that needs some of it. A reduction that everyone
//! gets is cut into *shards*, which are blocks too. Blocks are cut into *pieces* of one length,
//! and the k-th pieces of all blocks are *slice* k. A slice waits for its readers in a *slot*.

mod pipeline;
mod steps;
mod swaps;
pub mod tuning;

pub use pipeline::{Next, Peers, Pipeline, Stage};
pub use steps::{Block, Piece, Plan, Returns, Slots, Step};
pub use swaps::{Round, Swap};
