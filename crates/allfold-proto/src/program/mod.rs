//! Collectives in a group that spans hosts.
//!
//! A [`Schedule`] cuts a call into slices, and writes a [`Program`] for each: the messages and
//! folds of one rank. A [`Flow`] runs a few programs side by side, over a [`Port`].
//!
//! Slice 0 is the *roll call*. Its route depends on membership alone, so ranks that made different
//! calls still meet on it, and it ends only where all calls are the same. A small call rides on it.

mod direct;
mod flow;
mod host_map;
mod on_device;
mod pages;
mod program;
mod residency;
mod schedule;
mod tree;
mod tuning;

pub use flow::{Chunk, Differs, Flow, Port};
pub use host_map::HostMap;
pub use program::{Area, Batch, Compute, Mix, Place, Way};
pub use schedule::Schedule;
pub use tuning::Terms;
