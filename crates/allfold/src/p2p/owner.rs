//! The buffer of one send or receive, with one interface for host memory and CUDA memory.

use std::sync::Arc;

use super::device_staging::DeviceStaging;
use super::envelope::Envelope;
use crate::device::{Device, Extent, StreamRole};
use crate::error::Result;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::task::Task;
use crate::memory::{BadRange, DeviceSpan, LentSpan, Span, StagingLease};
use crate::stream::{Label, Node};
use crate::transport::{PeerDevicePool, TrafficClass};

/// Whose buffer a transfer uses.
pub(crate) enum Owner {
    /// The slice of a blocking call.
    Caller(LentSpan),
    /// The borrowed buffer of an async call. The staging is there as long as a GPU may have work on
    /// that buffer.
    Task(Task, Option<Box<DeviceStaging>>),
}

/// Turns an error of the GPU into the group's verdict. The caller then gives up as it would on a
/// bad range.
fn checked<T>(group: &GroupState, on_device: Result<T>) -> Result<T, BadRange> {
    Failed::or_abort(group, on_device).map_err(|Failed| BadRange)
}

fn host_span(task: &Task) -> Span<'_> {
    if task.output.is_some() { task.output() } else { task.input() }
}

fn device_span(task: &Task) -> DeviceSpan<'_> {
    task.output.as_ref().or(task.input.as_ref()).map_or(DeviceSpan::EMPTY, |it| it.device_span())
}

impl Owner {
    pub fn of(task: Task) -> Self {
        let staging = task.on_device().map(|operands| DeviceStaging::new(operands.device));
        Self::Task(task, staging)
    }

    /// See [`Task::start`].
    #[inline]
    pub fn start(&mut self, group: &GroupState, envelope: &Envelope) -> Option<Result<()>> {
        let Self::Task(task, staging) = self else { return Some(Ok(())) };
        let bytes = || task.output.iter().chain(&task.input).map(|it| it.view().bytes()).sum();
        match staging.as_mut().map_or(Ok(true), |staging| staging.prepare(group, envelope, bytes()))
        {
            Ok(is_ready) => is_ready.then(|| task.start())?,
            Err(error) => Some(Err(error)),
        }
    }

    /// Maps the device pool that a rank of this host has on its GPU `ordinal`. To a transfer of
    /// host memory, every such pool is unusable.
    pub fn device_pool_of(
        &mut self,
        group: &GroupState,
        rank: usize,
        ordinal: usize,
    ) -> Result<PeerDevicePool, BadRange> {
        let Self::Task(_, Some(staging)) = self else { return Ok(PeerDevicePool::Unusable) };
        // An endpoint cannot map its own device pool as a peer's, so it uses it directly.
        if rank == group.rank {
            let own = (staging.device.ordinal() == ordinal).then(|| {
                match group.context.device_pool_on(staging.device) {
                    std::task::Poll::Ready(pool) => pool,
                    _ => None,
                }
            });
            return Ok(own.flatten().map_or(PeerDevicePool::Unusable, |own| {
                PeerDevicePool::Mapped(own.memory.clone())
            }));
        }
        let device_pools = &group.peers[rank].device_pools;
        let device_pool = checked(
            group,
            device_pools.map(ordinal, staging.device, &group.context.background_worker),
        )?;
        staging.is_setting_up = matches!(device_pool, Some(PeerDevicePool::Pending));
        Ok(device_pool.unwrap_or(PeerDevicePool::Pending))
    }

    /// `None` for a blocking call.
    pub fn node(&self) -> Option<&Arc<Node>> {
        if let Self::Task(task, _) = self { Some(&task.node) } else { None }
    }

    /// Whether anything waits for the transfer.
    pub fn is_awaited(&self) -> bool {
        self.node().is_none_or(|node| node.is_awaited())
    }

    /// The buffer in host memory. Empty if the buffer is on a GPU.
    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Caller(lent) => lent.span(),
            Self::Task(task, _) => host_span(task),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Task(task, Some(_)) => device_span(task).len(),
            _ => self.span().len(),
        }
    }

    pub fn device(&self) -> Option<Device> {
        match self {
            Self::Task(_, Some(staging)) => Some(staging.device),
            _ => None,
        }
    }

    /// Returns up to `most` bytes from offset `at`, or `None` until the host can read them. The
    /// caller must ask for them in order.
    pub fn outgoing(
        &mut self,
        group: &GroupState,
        at: usize,
        most: usize,
    ) -> Result<Option<Span<'_>>, BadRange> {
        let rest = match self {
            Self::Task(task, Some(staging)) => {
                checked(group, staging.copier.fetch(device_span(task), at))?
            }
            _ => Some(self.span().part(at, self.bytes() - at)?),
        };
        rest.map(|rest| rest.part(0, rest.len().min(most))).transpose()
    }

    /// Has `write` deliver the `len` bytes at offset `at`, which must come in order. Returns false
    /// while there is no room for them or `write` says that some are missing, and must then be
    /// called again.
    pub fn incoming(
        &mut self,
        group: &GroupState,
        (at, len): (usize, usize),
        write: impl FnOnce(Span<'_>) -> Result<bool, BadRange>,
    ) -> Result<bool, BadRange> {
        let Self::Task(task, Some(staging)) = self else {
            return write(self.span().part(at, len)?);
        };
        let data = device_span(task);
        let is_whole = checked(group, staging.copier.room(data, len))?.map_or(Ok(false), write)?;
        if is_whole {
            checked(group, staging.copier.commit(data, len))?;
        }
        Ok(is_whole)
    }

    /// Copies the `len` bytes at `at` to or from `offset` in a device pool. Returns false until the
    /// copy has ended, and must then be called again.
    pub fn copy_on_device(
        &mut self,
        group: &GroupState,
        (at, len): (usize, usize),
        (device_pool, offset): (&Extent, usize),
    ) -> Result<bool, BadRange> {
        let Self::Task(task, Some(staging)) = self else { return Err(BadRange) };
        let mut copy_on_device = || {
            let own = device_span(task).part(at, len)?;
            let slot = DeviceSpan::of_extent(device_pool).part(offset, len)?;
            match task.output {
                Some(_) => staging.copy_on_device(slot, own, StreamRole::Calls),
                None => staging.copy_on_device(own, slot, StreamRole::Calls),
            }
        };
        checked(group, copy_on_device())
    }

    /// Polls the GPU before a pass, which may have no other reason to ask about these copies. An
    /// error is ignored here, as it comes again when the pass does ask.
    pub fn look_at_device(&mut self) {
        if let Self::Task(_, Some(staging)) = self {
            let _ = staging.copier.is_idle();
        }
    }

    /// Whether the last poll found this transfer's copies still under way.
    pub fn is_device_busy(&self) -> bool {
        matches!(self, Self::Task(_, Some(staging)) if staging.is_busy())
    }

    /// Whether the last poll left this transfer waiting for a GPU.
    pub fn awaits_device(&self) -> bool {
        self.is_device_busy() || matches!(self, Self::Task(task, _) if task.awaits_device())
    }

    /// Puts the slots of a failed send in quarantine. On a GPU, that happens only once the GPU is
    /// known to be done or stuck.
    pub fn give_up_slots(&mut self, group: &GroupState, lease: StagingLease) {
        match self {
            Self::Task(_, Some(staging)) => staging.abandoned = Some(lease),
            _ => group.quarantine(TrafficClass::Transfers, lease),
        }
    }

    /// For a transfer that no longer needs its peer: drops the staging once the GPU has finished.
    /// Returns whether it did so just now.
    pub fn settle(
        &mut self,
        group: &GroupState,
        label: impl FnOnce() -> Label,
        outcome: &mut Result<()>,
    ) -> bool {
        let Self::Task(task, slot) = self else { return false };
        let Some(staging) = slot else { return false };
        let has_drained = |staging: &mut DeviceStaging| checked(group, staging.copier.is_idle());
        if outcome.is_ok() && !group.is_over() && matches!(has_drained(staging), Ok(false)) {
            return false;
        }
        let Some(has_finished) = staging.await_device(group) else { return false };
        if outcome.is_ok() && !(has_finished && matches!(has_drained(staging), Ok(true))) {
            *outcome = Err(group.error(&label()));
        }
        if !has_finished {
            group.quarantine(TrafficClass::Transfers, task.quarantine_borrows());
        }
        if let Some(lease) = staging.abandoned.take() {
            group.quarantine(TrafficClass::Transfers, lease);
        }
        *slot = None;
        true
    }
}
