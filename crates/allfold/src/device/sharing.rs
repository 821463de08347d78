//! Device memory that other processes can map.
//!
//! It is shared by descriptor, as host memory is, and not by `cuIpcGetMemHandle`: the driver keeps
//! it until the last mapping has gone, so it outlives an owner that is killed. And a descriptor
//! also works between ranks that are threads of one process.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use rustix::io::{FdFlags, fcntl_setfd};

use super::context::Device;
use super::driver::{attribute, call, sys};
use super::memory::Extent;
use super::reaper;
use super::types::SharingHandle;
use crate::error::{OsContext, Result};
use crate::sys::fork::UnsharedFd;

const BY_DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A reserved range of device addresses, with the memory that is mapped there, if any.
struct Reservation {
    device: Device,
    address: u64,
    bytes: usize,
    is_mapped: bool,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let &mut Self { device, address, bytes, is_mapped } = self;
        // SAFETY: the range is ours, and no extent is left.
        reaper::free(device, move || unsafe {
            if is_mapped {
                call!(cuMemUnmap(address, bytes))?;
            }
            call!(cuMemAddressFree(address, bytes))
        });
    }
}

impl Device {
    /// At least `len` bytes. `None` if the device cannot share memory.
    pub(crate) fn allocate_shared(self, len: usize) -> Result<Option<(Extent, SharingHandle)>> {
        use sys::CUdevice_attribute::*;
        let needs = [
            CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
            CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        ];
        let kind = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: BY_DESCRIPTOR,
            location: self.location(),
            win32HandleMetaData: std::ptr::null_mut(),
            // SAFETY: these are integers, and zero asks for nothing special.
            allocFlags: unsafe { std::mem::zeroed() },
        };
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        self.with(|| {
            for need in needs {
                if attribute(self.0.handle, need)? == 0 {
                    return Ok(None);
                }
            }
            let (mut granule, mut memory, mut fd) = (0, 0, -1);
            // SAFETY: there is room for each answer. A descriptor is an int, and is then ours.
            unsafe {
                call!(cuMemGetAllocationGranularity(&raw mut granule, &kind, least))?;
                let bytes = len.next_multiple_of(granule);
                call!(cuMemCreate(&raw mut memory, bytes, &kind, 0))?;
                let handed_out = (&raw mut fd).cast();
                let fd = call!(cuMemExportToShareableHandle(handed_out, memory, BY_DESCRIPTOR, 0))
                    .map(|()| UnsharedFd::from(OwnedFd::from_raw_fd(fd)));
                let (extent, fd) = (self.map_and_release(memory, bytes)?, fd?);
                fcntl_setfd(&fd, FdFlags::CLOEXEC).trying_to("set a descriptor's flags")?;
                Ok(Some((extent, SharingHandle { fd: Arc::new(fd), bytes })))
            }
        })
    }

    /// Maps memory of this GPU, or of one to which it has peer access.
    pub(crate) fn map_shared(self, sharing_handle: &SharingHandle) -> Result<Extent> {
        let (mut memory, fd) =
            (0, std::ptr::without_provenance_mut(sharing_handle.fd.as_fd().as_raw_fd() as usize));
        // SAFETY: the driver checks the descriptor and the size.
        self.with(|| unsafe {
            call!(cuMemImportFromShareableHandle(&raw mut memory, fd, BY_DESCRIPTOR))?;
            self.map_and_release(memory, sharing_handle.bytes)
        })
    }

    /// # Safety
    /// The context must be current, and the caller must own the handle, which it may not use again.
    unsafe fn map_and_release(self, memory: u64, bytes: usize) -> Result<Extent> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.location(), flags };
        // SAFETY: only the range that was just reserved is mapped.
        let map = || unsafe {
            let mut address = 0;
            call!(cuMemAddressReserve(&raw mut address, bytes, 0, 0, 0))?;
            let mut reservation = Reservation { device: self, address, bytes, is_mapped: false };
            call!(cuMemMap(address, bytes, 0, memory, 0))?;
            reservation.is_mapped = true;
            call!(cuMemSetAccess(address, bytes, &access, 1))?;
            Ok(Extent { address, len: bytes, owner: Arc::new(reservation) })
        };
        let extent = map();
        // SAFETY: the handle is ours. The mapping keeps the memory.
        unsafe { call!(cuMemRelease(memory)) }.and(extent)
    }

    fn location(self) -> sys::CUmemLocation {
        let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        sys::CUmemLocation { type_, id: self.0.handle }
    }
}
