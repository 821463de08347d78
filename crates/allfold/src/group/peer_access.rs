//! How a rank lends slots of its staging pool to the ranks of its host.
//!
//! The lender leases slots and sends an [`Offer`], which says where they are. A borrower can always
//! read slots in host memory. But the driver may report peer access between two GPUs that then does
//! not work, and only the borrower learns whether it can map and use a device pool. So on a GPU the
//! borrower answers the offer, and bytes go through the slots only after a yes.

use std::task::Poll;

use bytemuck::{Pod, Zeroable};

use super::GroupState;
use crate::device::{Device, Extent, GpuId};
use crate::error::Result;
use crate::memory::{BadRange, DeviceSpan, Span, StagingLease};
use crate::transport::PeerDevicePool;

/// Where a rank's slots are. The default offers none.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Offer {
    /// Zero for slots in host memory.
    gpu_id: [u64; 2],
    offset: u64,
    slot_bytes: u64,
}

impl crate::element::Opaque for Offer {}

/// Whether this rank's GPU can use the device pool that an [`Offer`] names.
pub(crate) enum Access {
    /// The pool's descriptor has yet to arrive from its owner.
    AwaitsPeer,
    /// The pool is being mapped and tested.
    AwaitsDevice,
    Unusable,
    Mapped(Extent),
}

impl GroupState {
    /// Leases `count` slots for `borrowers` to read: on `device`, or else in host memory. It is
    /// pending while the device pool is being allocated, and `None` if the pool has no room.
    pub fn lease_slots(
        &self,
        device: Option<Device>,
        (count, slot_bytes): (usize, usize),
        borrowers: &[usize],
    ) -> Poll<Option<(StagingLease, Offer)>> {
        let device_pool = match device.map(|device| self.context.device_pool_on(device)) {
            Some(Poll::Pending) => return Poll::Pending,
            Some(Poll::Ready(None)) => return Poll::Ready(None),
            Some(Poll::Ready(Some(device_pool))) => Some(device_pool),
            None => None,
        };
        let pool = device_pool.as_ref().map_or(&self.context.pool, |it| &it.pool);
        Poll::Ready(pool.lease(count * slot_bytes, count * slot_bytes).map(|lease| {
            if let Some(device_pool) = &device_pool {
                let others = borrowers.iter().filter(|&&rank| rank != self.rank);
                others.for_each(|&rank| device_pool.export_to(&self.peers[rank]));
            }
            let gpu_id = device.map_or([0; 2], |device| device.gpu_id().words());
            let (offset, slot_bytes) = (lease.offset() as u64, slot_bytes as u64);
            (lease, Offer { gpu_id, offset, slot_bytes })
        }))
    }
}

impl Offer {
    pub fn slot_bytes(self) -> usize {
        self.slot_bytes as usize
    }

    /// Maps the device pool of `lender`, which may be this rank, for `device`. Poll it until the
    /// answer is `Unusable` or `Mapped`.
    pub fn map(self, group: &GroupState, lender: usize, device: Device) -> Result<Access> {
        let (gpu_id, peer) = (GpuId::from_words(self.gpu_id), &group.peers[lender]);
        if self.slot_bytes == 0 || peer.remote().is_some() {
            return Ok(Access::Unusable);
        }
        if lender == group.rank {
            return Ok(match group.context.device_pool_on(device) {
                Poll::Ready(Some(own)) if gpu_id == device.gpu_id() => {
                    Access::Mapped(own.memory.clone())
                }
                _ => Access::Unusable,
            });
        }
        let worker = &group.context.background_worker;
        Ok(match peer.device_pools.map(gpu_id.ordinal(), device, worker)? {
            None => Access::AwaitsPeer,
            Some(PeerDevicePool::Pending) => Access::AwaitsDevice,
            Some(PeerDevicePool::Unusable) => Access::Unusable,
            Some(PeerDevicePool::Mapped(memory)) => Access::Mapped(memory),
        })
    }

    /// One of the slots, in the lender's host memory.
    pub fn slot(self, memory: Span<'_>, index: usize) -> Result<Span<'_>, BadRange> {
        memory.part(self.slot_offset(index), self.slot_bytes())
    }

    /// One of the slots, in the device pool that `map` has returned.
    pub fn device_slot(self, pool: &Extent, index: usize) -> Result<DeviceSpan<'_>> {
        DeviceSpan::of_extent(pool).part(self.slot_offset(index), self.slot_bytes())
    }

    fn slot_offset(self, index: usize) -> usize {
        (self.offset as usize).saturating_add(index.saturating_mul(self.slot_bytes()))
    }
}
