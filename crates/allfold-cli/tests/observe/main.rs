//! The flight record, `allfold status` and `allfold trace`, on jobs of real processes.

#[path = "../common/mod.rs"]
mod common;
mod job;

mod record;
mod status;
mod trace;
