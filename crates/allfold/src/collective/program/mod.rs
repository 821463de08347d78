//! A collective across hosts, through pipes.

pub(crate) mod cuda_executor;
mod peer_access;
mod port;
pub(crate) mod run;
mod traced_port;
