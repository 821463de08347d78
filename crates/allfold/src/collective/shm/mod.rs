//! A collective on one host, through the ranks' mailboxes.

pub(crate) mod cells;
pub(crate) mod cpu_executor;
pub(crate) mod cuda_executor;
mod executor;
pub(crate) mod export;
pub(crate) mod quick;
pub(crate) mod route;
pub(crate) mod run;
