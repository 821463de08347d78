//! The simulator: runs allfold's protocols on thousands of ranks, on a virtual clock.
//!
//! [`calls`] tests collectives, [`members`] tests failure detection, and [`survival`] tests
//! consensus. `docs/internals/simulator.md` says what each checks.

#![cfg(test)]

mod calls;
mod event_queue;
mod layout;
mod members;
mod seeds;
mod survival;
