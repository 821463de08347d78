//! What a group remembers about its failure: the verdict, the members that have left, and the
//! memory that failed calls cannot release yet.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allfold_proto::membership::{Departure, Epoch, Verdict};

use crate::error::Error;
use crate::sync::{AtomicBool, AtomicU64, Mutex};
use crate::transport::TrafficClass;

pub(crate) struct ErrorState {
    pub(super) timeout: Mutex<Duration>,
    /// The first collective that cannot succeed. Earlier ones have all that they need.
    pub(super) failed_from: AtomicU64,
    pub(super) verdict: OnceLock<Verdict>,
    /// The error that the first failed call returned. All later calls return it too.
    pub(super) error: OnceLock<Error>,
    /// Set once any member has gone or fallen silent, which may or may not fail a call.
    pub(super) has_absent_member: AtomicBool,
    /// By rank: how the member has left the group, if it has.
    pub(super) left: Vec<OnceLock<Departure>>,
    /// Set once a consensus decision has ended this epoch. It holds the epoch in which this rank
    /// continues, or `None` if there is none.
    pub(super) next_epoch: OnceLock<Option<Epoch>>,
    /// Memory that a failed call had lent to peers which have not yet stopped.
    pub(super) quarantined: Mutex<Vec<Quarantined>>,
    /// A clone lives as long as the GPU is still working for a call that has failed.
    pub(super) pending_device_work: Arc<()>,
}

/// Memory that is kept until nobody can touch it. See `GroupState::quarantine`.
pub(super) struct Quarantined {
    pub class: TrafficClass,
    pub _memory: Box<dyn Any + Send>,
}

impl ErrorState {
    pub fn new(size: usize, timeout: Duration) -> Self {
        Self {
            timeout: Mutex::new(timeout),
            failed_from: AtomicU64::new(u64::MAX),
            verdict: OnceLock::new(),
            error: OnceLock::new(),
            has_absent_member: AtomicBool::new(false),
            left: (0..size).map(|_| OnceLock::new()).collect(),
            next_epoch: OnceLock::new(),
            quarantined: Mutex::default(),
            pending_device_work: Arc::default(),
        }
    }
}

impl Drop for ErrorState {
    /// Leaks what is still in quarantine, since a frozen peer may wake up and write to it.
    fn drop(&mut self) {
        self.quarantined.lock().drain(..).for_each(std::mem::forget);
    }
}
