//! Collective communication.

mod element;
mod reduce;

pub use element::{DType, Element, Opaque};
pub use reduce::Op;
