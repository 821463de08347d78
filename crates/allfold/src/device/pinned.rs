//! Allocates pinned host memory, which GPUs can address, and keeps it for reuse.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::background::BackgroundAllocation;
use super::context::Device;
use super::driver::{call, sys};
use super::{driver, reaper};
use crate::error::Result;

const LEAST_BLOCK: usize = 64 << 10;

/// Pinning takes milliseconds, so a process keeps this much for later calls: the slots of two
/// calls across hosts.
const KEPT_BYTES: usize = 128 << 20;

/// Pinned memory with one user, who must keep it while the device has work on it. When it is
/// dropped, it goes to a cache for reuse.
pub(crate) struct PinnedBlock(PinnedRange);

#[derive(Clone, Copy)]
struct PinnedRange {
    device: Device,
    /// On the host.
    start: usize,
    /// On the device.
    address: u64,
    len: usize,
}

fn idle_ranges() -> MutexGuard<'static, Vec<PinnedRange>> {
    static IDLE: Mutex<Vec<PinnedRange>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}

impl PinnedBlock {
    /// At least `len` bytes, with unspecified contents. `None` while `allocation` is pinning them.
    pub fn get(
        device: Device,
        len: usize,
        allocation: &mut BackgroundAllocation<Self>,
    ) -> Result<Option<Self>> {
        let idle = if allocation.is_pending() { None } else { Self::reuse(device, len) };
        idle.map_or_else(
            || allocation.poll(move || Self::new(device, len)),
            |block| Ok(Some(block)),
        )
    }

    /// The same, for a thread that may wait for the device.
    pub(super) fn get_now(device: Device, len: usize) -> Result<Self> {
        Self::reuse(device, len).map_or_else(|| Self::new(device, len), Ok)
    }

    fn rounded(len: usize) -> usize {
        len.max(LEAST_BLOCK).next_power_of_two()
    }

    fn reuse(device: Device, len: usize) -> Option<Self> {
        let mut idle = (!driver::is_inherited()).then(idle_ranges)?;
        let index =
            idle.iter().rposition(|it| (it.device, it.len) == (device, Self::rounded(len)))?;
        Some(Self(idle.remove(index)))
    }

    fn new(device: Device, len: usize) -> Result<Self> {
        let len = Self::rounded(len);
        device.with(|| {
            let (mut start, mut address) = (null_mut(), 0);
            let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
            // SAFETY: there is room for the answers, and only what was just allocated is freed.
            unsafe {
                call!(cuMemHostAlloc(&raw mut start, len, flags))?;
                call!(cuMemHostGetDevicePointer_v2(&raw mut address, start, 0))
                    .inspect_err(|_| driver::warn_if_failed(call!(cuMemFreeHost(start))))?;
            }
            Ok(Self(PinnedRange { device, start: start.expose_provenance(), address, len }))
        })
    }

    pub fn start(&self) -> *mut u8 {
        pointer(self.0.start).cast()
    }

    pub fn address(&self) -> u64 {
        self.0.address
    }

    pub fn len(&self) -> usize {
        self.0.len
    }
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        if driver::is_inherited() {
            return;
        }
        let mut idle = idle_ranges();
        idle.push(self.0);
        while idle.iter().map(|range| range.len).sum::<usize>() > KEPT_BYTES {
            let PinnedRange { device, start, .. } = idle.remove(0);
            // SAFETY: it came from `cuMemHostAlloc`, and nobody has it.
            reaper::free(device, move || unsafe { call!(cuMemFreeHost(pointer(start))) });
        }
    }
}
