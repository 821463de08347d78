//! Every member's `Consensus`, through epoch after epoch of kills, freezes, partitions and joins.
//!
//! The letters and the decisions are the shipped code's. The calls between them are a model: a
//! collective may end on any member once all have entered it, whatever has happened to them since.

mod faults;
mod healed_cut;
mod history;
mod outages;
mod proofs;
mod tests;
mod world;
