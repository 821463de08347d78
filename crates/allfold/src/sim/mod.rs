//! Runs the shipped plans and membership code on thousands of simulated ranks.
//!
//! `docs/simulator.md` says what is checked, and what the model of time assumes.

mod agenda;
mod calls;
mod case;
mod layout;
mod members;
mod model;
mod seeds;
mod survival;
mod traffic;

/// What each rank has by default.
const STAGING_BYTES: usize = 8 << 20;
