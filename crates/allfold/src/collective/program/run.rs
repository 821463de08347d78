//! The state machine that takes one rank through a collective's programs. It never blocks.

use std::sync::Arc;

use allfold_kernels::{Op, Reduction};
use allfold_proto::program::Schedule;

use super::bindings::CallMemory;
use super::interpreter::{Bindings, Direction, Interpreter, Resources, Trace};
use super::negotiation::Negotiation;
use crate::collective::{Algorithm, CallContext};
use crate::device::CudaEvent;
use crate::executor::{CpuExecutor, CudaExecutor, Executor, Fault};
use crate::group::failed::Failed;
use crate::group::polling::Advance;
use crate::group::status_query::StatusQuery;
use crate::group::{Awaited, GroupState};
use crate::memory::task::Task;
use crate::memory::{BadRange, StagingLease};
use crate::sync::Ordering;
use crate::transport::{AnyTransport, ChannelKind, TrafficClass, Transport};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Running,
    /// A message did not fit this rank's call. The verdict comes once a status query has shown what
    /// each rank called.
    Mismatched,
}

/// The algorithm that runs programs. A group that spans hosts uses two of these in turn, so that a
/// call can start before the previous one has ended.
pub(crate) struct ProgramRun {
    phase: Phase,
    seq: u64,
    /// The lengths of the call's uneven blocks.
    pub tables: Vec<u64>,
    /// No slice starts until it has ended.
    negotiation: Negotiation,
    interpreter: Interpreter,
    transports: Vec<AnyTransport>,
    /// One executor for each slice that may be under way. Those for a GPU last for one call.
    cpu_executors: Vec<CpuExecutor>,
    cuda_executors: Vec<CudaExecutor>,
}

impl ProgramRun {
    pub fn new(group: &GroupState, channel_kind: ChannelKind) -> Self {
        let schedule = Schedule::new(Arc::clone(&group.map), group.rank, group.slicing);
        let cpu_executor = |_| CpuExecutor::new(&group.context.pool, group.context.me.segment());
        Self {
            phase: Phase::Idle,
            seq: 0,
            tables: Vec::new(),
            negotiation: Negotiation::new(group),
            interpreter: Interpreter::new(schedule, group.size()),
            transports: group.transports(channel_kind),
            cpu_executors: (0..group.slicing.depth).map(cpu_executor).collect(),
            cuda_executors: Vec::new(),
        }
    }

    fn blocked(&self) -> &[(usize, Direction)] {
        match self.negotiation.has_ended() {
            true => self.interpreter.blocked(),
            false => &self.negotiation.blocked,
        }
    }

    /// Returns whether anything moved.
    fn step(&mut self, cx: CallContext<'_>) -> Result<bool, Fault> {
        let Self { negotiation, interpreter, transports, .. } = self;
        let (group, on_device) = (cx.group, cx.task.and_then(Task::on_device));
        let mut has_moved = false;
        while !negotiation.has_ended() {
            let place = (group, on_device.map(|operands| operands.device));
            let channel = (&mut transports[..], interpreter.call_tag);
            if !negotiation.poll(place, channel, &mut interpreter.schedule)? {
                return Ok(has_moved);
            }
            has_moved = true;
        }
        let Negotiation { lenders, factors, .. } = &*negotiation;
        let polled = match on_device {
            Some(operands) => {
                let memory = CallMemory { group, operands, lenders };
                let executors = &mut self.cuda_executors;
                interpreter.poll(&mut resources(cx, transports, executors, &memory, factors))
            }
            None => {
                let memory = CallMemory { group, operands: cx.operands, lenders };
                let executors = &mut self.cpu_executors;
                interpreter.poll(&mut resources(cx, transports, executors, &memory, factors))
            }
        };
        Ok(polled? || has_moved)
    }

    /// Stops sending to the peers that will read no more. One that has left may have forgotten the
    /// group, and would then keep our messages for a group that has yet to form. One that is lost
    /// must not fail a call that only waits for its last messages to leave.
    #[cold]
    fn forget_departed(&mut self, group: &GroupState) {
        let has_run_all = self.interpreter.has_run_all();
        for (rank, transport) in self.transports.iter_mut().enumerate() {
            if group.departure(rank).is_some_and(|it| has_run_all || it.has_left()) {
                transport.discard_sends();
            }
        }
    }

    /// Makes the run idle, and returns the slots that it has lent.
    fn reset(&mut self) -> Option<StagingLease> {
        self.phase = Phase::Idle;
        self.cpu_executors.iter_mut().for_each(CpuExecutor::release);
        self.cuda_executors.clear();
        self.negotiation.reset()
    }
}

fn resources<'a, E: Executor, B: Bindings<E>>(
    cx: CallContext<'a>,
    transports: &'a mut [AnyTransport],
    executors: &'a mut [E],
    bindings: &'a B,
    factors: &'a [f64],
) -> Resources<'a, AnyTransport, E, B, CallContext<'a>> {
    let CallContext { group, call, .. } = cx;
    let op = call.factor.map(Op::PremulSum).or(call.signature.op());
    let reduction =
        op.map(|op| Reduction { dtype: call.signature.dtype(), op, ranks: group.size() });
    let host_sizes = group.map.host_sizes();
    Resources { transports, executors, bindings, trace: cx, reduction, host_sizes, factors }
}

impl Trace for CallContext<'_> {
    fn begin(&self) -> Option<u64> {
        self.group.flight_recorder.begin_stage()
    }

    fn end(&self, began: u64, stage: &'static str, slice: usize, peer: Option<usize>) {
        self.group.flight_recorder.end_stage(began, (self.seq, stage), Some(slice), peer);
    }
}

impl Algorithm for ProgramRun {
    fn start(
        &mut self,
        cx: CallContext<'_>,
        tables: impl Iterator<Item = u64>,
    ) -> Result<Advance, Failed> {
        let CallContext { group, seq, call, operands, task, .. } = cx;
        if group.must_fail(seq) {
            return Err(Failed);
        }
        self.tables.clear();
        self.tables.extend(tables);
        if let Some(multi_host) = &group.multi_host {
            multi_host.note_entered(seq, call.signature, &self.tables);
        }
        let is_in_place = match task.and_then(Task::on_device) {
            Some(operands) => {
                let executor = || CudaExecutor::new(operands.device);
                self.cuda_executors.resize_with(group.slicing.depth, executor);
                operands.input.is_same_as(operands.output)
            }
            None => operands.input.is_same_as(operands.output),
        };
        self.interpreter.schedule.prepare(call, &self.tables, is_in_place);
        self.interpreter.start(seq);
        self.negotiation.start(cx, &mut self.interpreter.schedule);
        (self.phase, self.seq) = (Phase::Running, seq);
        Ok(Advance::Moved)
    }

    /// After `Done` it stays `Done`, since a call may end ahead of its turn.
    fn poll(&mut self, cx: CallContext<'_>) -> Result<Advance, Failed> {
        let group = cx.group;
        match self.phase {
            _ if group.must_fail(self.seq) => return Err(Failed),
            Phase::Idle => return Ok(Advance::Done),
            Phase::Running => {}
            Phase::Mismatched => {
                // A call that runs ahead must not fail the one before it.
                if let Some(multi_host) = group.multi_host.as_ref().filter(|_| cx.has_its_turn()) {
                    multi_host.mismatch_seq.store(self.seq, Ordering::Relaxed);
                    StatusQuery::of(group, self.seq).iter_mut().for_each(StatusQuery::ask);
                }
                return Ok(Advance::Stuck);
            }
        }
        if group.has_absent_member() {
            self.forget_departed(group);
        }
        match self.step(cx) {
            Ok(_) if self.interpreter.is_done() => {
                self.reset();
                Ok(Advance::Done)
            }
            Ok(true) => Ok(Advance::Moved),
            Ok(false) => {
                if cx.has_its_turn() {
                    let mut awaited = group.awaited.lock();
                    awaited.clear();
                    awaited.extend(self.blocked().iter().map(|&(rank, _)| rank));
                }
                Ok(Advance::Stuck)
            }
            Err(Fault::CallsDiffer) if group.multi_host.is_some() => {
                self.phase = Phase::Mismatched;
                Ok(Advance::Moved)
            }
            // On one host, the ranks have compared their calls already.
            Err(Fault::CallsDiffer | Fault::BadRange) => {
                Err(Failed::bad_peer_data(group, BadRange))
            }
            Err(Fault::Device(error)) => Failed::or_abort(group, Err(error)),
        }
    }

    fn abort(&mut self, group: &GroupState) {
        let lease = self.reset();
        for lease in self.transports.iter_mut().flat_map(Transport::cancel).chain(lease) {
            group.quarantine(TrafficClass::Collectives, lease);
        }
    }

    fn is_active(&self) -> bool {
        self.phase != Phase::Idle
    }

    /// The rank that the oldest slice was waiting for.
    fn awaited(&self, _: &GroupState) -> Option<usize> {
        self.blocked().first().map(|&(rank, _)| rank)
    }

    fn needed_absent_rank(&self, group: &GroupState) -> Option<usize> {
        if self.phase != Phase::Running {
            return None;
        }
        let absent = |&(rank, direction): &(usize, Direction)| match direction {
            Direction::Out => group.absent_for(rank, Awaited::Room),
            Direction::In => group.absent_for(rank, Awaited::Data),
        };
        self.blocked().iter().find_map(absent).or_else(|| group.left_before(self.seq))
    }

    fn awaits_device(&self) -> bool {
        self.negotiation.awaits_device || self.cuda_executors.iter().any(CudaExecutor::is_busy)
    }

    fn device_work(&self) -> Option<Vec<CudaEvent>> {
        let events = self.cuda_executors.iter().filter_map(CudaExecutor::unfinished);
        (!self.cuda_executors.is_empty()).then(|| events.collect())
    }

    fn listen(&self, group: &GroupState) -> bool {
        let Some(multi_host) = &group.multi_host else { return false };
        if self.phase != Phase::Running || group.must_fail(self.seq) {
            return false;
        }
        let waker = &multi_host.wakers[TrafficClass::Collectives as usize];
        let blocked = self.blocked().iter().map(|&(rank, _)| rank);
        let ranks = blocked.chain(self.interpreter.unflushed().iter().copied());
        ranks.fold(false, |is_brief, rank| is_brief | self.transports[rank].register_waker(waker))
    }
}
