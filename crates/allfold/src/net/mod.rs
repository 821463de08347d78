//! How processes on different hosts reach and trust each other. `docs/security.md` has the limits.
//!
//! A [`Gate`] listens and dials. Each handshake that succeeds leaves a [`AuthStream`] at both ends.
//! Nothing here blocks, but for looking up the name of the store's host.

mod auth_stream;
mod control_connection;
mod dial;
mod failure;
mod greeting;
mod handshake;
mod interface;
mod keys;
mod listener;
mod peer_listener;
mod route;
mod settings;
#[cfg(all(test, not(loom)))]
pub(crate) mod tests;
mod tls;

pub(crate) use auth_stream::{AuthStream, unless_blocked};
pub(crate) use control_connection::Line;
pub(crate) use failure::DialFailure;
pub(crate) use interface::{Reach, choose, is_this_host, resolve, store_addresses};
pub(crate) use peer_listener::{Arrival, Gate};
pub(crate) use route::is_own_link_down;
pub(crate) use settings::NetSettings;
