//! [`Failed`], the error with which a running call stops once its group has a verdict.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::GroupState;
use crate::error::Result;
use crate::memory::BadRange;
use crate::stream::describe_panic;

/// The call has failed, and the group has its verdict.
pub(crate) struct Failed;

impl Failed {
    /// Aborts the group because a peer has given lengths or offsets that are out of range.
    #[cold]
    pub fn bad_peer_data(group: &GroupState, _: BadRange) -> Self {
        group.reject_peer_data();
        Self
    }

    /// Aborts the group if `step` panics. The call then ends as any failed call does, where
    /// unwinding would leave it running for ever.
    #[inline(always)]
    pub fn on_panic<T>(
        group: &GroupState,
        step: impl FnOnce() -> Result<T, Self>,
    ) -> Result<T, Self> {
        catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|panic| {
            group.abort(&describe_panic(&*panic));
            Err(Self)
        })
    }

    /// Aborts the group if something that this rank did on its GPU has failed.
    pub fn or_abort<T>(group: &GroupState, on_device: Result<T>) -> Result<T, Self> {
        on_device.map_err(|error| {
            group.abort(&format!("could not go on with its GPU: {error}"));
            Self
        })
    }
}
