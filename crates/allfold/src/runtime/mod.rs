//! Queues a group's calls, runs them in order, and lets threads wait for them.

mod collectives;
pub(crate) mod group;
pub(crate) mod op_queue;
mod shutdown;

pub(crate) use group::GroupRuntime;
