//! Plans a collective as sends, receives, copies and folds. That is how a group that spans hosts
//! runs every call, and how any group runs a call on a GPU.
//!
//! A [`Schedule`] cuts a call into slices. For each slice it writes a [`Program`], which lists what
//! one rank does.
//!
//! Slice 0 is the *signature exchange*, which completes only if all ranks made the same call. Its
//! route depends only on the membership, so ranks that made different calls still reach each other
//! and notice. The data of a small call travels in this slice.

mod direct;
mod extent;
mod host_map;
mod instructions;
mod schedule;
mod tree;
mod tuning;
mod writer;

pub use extent::{Area, Extent};
pub use host_map::HostMap;
pub use instructions::{FoldMode, Job, Loan, Message, Program, Round};
pub use schedule::{ReuseKey, Schedule};
pub use tuning::Slicing;
