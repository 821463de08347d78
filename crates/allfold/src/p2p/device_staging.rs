//! The GPU's share of a send or a receive of CUDA memory.
//!
//! Chunks take turns in two slots. Those are in the sender's device pool if the receiver is a GPU of
//! the same host that can read it. Otherwise they are pinned host memory, which a transport carries.

use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use allfold_proto::program::{Area, Extent, Job};

use super::protocol::DeviceStep;
use crate::device;
use crate::device::Device;
use crate::executor::{Batch, CudaExecutor, Executor, Fault};
use crate::group::GroupState;
use crate::group::peer_access::{Access, Offer};
use crate::memory::{BadRange, Span, StagingLease, Task};
use crate::transport::TrafficClass;

pub(super) const SLOTS: usize = 2;
pub(super) const PINNED_SLOT_BYTES: usize = 1 << 20;
const MIN_POOL_SLOT_BYTES: usize = 64 << 10;
const MAX_POOL_SLOT_BYTES: usize = 8 << 20;

pub(super) struct DeviceStaging {
    device: Device,
    /// One for each slot. Its scratch is the pinned slot.
    executors: [CudaExecutor; SLOTS],
    pub offer: Offer,
    /// The sender's device pool, while this rank's chunks go through it.
    pub pool: Option<device::Extent>,
    pub lease: Option<StagingLease>,
    /// Whether the last step was waiting for the descriptor of the sender's pool, and not for a GPU.
    pub awaits_peer: bool,
    failed_at: Option<Instant>,
}

impl DeviceStaging {
    pub fn new(device: Device) -> Box<Self> {
        Box::new(Self {
            device,
            executors: [device; SLOTS].map(CudaExecutor::new),
            offer: Offer::default(),
            pool: None,
            lease: None,
            awaits_peer: false,
            failed_at: None,
        })
    }

    pub fn pinned(&mut self, slot: usize) -> Span<'_> {
        self.executors[slot].scratch()
    }

    /// Takes a step for a chunk of the task's buffer. Returns false until the step has ended, and
    /// must then be called again.
    pub fn run(
        &mut self,
        step: DeviceStep,
        (group, peer): (&GroupState, usize),
        (task, chunk): (&Task, Range<usize>),
        slot: usize,
    ) -> Result<bool, Fault> {
        match step {
            DeviceStep::Pin => self.executors[slot].reserve(chunk.len()),
            DeviceStep::Copy => self.copy(task, chunk, slot),
            DeviceStep::Lease => {
                Ok(self.lease_slots(group, peer, chunk.len()) && self.map(group, group.rank)?)
            }
            DeviceStep::Map => self.map(group, peer),
        }
    }

    fn copy(&mut self, task: &Task, chunk: Range<usize>, slot: usize) -> Result<bool, Fault> {
        let operands = task.on_device().ok_or(BadRange)?;
        let area = if self.pool.is_some() { Area::Pool } else { Area::Scratch };
        let staged = Extent::new(area, 0..chunk.len());
        let job = match task.output {
            Some(_) => Job::Copy { from: staged, to: Extent::new(Area::Output, chunk) },
            None => Job::Copy { from: Extent::new(Area::Input, chunk), to: staged },
        };
        let locate = |extent: Extent| {
            let whole = match extent.area {
                Area::Input => operands.input,
                Area::Output => operands.output,
                _ => self.offer.device_slot(self.pool.as_ref().ok_or(BadRange)?, slot)?,
            };
            Ok(whole.part(extent.at, extent.len)?)
        };
        self.executors[slot].run(Batch { jobs: &[job], ..Batch::default() }, locate)
    }

    /// Takes the longest slots that the pool has room for, or none. Returns false while the pool is
    /// being allocated.
    fn lease_slots(&mut self, group: &GroupState, peer: usize, bytes: usize) -> bool {
        let mut slot_bytes = bytes.div_ceil(SLOTS).next_power_of_two().min(MAX_POOL_SLOT_BYTES);
        loop {
            match group.lease_slots(Some(self.device), (SLOTS, slot_bytes), &[peer]) {
                Poll::Pending => return false,
                Poll::Ready(None) if slot_bytes > MIN_POOL_SLOT_BYTES => slot_bytes /= 2,
                Poll::Ready(None) => return true,
                Poll::Ready(Some((lease, offer))) => {
                    (self.lease, self.offer) = (Some(lease), offer);
                    return true;
                }
            }
        }
    }

    fn map(&mut self, group: &GroupState, lender: usize) -> Result<bool, Fault> {
        let access = self.offer.map(group, lender, self.device)?;
        self.awaits_peer = matches!(access, Access::AwaitsPeer);
        match access {
            Access::AwaitsPeer | Access::AwaitsDevice => return Ok(false),
            Access::Unusable => {}
            Access::Mapped(pool) => self.pool = Some(pool),
        }
        Ok(true)
    }

    /// Whether the GPU was working for this transfer at the last poll.
    pub fn is_busy(&self) -> bool {
        self.executors.iter().any(CudaExecutor::is_busy)
    }

    /// For a group that has failed: waits until the GPU is done or stuck, and quarantines what it or
    /// the receiver may still use. Returns `None` until then, and then whether all copies succeeded.
    pub fn reclaim(&mut self, group: &GroupState, task: &mut Task) -> Option<bool> {
        let copies: Vec<_> = self.executors.iter().filter_map(CudaExecutor::unfinished).collect();
        if !group.await_device_work(copies.clone(), &mut self.failed_at)? {
            group.quarantine(TrafficClass::Transfers, task.quarantine_borrows());
        }
        if let Some(lease) = self.lease.take() {
            group.quarantine(TrafficClass::Transfers, lease);
        }
        let has_buffer = task.on_device().is_some();
        Some(has_buffer && copies.iter().all(|copy| copy.is_reached() == Ok(true)))
    }
}
