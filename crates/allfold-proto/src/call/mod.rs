//! What a collective call means, and whether the ranks made the same one.

pub mod balance;
pub mod check;
pub mod matching;
mod shape;
pub mod signature;

pub use balance::{Summarised, Summary, blocks_agree};
pub use check::{Call, Checked, InvalidCall};
pub use matching::{Posted, Side, compare};
pub use shape::Shape;
pub use signature::{Collective, Signature, describe_payload, name_ranks};
