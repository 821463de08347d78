//! The public API. It checks arguments, borrows buffers, and hands each call to the runtime.
//!
//! [`Group`]'s methods are spread over these files by topic: `builder` forms a group, `blocking`
//! and `queue` make calls, and `survival` and `growth` change its members. Every collective
//! is checked in `request`.

#[cfg(feature = "unstable")]
#[doc(hidden)]
pub mod bindings;
mod blocking;
mod builder;
pub mod cuda;
#[cfg(feature = "unstable")]
#[doc(hidden)]
pub mod doctor;
mod group;
mod growth;
mod launcher;
mod link;
#[cfg(feature = "unstable")]
#[doc(hidden)]
pub mod observe;
pub(crate) mod op;
#[cfg(feature = "unstable")]
#[doc(hidden)]
pub mod options;
mod queue;
mod reform_state;
mod request;
#[cfg(feature = "unstable")]
#[doc(hidden)]
pub mod simulation;
mod split;
mod survival;
#[cfg(all(test, not(loom)))]
mod tests;
mod untyped;

pub use builder::Builder;
pub use group::{Group, Source};
pub use link::{Link, LinkKind};
pub use queue::Queue;
pub use split::Split;
pub use survival::Process;
