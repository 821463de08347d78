//! Which cores a process may use, and hints to their caches.

use allfold_proto::membership::Cores;

use super::topology::{allowed_cpus, own_place};

pub(crate) fn allowed_cores() -> Cores {
    let usable = std::thread::available_parallelism().ok().map(usize::from);
    let quota = usable.filter(|&usable| usable < allowed_cpus().count());
    Cores::new(allowed_cpus(), quota, own_place())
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
