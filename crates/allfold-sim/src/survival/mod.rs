//! Runs every member's `Consensus` through many epochs of kills, freezes, partitions and joins.
//!
//! The messages and the decisions come from the real code. The collectives between two decisions
//! are a model: one may end on any member once all have entered it, whatever has happened to them
//! since.

mod faults;
mod healed_cut;
mod history;
mod outages;
mod proofs;
mod tests;
mod world;
