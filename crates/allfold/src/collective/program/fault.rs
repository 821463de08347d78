//! The reasons for which a step of a collective across hosts can fail.

use allfold_proto::program::CallsDiffer;

use crate::error::Error;
use crate::memory::BadRange;

pub(crate) enum Fault {
    /// A peer's message does not fit this rank's call.
    CallsDiffer,
    /// A length or an offset is out of range.
    BadRange,
    /// A CUDA operation has failed.
    Device(Error),
}

impl From<CallsDiffer> for Fault {
    fn from(_: CallsDiffer) -> Self {
        Self::CallsDiffer
    }
}

impl From<BadRange> for Fault {
    fn from(_: BadRange) -> Self {
        Self::BadRange
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Device(error)
    }
}
