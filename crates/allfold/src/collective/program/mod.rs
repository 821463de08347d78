//! Runs a collective whose group spans hosts.
//!
//! `allfold_proto::program` turns the call into sends, receives and reductions for each slice.
//! `run` polls that program, and `port` carries out its operations. Messages go through pipes,
//! which are shared-memory rings within a host and data connections between hosts.

mod cuda_executor;
mod fault;
mod peer_access;
mod port;
pub(crate) mod run;
mod traced_port;
