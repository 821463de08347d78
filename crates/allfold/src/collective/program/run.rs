//! The state machine that takes one rank through a collective across hosts. It never blocks.

use std::sync::Arc;

use allfold_kernels::{Op, Reduction};
use allfold_proto::program::{Interpreter, PipeDirection, Schedule, Slicing};

use super::cuda_executor::CudaProgramExecutor;
use super::fault::Fault;
use super::peer_access::{NegotiationOutcome, PeerAccessNegotiation};
use super::port::{ChannelBuffers, ProgramPort};
use super::traced_port::TracedPort;
use crate::collective::{Algorithm, CallContext};
use crate::device::CudaEvent;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::polling::Advance;
use crate::group::status_query::StatusQuery;
use crate::memory::operands::DeviceOperands;
use crate::memory::task::Task;
use crate::memory::{BadRange, StagingLease};
use crate::sync::Ordering;
use crate::transport::{ChannelKind, TrafficClass};

#[derive(Clone, Copy, PartialEq, Eq)]
enum ProgramPhase {
    Idle,
    Running,
    /// A message did not fit this rank's call. The verdict comes once a status query has shown what
    /// each rank called.
    Mismatched,
}

/// The algorithm for a group that spans hosts. A group uses two of these in turn, so that a call
/// can start before the previous one has ended.
pub(crate) struct ProgramRun {
    phase: ProgramPhase,
    seq: u64,
    reduction: Option<Reduction>,
    tables: Vec<u64>,
    /// Present at the start of a call on CUDA memory. No slice starts until it has ended.
    negotiation: Option<PeerAccessNegotiation>,
    interpreter: Interpreter,
    channel_buffers: ChannelBuffers,
}

impl ProgramRun {
    pub fn new(group: &GroupState, slicing: Slicing, channel_kind: ChannelKind) -> Self {
        let schedule = Schedule::new(Arc::clone(&group.map), group.rank, slicing);
        Self {
            phase: ProgramPhase::Idle,
            seq: 0,
            reduction: None,
            tables: Vec::new(),
            negotiation: None,
            interpreter: Interpreter::new(schedule, group.size(), slicing.depth),
            channel_buffers: ChannelBuffers::new(group, channel_kind, slicing.depth),
        }
    }

    fn blocked(&self) -> &[(usize, PipeDirection)] {
        self.negotiation.as_ref().map_or(self.interpreter.blocked(), |it| &it.blocked)
    }

    fn step(&mut self, cx: CallContext<'_>) -> Result<Advance, Failed> {
        let CallContext { group, operands, task, .. } = cx;
        match self.phase {
            _ if group.must_fail(self.seq) => return Err(Failed),
            ProgramPhase::Idle => return Ok(Advance::Done),
            ProgramPhase::Mismatched => return Ok(Advance::Stuck),
            ProgramPhase::Running => {}
        }
        let (call_tag, reduction) = (self.interpreter.schedule.digest() ^ self.seq, self.reduction);
        let polled = if self.negotiation.is_some() {
            self.poll_negotiation(group, call_tag)
        } else {
            let (channel_buffers, on_device) =
                (&mut self.channel_buffers, task.and_then(Task::on_device));
            let port =
                ProgramPort { group, channel_buffers, operands, on_device, reduction, call_tag };
            self.interpreter.poll(&mut TracedPort::new(port, &group.flight_recorder, self.seq))
        };
        if std::mem::take(&mut self.channel_buffers.owes_notification) {
            group.notify_all(TrafficClass::Collectives);
        }
        let has_moved = match polled {
            Ok(has_moved) => has_moved,
            Err(Fault::CallsDiffer) => {
                self.phase = ProgramPhase::Mismatched;
                true
            }
            Err(Fault::BadRange) => return Err(Failed::bad_peer_data(group, BadRange)),
            Err(Fault::Device(error)) => return Failed::or_abort(group, Err(error)),
        };
        if self.interpreter.is_done() {
            self.channel_buffers
                .forget_flushed(|rank, pipe| pipe.is_sent() || group.departure(rank).is_some());
            if self.channel_buffers.unflushed.is_empty() {
                self.reset();
                return Ok(Advance::Done);
            }
        } else if !has_moved {
            self.channel_buffers.flush();
        }
        Ok(if has_moved { Advance::Moved } else { Advance::Stuck })
    }

    /// Returns whether anything moved.
    fn poll_negotiation(&mut self, group: &GroupState, call_tag: u64) -> Result<bool, Fault> {
        let negotiation = self.negotiation.as_mut().ok_or(BadRange)?;
        let lease = &mut self.channel_buffers.cuda_executor_mut().ok_or(BadRange)?.lease;
        if !negotiation.take_slots(group, &self.interpreter.schedule, lease) {
            return Ok(false);
        }
        let has_moved = negotiation.exchange(group, &mut self.channel_buffers.pipes, call_tag)?;
        self.channel_buffers.owes_notification |= has_moved;
        let cuda_executor = self.channel_buffers.cuda_executor_mut().ok_or(BadRange)?;
        match negotiation.outcome(group)? {
            NegotiationOutcome::Pending => return Ok(has_moved),
            NegotiationOutcome::Moved => return Ok(true),
            NegotiationOutcome::Unlinked => cuda_executor.lease = None,
            NegotiationOutcome::Linked(local_peers) => {
                cuda_executor.local_peers = local_peers;
                self.interpreter.schedule.enable_peer_access();
            }
        }
        self.negotiation = None;
        Ok(true)
    }

    /// Makes the run idle, and returns its slots in the device pool. If the call has failed, other
    /// ranks may still be reading them.
    fn reset(&mut self) -> Option<StagingLease> {
        let lease = self.channel_buffers.cuda_executor_mut().and_then(|it| it.lease.take());
        (self.phase, self.negotiation) = (ProgramPhase::Idle, None);
        self.channel_buffers.free_scratch();
        lease
    }

    #[cold]
    fn check_absences(&mut self, cx: CallContext<'_>) -> Result<Advance, Failed> {
        let group = cx.group;
        let Some(rank) = self.needed_absent_rank(group) else {
            return Ok(Advance::Stuck);
        };
        // The rank may have delivered its part since the last poll, just before it went.
        let advance = self.step(cx)?;
        if advance == Advance::Stuck && self.needed_absent_rank(group) == Some(rank) {
            group.declare_absent(rank);
            return Err(Failed);
        }
        Ok(advance)
    }

    /// An absent rank without which the call cannot end.
    fn needed_absent_rank(&self, group: &GroupState) -> Option<usize> {
        let needed = |(rank, direction): (usize, PipeDirection)| {
            let is_needed = group.is_absent(rank)
                && (direction == PipeDirection::Out || group.has_no_data_in_flight(rank));
            is_needed.then_some(rank).or_else(|| group.absent_along_with(rank))
        };
        let unsent = self.channel_buffers.unflushed.iter().filter(|_| self.interpreter.is_done());
        let mut awaited =
            self.blocked().iter().copied().chain(unsent.map(|&rank| (rank, PipeDirection::Out)));
        awaited.find_map(needed).or_else(|| {
            let gossip = group.multi_host.as_ref()?.gossip.lock();
            let left_before = |&rank: &usize| {
                gossip
                    .leave_notice(rank)
                    .is_some_and(|leave_notice| leave_notice.finished < self.seq)
            };
            gossip.departures().map(|(rank, _)| rank).find(left_before)
        })
    }
}

impl Algorithm for ProgramRun {
    fn start(
        &mut self,
        CallContext { group, seq, call, operands, task, .. }: CallContext<'_>,
        tables: impl Iterator<Item = u64>,
    ) -> Result<Advance, Failed> {
        let multi_host =
            group.multi_host.as_ref().filter(|_| !group.must_fail(seq)).ok_or(Failed)?;
        self.tables.clear();
        self.tables.extend(tables);
        multi_host.note_entered(seq, call.signature, &self.tables);
        let op = call.factor.map(Op::PremulSum).or(call.signature.op());
        self.reduction =
            op.map(|op| Reduction { dtype: call.signature.dtype(), op, ranks: group.size() });
        let on_device = task.and_then(Task::on_device);
        let is_in_place = match on_device {
            Some(DeviceOperands { device, input, output }) => {
                self.channel_buffers.begin_on_device(device);
                input.is_same_as(output)
            }
            None => operands.input.is_same_as(operands.output),
        };
        self.interpreter.schedule.prepare(call, &self.tables, is_in_place);
        self.interpreter.start();
        if let Some(operands) = on_device.filter(|_| self.interpreter.schedule.wants_peer_access())
        {
            self.negotiation = PeerAccessNegotiation::new(group, operands.device, call.factor);
        }
        (self.phase, self.seq) = (ProgramPhase::Running, seq);
        Ok(Advance::Moved)
    }

    /// After `Done` it stays `Done`, since a call may end ahead of its turn.
    fn poll(&mut self, cx: CallContext<'_>) -> Result<Advance, Failed> {
        let (group, advance) = (cx.group, self.step(cx)?);
        // A call that runs ahead must not fail the one before it.
        if advance != Advance::Stuck || group.finished.load(Ordering::Acquire) + 1 != self.seq {
            return Ok(advance);
        }
        if let (ProgramPhase::Mismatched, Some(multi_host)) = (self.phase, &group.multi_host) {
            multi_host.mismatch_seq.store(self.seq, Ordering::Relaxed);
            StatusQuery::of(group, self.seq).iter_mut().for_each(StatusQuery::ask);
        } else if group.has_absent_member() {
            return self.check_absences(cx);
        }
        Ok(advance)
    }

    fn abort(&mut self, group: &GroupState) {
        if let Some(lease) = self.reset() {
            group.quarantine(TrafficClass::Collectives, lease);
        }
    }

    fn is_active(&self) -> bool {
        self.phase != ProgramPhase::Idle
    }

    /// The rank that the oldest slice was waiting for.
    fn awaited(&self, _: &GroupState) -> Option<usize> {
        self.blocked().first().map(|&(rank, _)| rank)
    }

    fn awaits_device(&self) -> bool {
        self.negotiation.as_ref().is_some_and(|negotiation| negotiation.is_setting_up)
            || self.channel_buffers.cuda_executor().is_some_and(CudaProgramExecutor::is_busy)
    }

    fn device_work(&self) -> Option<Vec<CudaEvent>> {
        self.channel_buffers.cuda_executor().map(CudaProgramExecutor::unfinished)
    }

    fn listen(&self, group: &GroupState, awaited: &mut Vec<usize>) -> bool {
        let Some(multi_host) = &group.multi_host else { return false };
        if self.phase != ProgramPhase::Running || group.must_fail(self.seq) {
            return false;
        }
        let blocked = self.blocked().iter().map(|&(rank, _)| rank);
        if awaited.is_empty() {
            let unsent =
                self.channel_buffers.unflushed.iter().filter(|_| self.interpreter.is_done());
            awaited.extend(blocked.clone().chain(unsent.copied()));
        }
        let waker = &multi_host.wakers[TrafficClass::Collectives as usize];
        let ranks = blocked.chain(self.channel_buffers.unflushed.iter().copied());
        ranks.fold(false, |is_brief, rank| {
            is_brief | self.channel_buffers.pipes[rank].register_waker(waker)
        })
    }
}
