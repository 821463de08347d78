//! Hands out an endpoint's staging memory to the calls of all its groups.

use std::sync::Arc;

use crate::sync::{AtomicU64, Ordering};

const PAGE: usize = 4096;
const UNITS: usize = 64;

/// Allocates from an endpoint's shared-memory segment, after its first page. It deals only in
/// offsets, and never touches the memory.
pub(crate) struct StagingPool {
    unit_bytes: usize,
    /// A bit for each unit that is leased.
    taken: AtomicU64,
}

/// Adjacent units of the pool, which return to it when this is dropped.
pub struct StagingLease {
    pool: Arc<StagingPool>,
    units: u64,
}

impl StagingPool {
    /// The size of a segment that stays within `budget`, and still has its first page.
    pub fn segment_bytes(budget: usize) -> usize {
        budget.max(PAGE)
    }

    pub fn new(segment_bytes: usize) -> Arc<Self> {
        let unit_bytes = (segment_bytes - PAGE) / UNITS / 128 * 128;
        let taken = AtomicU64::new(0);
        Arc::new(Self { unit_bytes, taken })
    }

    /// Up to `want` bytes and at least `least`, but no more than half the pool, which leaves some
    /// for other groups. It never waits: every call can do without.
    pub fn lease(self: &Arc<Self>, want: usize, least: usize) -> Option<StagingLease> {
        let mut count = want.div_ceil(self.unit_bytes.max(1)).min(UNITS / 2);
        while count > 0 && count * self.unit_bytes >= least {
            let mut units = 0;
            let claim = |taken: u64| {
                let mut runs = (0..=UNITS - count).map(|first| ((1 << count) - 1) << first);
                units = runs.find(|run| run & taken == 0)?;
                Some(taken | units)
            };
            if self.taken.fetch_update(Ordering::Acquire, Ordering::Relaxed, claim).is_ok() {
                let pool = Arc::clone(self);
                return Some(StagingLease { pool, units });
            }
            count /= 2;
        }
        None
    }
}

impl StagingLease {
    /// Where it starts in the endpoint's segment.
    pub fn offset(&self) -> usize {
        PAGE + self.units.trailing_zeros() as usize * self.pool.unit_bytes
    }

    pub fn bytes(&self) -> usize {
        self.units.count_ones() as usize * self.pool.unit_bytes
    }
}

impl Drop for StagingLease {
    fn drop(&mut self) {
        self.pool.taken.fetch_and(!self.units, Ordering::Release);
    }
}
