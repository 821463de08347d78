//! Allocates device memory, and adopts device memory that the user has allocated.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::context::Device;
use super::driver::{call, sys};
use super::reaper;
use crate::error::{Error, Result};

/// How long an allocation that has failed waits for dropped buffers to be freed.
const FREEING_TIMEOUT: Duration = Duration::from_secs(5);

/// A range of addresses that a device can use, with the owner that keeps the memory alive.
#[derive(Clone)]
pub(crate) struct Extent {
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) owner: Arc<dyn Any + Send + Sync>,
}

impl Extent {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// `None` unless the bytes are inside.
    pub fn part(&self, start: usize, len: usize) -> Option<Self> {
        let is_inside = start.checked_add(len)? <= self.len;
        let owner = Arc::clone(&self.owner);
        is_inside.then(|| Self { address: self.address + start as u64, len, owner })
    }
}

struct Allocation(Device, u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        let address = self.1;
        // SAFETY: it came from `cuMemAlloc`, and no extent is left.
        reaper::free(self.0, move || unsafe { call!(cuMemFree_v2(address)) });
    }
}

impl Device {
    /// Allocates `len` bytes, whose contents are unspecified.
    pub(crate) fn allocate(self, len: usize) -> Result<Extent> {
        let mut address = 0;
        // SAFETY: there is room for the answer.
        let mut ask =
            || self.with(|| unsafe { call!(cuMemAlloc_v2(&raw mut address, len.max(1))) });
        let outcome = ask().or_else(|_| {
            reaper::flush(FREEING_TIMEOUT);
            ask()
        });
        let context = format_args!("could not allocate {len} bytes on {self}");
        outcome.map_err(|error| error.within(context))?;
        Ok(Extent { address, len, owner: Arc::new(Allocation(self, address)) })
    }

    /// # Safety
    /// The bytes must stay valid as long as `owner` lives.
    pub(crate) unsafe fn adopt_memory(
        self,
        address: u64,
        len: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<Extent> {
        use sys::CUpointer_attribute::*;
        let ask = |address, which| {
            let mut value = 0u32;
            // SAFETY: both attributes are 32-bit numbers.
            self.with(|| unsafe {
                call!(cuPointerGetAttribute((&raw mut value).cast(), which, address))
            })
            .map(|()| value)
        };
        let is_here = |address| {
            ask(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
                == Ok(sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
                && ask(address, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) == Ok(self.ordinal() as u32)
        };
        if len > 0 && !(is_here(address) && is_here(address.saturating_add(len as u64 - 1))) {
            return Err(Error::invalid(format_args!(
                "the {len} bytes at {address:#x} are not memory of {self}"
            )));
        }
        Ok(Extent { address, len, owner })
    }
}
