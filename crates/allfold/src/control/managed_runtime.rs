//! A group's runtime, paired with the state that the control plane keeps for that group.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use super::session::Session;
use crate::runtime::GroupRuntime;

/// A group's runtime and its consensus session. The public `Group` and the registry share it.
///
/// The runtime is held inline, so a call reaches it without following another pointer.
pub(crate) struct ManagedRuntime {
    runtime: GroupRuntime,
    /// Set once, under the group table's lock: when a re-formed group is registered, or else when
    /// the group first needs a session.
    pub session: OnceLock<Arc<Session>>,
}

impl ManagedRuntime {
    pub(super) fn new(runtime: GroupRuntime) -> Arc<Self> {
        Arc::new(Self { runtime, session: OnceLock::new() })
    }
}

impl Deref for ManagedRuntime {
    type Target = GroupRuntime;

    #[inline]
    fn deref(&self) -> &GroupRuntime {
        &self.runtime
    }
}
