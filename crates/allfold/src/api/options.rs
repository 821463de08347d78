//! What the `allfold` command's options share with the library. **Unstable.**

pub use crate::settings::parse_bytes;

/// The most ranks that a group can have.
pub const MAX_RANKS: usize = allfold_proto::shm::tuning::MAX_RANKS;
