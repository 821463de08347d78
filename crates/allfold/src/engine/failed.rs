//! How a running call says that it cannot go on.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::team::Team;
use crate::buffer::BadRange;
use crate::error::Result;
use crate::stream::describe_panic;

/// The call has failed, and the group has its verdict.
pub(crate) struct Failed;

impl Failed {
    #[cold]
    pub fn rejecting(team: &Team, _: BadRange) -> Self {
        team.reject_peer_data();
        Self
    }

    /// Aborts the group if `step` panics. The call then ends as any failed call does, where
    /// unwinding would leave it running for ever.
    #[inline(always)]
    pub fn on_panic<T>(team: &Team, step: impl FnOnce() -> Result<T, Self>) -> Result<T, Self> {
        catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|panic| {
            team.abort(&describe_panic(&*panic));
            Err(Self)
        })
    }

    /// Aborts the group if something that this rank did on its GPU has failed.
    pub fn unless<T>(team: &Team, on_device: Result<T>) -> Result<T, Self> {
        on_device.map_err(|error| {
            team.abort(&format!("could not go on with its GPU: {error}"));
            Self
        })
    }
}
