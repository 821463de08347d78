//! A collective across hosts, through pipes.

pub(super) mod census;
mod muster;
pub(super) mod pager;
mod port;
pub(super) mod run;
mod traced_port;
