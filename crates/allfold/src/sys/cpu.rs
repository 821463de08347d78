//! Which cores a process may use, and hints to their caches.

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// A bit for each core.
    allowed: [u64; CpuSet::MAX_CPU / 64],
    /// The cgroup's quota in whole cores, where it is tighter than `allowed`.
    quota: Option<usize>,
}

impl Cores {
    pub fn of_this_thread() -> Self {
        let set = sched_getaffinity(None).unwrap_or_default();
        let usable = std::thread::available_parallelism().ok().map(usize::from);
        let quota = usable.filter(|&usable| usable < set.count() as usize);
        Self::new((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)), quota)
    }

    fn new(cores: impl Iterator<Item = usize>, quota: Option<usize>) -> Self {
        let mut allowed = [0; CpuSet::MAX_CPU / 64];
        cores.for_each(|core| allowed[core / 64] |= 1 << (core % 64));
        Self { allowed, quota }
    }

    /// How many the affinity mask allows, and the quota if that is fewer.
    pub fn counts(&self) -> (usize, Option<usize>) {
        (self.allowed.iter().map(|word| word.count_ones() as usize).sum(), self.quota)
    }

    /// Whether these ranks outnumber the cores that they may use between them.
    pub fn are_crowded(ranks: &[&Cores]) -> bool {
        let union = |word: usize| ranks.iter().fold(0, |all, cores| all | cores.allowed[word]);
        let allowed = (0..CpuSet::MAX_CPU / 64).map(|word| union(word).count_ones() as usize).sum();
        ranks.len() > ranks.iter().filter_map(|cores| cores.quota).fold(allowed, usize::min)
    }
}

/// The size of a core's second-level cache, or a common one if Linux doesn't list it.
pub(crate) fn cache_bytes() -> usize {
    let text = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok();
    text.and_then(|text| text.trim().strip_suffix('K')?.parse().ok()).unwrap_or(512) << 10
}

/// A hint to fetch the cache line at `address`.
#[inline]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch changes nothing and cannot fault, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

/// A hint to fetch the cache line at `address` and take it from other cores.
#[inline]
pub(crate) fn prefetch_for_writing(address: *const u8) {
    // SAFETY: a prefetch changes nothing and cannot fault, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    use super::Cores;

    #[test]
    fn pinned_ranks_pool_their_cores_and_a_quota_caps_them() {
        let on = |allowed: &[usize], quota| Cores::new(allowed.iter().copied(), quota);
        let (free, capped) = (on(&[0, 1, 2, 3], None), on(&[0, 1, 2, 3], Some(2)));
        assert!(!Cores::are_crowded(&[&on(&[0], None), &on(&[1], None)]));
        assert!(Cores::are_crowded(&[&on(&[0], None), &on(&[0], None)]));
        assert!(!Cores::are_crowded(&[&free; 4]) && Cores::are_crowded(&[&free; 5]));
        assert!(!Cores::are_crowded(&[&capped; 2]) && Cores::are_crowded(&[&capped; 3]));
    }
}
