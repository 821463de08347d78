//! Runs the shipped plans and membership code on thousands of simulated ranks.
//!
//! `docs/simulator.md` says what is checked.

mod agenda;
mod calls;
mod case;
mod layout;
mod members;
mod seeds;
mod survival;

/// What each rank has by default.
const STAGING_BYTES: usize = 8 << 20;
