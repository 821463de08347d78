//! Plans and runs a collective in a group that spans hosts.
//!
//! A [`Schedule`] cuts a call into slices. For each slice it writes a *program*: the sends,
//! receives and folds of one rank. An [`Interpreter`] runs the programs of a few slices at a time,
//! and leaves all I/O and arithmetic to a [`Port`].
//!
//! Slice 0 is the *signature exchange*, which completes only if all ranks made the same call. Its
//! route depends only on the membership, so ranks that made different calls still reach each other
//! and notice. The data of a small call travels in this slice.

mod direct;
mod host_map;
mod instructions;
mod interpreter;
mod mirrors;
mod on_device;
mod residency;
mod schedule;
mod tree;
mod tuning;

pub use host_map::HostMap;
pub use instructions::{Area, Batch, CallsDiffer, Compute, Extent, FoldMode, PipeDirection};
pub use interpreter::{Chunk, Interpreter, Port};
pub use schedule::Schedule;
pub use tuning::Slicing;
