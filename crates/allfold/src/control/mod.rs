//! Forms groups, watches their members, reaches verdicts, and re-forms groups.

pub(crate) mod bootstrap;
mod endpoint;
pub(crate) mod forming;
mod registry;
mod watch;

pub use endpoint::Endpoint;
