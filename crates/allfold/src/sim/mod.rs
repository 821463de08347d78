//! The simulator: runs the code of `allfold_proto` on thousands of ranks, on a virtual clock.
//!
//! [`calls`] tests collectives, [`members`] tests failure detection, and [`survival`] tests
//! consensus. `docs/internals/simulator.md` says what each checks.

mod calls;
mod event_queue;
mod layout;
mod members;
mod seeds;
mod survival;
