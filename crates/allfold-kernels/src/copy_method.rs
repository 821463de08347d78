//! The ways to copy long ranges between cores, and the one that this process uses.
//!
//! Which is fastest depends on the CPU, and on whether the two cores share a cache. So the `allfold`
//! crate times them between two ranks, and then selects one. All give the same bytes, and the two
//! ends of a slot may use different ones.

use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyMethod {
    /// Vector moves, in which a slot's reader also writes to each cache line. That is two to three
    /// times faster between the dies of AMD's Zen 2 to 4: see [`trade`](crate::trade()).
    HandBack,
    /// Vector moves alone.
    Vectors,
    /// `rep movsb` on x86-64, which can write whole cache lines without fetching them. Elsewhere it
    /// is the C library's `memcpy`.
    Strings,
}

static SELECTED: AtomicUsize = AtomicUsize::new(CopyMethod::HandBack as usize);

impl CopyMethod {
    pub const ALL: [Self; 3] = [Self::HandBack, Self::Vectors, Self::Strings];

    /// The method that this process's copies use.
    #[inline]
    pub fn selected() -> Self {
        Self::ALL[SELECTED.load(Ordering::Relaxed)]
    }

    /// Makes this the method of all later copies. Other threads may be copying meanwhile.
    pub fn select(self) {
        SELECTED.store(self as usize, Ordering::Relaxed);
    }
}
