//! Runs the shipped plans and membership code on thousands of simulated ranks.
//!
//! `docs/simulator.md` says what is checked, and what the model of time assumes.

mod agenda;
mod calls;
mod layout;
mod members;
mod seeds;
