//! Queues a group's calls, runs them in order, and lets threads wait for them.
//!
//! A [`GroupRuntime`] has two operation queues: one for collectives, and one for sends and
//! receives. A queue has no thread of its own. A thread that waits for a call runs the queue, and
//! the endpoint's progress thread does so when no thread waits.

mod collectives;
pub(crate) mod group;
pub(crate) mod op_queue;
mod shutdown;
mod transfers;

pub(crate) use collectives::take_lazy_timeout;
pub use collectives::with_lazy_timeout;
pub(crate) use group::GroupRuntime;
pub(crate) use transfers::BlockingTransfer;
