//! allfold's protocols, as pure code: no I/O, no clock and no `unsafe`.
//!
//! This crate is internal to allfold, and any release may change all of it.

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "items are public only so that allfold can use them")]

pub mod call;
pub mod consensus;
pub mod membership;
pub mod program;
pub mod shm;
