//! The bytes of one send or receive: a blocking call's slice, or an async call's borrow.

use std::sync::Arc;

use super::device_staging::Hold;
use super::transfer::Envelope;
use crate::device::{Device, Extent, StreamRole};
use crate::error::Result;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::task::Task;
use crate::memory::{BadRange, DeviceSpan, Lease, Lent, Span};
use crate::stream::{Label, Node};
use crate::transport::{Channel, PeerDevicePool};

pub(super) enum Owner {
    Caller(Lent),
    /// With a hold as long as a GPU may have work on its buffer.
    Task(Task, Option<Box<Hold>>),
}

/// The group has its verdict after an error, so the caller gives up as it would on a bad range.
fn checked<T>(group: &GroupState, on_device: Result<T>) -> Result<T, BadRange> {
    Failed::unless(group, on_device).map_err(|Failed| BadRange)
}

fn host_span(task: &Task) -> Span<'_> {
    if task.output.is_some() { task.output() } else { task.input() }
}

fn device_span(task: &Task) -> DeviceSpan<'_> {
    task.output.as_ref().or(task.input.as_ref()).map_or(DeviceSpan::EMPTY, |it| it.device_span())
}

impl Owner {
    pub fn of(task: Task) -> Self {
        let hold = task.on_device().map(|operands| Hold::new(operands.device));
        Self::Task(task, hold)
    }

    /// See [`Task::start`].
    #[inline]
    pub fn start(&mut self, group: &GroupState, envelope: &Envelope) -> Option<Result<()>> {
        let Self::Task(task, hold) = self else { return Some(Ok(())) };
        let bytes = || task.output.iter().chain(&task.input).map(|it| it.view().bytes()).sum();
        match hold.as_mut().map_or(Ok(true), |hold| hold.prepare(group, envelope, bytes())) {
            Ok(is_ready) => is_ready.then(|| task.start())?,
            Err(error) => Some(Err(error)),
        }
    }

    /// The depot of a rank on this host, on its GPU `ordinal`. A transfer on the host can use none.
    pub fn device_pool_of(
        &mut self,
        group: &GroupState,
        rank: usize,
        ordinal: usize,
    ) -> Result<PeerDevicePool, BadRange> {
        let Self::Task(_, Some(hold)) = self else { return Ok(PeerDevicePool::Unusable) };
        // An endpoint has no way to show its depot to itself.
        if rank == group.rank {
            let own = (hold.device.ordinal() == ordinal)
                .then(|| group.context.device_pool_on(hold.device));
            return Ok(own.flatten().map_or(PeerDevicePool::Unusable, |own| {
                PeerDevicePool::Mapped(own.memory.clone())
            }));
        }
        let device_pools = &group.peers[rank].device_pools;
        let device_pool =
            checked(group, device_pools.map(ordinal, hold.device, &group.context.chores))?;
        hold.is_setting_up =
            matches!(device_pool, PeerDevicePool::Pending) && device_pools.has_ticket(ordinal);
        Ok(device_pool)
    }

    /// `None` for a blocking call.
    pub fn node(&self) -> Option<&Arc<Node>> {
        if let Self::Task(task, _) = self { Some(&task.node) } else { None }
    }

    /// Whether anything waits for the transfer.
    pub fn is_awaited(&self) -> bool {
        self.node().is_none_or(|node| node.is_awaited())
    }

    /// Empty on a GPU.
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
            Self::Task(_, Some(hold)) => Some(hold.device),
            _ => None,
        }
    }

    /// Up to `most` bytes from `at`, once the host can read them. They are asked for in order.
    pub fn outgoing(
        &mut self,
        group: &GroupState,
        at: usize,
        most: usize,
    ) -> Result<Option<Span<'_>>, BadRange> {
        let rest = match self {
            Self::Task(task, Some(hold)) => {
                checked(group, hold.copier.fetch(device_span(task), at))?
            }
            _ => Some(self.span().part(at, self.bytes() - at)?),
        };
        rest.map(|rest| rest.part(0, rest.len().min(most))).transpose()
    }

    /// Has `write` deliver the `len` bytes at `at`, which come in order. Returns false while there is
    /// no room for them, or `write` says that some are missing, and must then be called again.
    pub fn incoming(
        &mut self,
        group: &GroupState,
        (at, len): (usize, usize),
        write: impl FnOnce(Span<'_>) -> Result<bool, BadRange>,
    ) -> Result<bool, BadRange> {
        let Self::Task(task, Some(hold)) = self else {
            return write(self.span().part(at, len)?);
        };
        let data = device_span(task);
        let is_whole = checked(group, hold.copier.room(data, len))?.map_or(Ok(false), write)?;
        if is_whole {
            checked(group, hold.copier.commit(data, len))?;
        }
        Ok(is_whole)
    }

    /// Copies the `len` bytes at `at` to or from `offset` in a depot. Returns false until that has
    /// ended, and must then be called again.
    pub fn cross(
        &mut self,
        group: &GroupState,
        (at, len): (usize, usize),
        (device_pool, offset): (&Extent, usize),
    ) -> Result<bool, BadRange> {
        let Self::Task(task, Some(hold)) = self else { return Err(BadRange) };
        let mut cross = || {
            let own = device_span(task).part(at, len)?;
            let slot = DeviceSpan::of_extent(device_pool).part(offset, len)?;
            match task.output {
                Some(_) => hold.cross(slot, own, StreamRole::Serve),
                None => hold.cross(own, slot, StreamRole::Publish),
            }
        };
        checked(group, cross())
    }

    /// Before a pass, for copies that the pass may have no reason to ask about. An error comes
    /// again when it does.
    pub fn look_at_device(&mut self) {
        if let Self::Task(_, Some(hold)) = self {
            let _ = hold.copier.is_idle();
        }
    }

    /// Whether the last look found copies of its own under way.
    pub fn is_device_busy(&self) -> bool {
        matches!(self, Self::Task(_, Some(hold)) if hold.is_busy())
    }

    /// Whether the last look left it waiting for a GPU.
    pub fn awaits_device(&self) -> bool {
        self.is_device_busy() || matches!(self, Self::Task(task, _) if task.awaits_device())
    }

    /// For a send that has failed. They are detained, once its own GPU is known to be done or stuck.
    pub fn give_up_slots(&mut self, group: &GroupState, lease: Lease) {
        match self {
            Self::Task(_, Some(hold)) => hold.abandoned = Some(lease),
            _ => group.quarantine(Channel::Transfers, lease),
        }
    }

    /// For a transfer that needs its peer no more. Lets go of the hold once the GPU has finished,
    /// and returns whether it did so just now.
    pub fn settle(
        &mut self,
        group: &GroupState,
        label: impl FnOnce() -> Label,
        outcome: &mut Result<()>,
    ) -> bool {
        let Self::Task(task, slot) = self else { return false };
        let Some(hold) = slot else { return false };
        let is_through = |hold: &mut Hold| checked(group, hold.copier.is_idle());
        if outcome.is_ok() && !group.is_over() && matches!(is_through(hold), Ok(false)) {
            return false;
        }
        let Some(has_finished) = hold.outwait(group) else { return false };
        if outcome.is_ok() && !(has_finished && matches!(is_through(hold), Ok(true))) {
            *outcome = Err(group.error(&label()));
        }
        if !has_finished {
            group.quarantine(Channel::Transfers, task.quarantine_borrows());
        }
        if let Some(lease) = hold.abandoned.take() {
            group.quarantine(Channel::Transfers, lease);
        }
        *slot = None;
        true
    }
}
