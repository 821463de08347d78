//! Runs a collective on the CPUs of one host, through shared memory.
//!
//! Each rank *posts* the call's signature in a cell of its mailbox, with a *route* that says where
//! peers find its input. Once all signatures match, the data moves slice by slice in three stages.
//! A rank *publishes* its input to slots, *serves* by reducing or copying what the ranks have
//! published, and *collects* the results that peers have written back for it.
//!
//! `run` has that state machine, `steps` moves the bytes, and `quick` is a short cut for small
//! calls. In a large group, `tree` spares each rank from reading every other's cell.

pub(crate) mod cells;
pub(crate) mod quick;
pub(crate) mod route;
pub(crate) mod run;
mod steps;
mod tree;
