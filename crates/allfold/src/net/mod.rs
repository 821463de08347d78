//! How processes on different hosts reach and trust each other. `docs/security.md` has the limits.
//!
//! A [`Gate`] listens and dials. Each handshake that succeeds leaves a [`Conduit`] at both ends.
//! Nothing here blocks, but for looking up the name of the store's host.

mod conduit;
mod contact;
mod dial;
mod failure;
mod gate;
mod greeting;
mod handshake;
mod interface;
mod keys;
mod line;
mod listener;
mod route;
mod settings;
#[cfg(all(test, not(loom)))]
pub(crate) mod tests;
mod tls;

pub(crate) use conduit::{Conduit, unless_blocked};
pub(crate) use contact::Contact;
pub(crate) use failure::DialFailure;
pub(crate) use gate::{Arrival, Gate};
pub(crate) use interface::{Reach, choose, is_this_host, resolve, store_addresses};
pub(crate) use keys::PublicKey;
pub(crate) use line::Line;
pub(crate) use route::is_own_link_down;
pub(crate) use settings::NetSettings;
