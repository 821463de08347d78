//! Host memory that devices can address: blocks of our own, and shared segments.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::background::{Errand, Provision};
use super::context::Device;
use super::driver::{call, failure, sys};
use super::memory::Extent;
use super::{driver, reaper};
use crate::error::Result;
use crate::sys::memory::{Mapping, Segment};

const LEAST_BLOCK: usize = 64 << 10;

/// Pinning takes milliseconds, so a process keeps this much for later calls: the slots of two
/// calls across hosts.
const KEPT_BYTES: usize = 128 << 20;

/// Pinned memory with one user, who must keep it while the device has work on it.
pub(crate) struct Block(Plot);

#[derive(Clone, Copy)]
struct Plot {
    device: Device,
    /// On the host.
    start: usize,
    /// On the device.
    address: u64,
    len: usize,
}

fn idle_plots() -> MutexGuard<'static, Vec<Plot>> {
    static IDLE: Mutex<Vec<Plot>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}

impl Block {
    /// At least `len` bytes, with unspecified contents. `None` while `errand` is pinning them.
    pub fn get(device: Device, len: usize, errand: &mut Errand<Self>) -> Result<Option<Self>> {
        let idle = if errand.is_pending() { None } else { Self::reuse(device, len) };
        idle.map_or_else(|| errand.poll(move || Self::new(device, len)), |block| Ok(Some(block)))
    }

    /// The same, for a thread that may wait for the device.
    pub(super) fn get_now(device: Device, len: usize) -> Result<Self> {
        Self::reuse(device, len).map_or_else(|| Self::new(device, len), Ok)
    }

    fn rounded(len: usize) -> usize {
        len.max(LEAST_BLOCK).next_power_of_two()
    }

    fn reuse(device: Device, len: usize) -> Option<Self> {
        let mut idle = (!driver::is_inherited()).then(idle_plots)?;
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
                    .inspect_err(|_| reaper::report(call!(cuMemFreeHost(start))))?;
            }
            Ok(Self(Plot { device, start: start.expose_provenance(), address, len }))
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

impl Drop for Block {
    fn drop(&mut self) {
        if driver::is_inherited() {
            return;
        }
        let mut idle = idle_plots();
        idle.push(self.0);
        while idle.iter().map(|plot| plot.len).sum::<usize>() > KEPT_BYTES {
            let Plot { device, start, .. } = idle.remove(0);
            // SAFETY: it came from `cuMemHostAlloc`, and nobody has it.
            reaper::free(device, move || unsafe { call!(cuMemFreeHost(pointer(start))) });
        }
    }
}

/// A segment that is pinned for all devices. It stays mapped until it is not.
struct Registration(Device, Arc<Mapping>);

impl Drop for Registration {
    fn drop(&mut self) {
        let mapping = Arc::clone(&self.1);
        // SAFETY: it was registered at this address, and no extent is left.
        reaper::free(self.0, move || unsafe { call!(cuMemHostUnregister(mapping.start().cast())) });
    }
}

impl Registration {
    fn new(device: Device, mapping: Arc<Mapping>, len: usize) -> Result<Arc<Self>> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let start = mapping.start().cast();
        // SAFETY: the range is the mapping.
        device.with(|| unsafe { call!(cuMemHostRegister_v2(start, len, flags)) })?;
        Ok(Arc::new(Self(device, mapping)))
    }
}

/// What a segment keeps, once a device has asked for it.
struct Pinning(Arc<Mapping>, Provision<Arc<Registration>>);

impl Device {
    /// Pins a segment for the rest of its life. `None` while that is under way.
    pub(crate) fn pin(self, segment: &Segment) -> Result<Option<Extent>> {
        let (start, len, mut address) = (segment.start().as_ptr().cast(), segment.len(), 0);
        let kept = segment.attachment(|mapping| Pinning(mapping, Provision::default()));
        let Pinning(mapping, registration) =
            kept.downcast_ref().ok_or_else(|| failure("the segment cannot be pinned"))?;
        let mapping = Arc::clone(mapping);
        let Some(owner) = registration.get(move || Registration::new(self, mapping, len))? else {
            return Ok(None);
        };
        // SAFETY: there is room for the answer.
        self.with(|| unsafe { call!(cuMemHostGetDevicePointer_v2(&raw mut address, start, 0)) })?;
        Ok(Some(Extent { address, len, owner }))
    }
}
