//! Runs a collective as the programs that `allfold_proto::program` writes. That is how a group that
//! spans hosts runs every call, and how any group runs a call on a GPU.
//!
//! `run` is the [`Algorithm`](super::Algorithm). It first has the ranks of a host `negotiate`
//! whether to lend each other memory. The `interpreter` then runs each slice's program, on a
//! transport for each peer and an executor for each slice, with the memory that `bindings` finds.
//! The `cache` saves it from writing the programs of short calls anew.

mod bindings;
mod cache;
#[allow(missing_docs, reason = "it is public only for the simulator")]
pub(crate) mod interpreter;
mod negotiation;
pub(crate) mod run;
