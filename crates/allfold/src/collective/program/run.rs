//! One rank's way through one collective across hosts. It never blocks.

use std::sync::Arc;

use allfold_kernels::{Op, Reduction};
use allfold_proto::call::Checked;
use allfold_proto::program::{Flow, Schedule, Terms, Way};

use super::cuda_executor::Pager;
use super::peer_access::{Muster, Outcome};
use super::port::{ChannelBuffers, Fault, ProgramPort};
use super::traced_port::TracedPort;
use crate::collective::shm::cpu_executor::Operands;
use crate::collective::shm::cuda_executor::DeviceOperands;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::multi_host::MultiHost;
use crate::group::status_query::StatusQuery;
use crate::memory::{BadRange, Lease};
use crate::runtime::op_queue::Advance;
use crate::sync::Ordering;
use crate::transport::{Channel, Track};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Flowing,
    /// A message did not fit. The verdict comes once the ranks have said what they called.
    Differing,
}

/// A call's operands. Those on the host are empty if it has any on a device.
#[derive(Clone, Copy)]
pub(crate) struct Cargo<'a> {
    pub on_host: Operands<'a>,
    pub on_device: Option<DeviceOperands<'a>>,
}

/// Reused for every other call of its group.
pub(crate) struct ProgramRun {
    phase: Phase,
    seq: u64,
    reduction: Option<Reduction>,
    tables: Vec<u64>,
    /// At the start of a call on CUDA memory. The flow waits for it.
    muster: Option<Muster>,
    flow: Flow,
    channel_buffers: ChannelBuffers,
}

impl ProgramRun {
    pub fn new(group: &GroupState, terms: Terms, track: Track) -> Self {
        let schedule = Schedule::new(Arc::clone(&group.map), group.rank, terms);
        Self {
            phase: Phase::Idle,
            seq: 0,
            reduction: None,
            tables: Vec::new(),
            muster: None,
            flow: Flow::new(schedule, group.size(), terms.depth),
            channel_buffers: ChannelBuffers::new(group, track, terms.depth),
        }
    }

    pub fn is_active(&self) -> bool {
        self.phase != Phase::Idle
    }

    /// During a call on CUDA memory.
    pub fn pager(&self) -> Option<&Pager> {
        self.channel_buffers.pager()
    }

    /// As of the last poll.
    pub fn awaits_device(&self) -> bool {
        self.muster.as_ref().is_some_and(|muster| muster.is_setting_up)
            || self.pager().is_some_and(Pager::is_busy)
    }

    /// The rank that the oldest slice was waiting for in the last poll.
    pub fn awaited(&self) -> Option<usize> {
        self.blocked().first().map(|&(rank, _)| rank)
    }

    fn blocked(&self) -> &[(usize, Way)] {
        self.muster.as_ref().map_or(self.flow.blocked(), |muster| &muster.blocked)
    }

    pub fn enter(
        &mut self,
        group: &GroupState,
        seq: u64,
        call: &Checked,
        tables: impl Iterator<Item = u64>,
        cargo: Cargo<'_>,
    ) -> Result<(), Failed> {
        let multi_host =
            group.multi_host.as_ref().filter(|_| !group.must_fail(seq)).ok_or(Failed)?;
        self.tables.clear();
        self.tables.extend(tables);
        multi_host.note_entered(seq, call.signature, &self.tables);
        let op = call.factor.map(Op::PremulSum).or(call.signature.op());
        self.reduction =
            op.map(|op| Reduction { dtype: call.signature.dtype(), op, ranks: group.size() });
        let is_in_place = match cargo.on_device {
            Some(DeviceOperands { device, input, output }) => {
                self.channel_buffers.begin_paging(device);
                input.is_same_as(output)
            }
            None => cargo.on_host.input.is_same_as(cargo.on_host.output),
        };
        self.flow.schedule.prepare(call, &self.tables, is_in_place);
        self.flow.start();
        if let Some(operands) = cargo.on_device.filter(|_| self.flow.schedule.may_link()) {
            self.muster = Muster::new(group, operands.device, call.factor);
        }
        (self.phase, self.seq) = (Phase::Flowing, seq);
        Ok(())
    }

    /// After `Done` the run is idle, and stays `Done`. After an error, `abandon` makes it idle.
    pub fn poll(&mut self, group: &GroupState, cargo: Cargo<'_>) -> Result<Advance, Failed> {
        let advance = self.step(group, cargo)?;
        // A call that runs ahead must not fail the one before it.
        if advance != Advance::Stuck || group.finished.load(Ordering::Acquire) + 1 != self.seq {
            return Ok(advance);
        }
        if let (Phase::Differing, Some(multi_host)) = (self.phase, &group.multi_host) {
            multi_host.differs_in.store(self.seq, Ordering::Relaxed);
            StatusQuery::of(group, self.seq).iter_mut().for_each(StatusQuery::ask);
        } else if group.is_alarmed() {
            return self.check_absences(group, cargo);
        }
        Ok(advance)
    }

    fn step(&mut self, group: &GroupState, cargo: Cargo<'_>) -> Result<Advance, Failed> {
        match self.phase {
            _ if group.must_fail(self.seq) => return Err(Failed),
            Phase::Idle => return Ok(Advance::Done),
            Phase::Differing => return Ok(Advance::Stuck),
            Phase::Flowing => {}
        }
        let (stamp, reduction) = (self.flow.schedule.digest() ^ self.seq, self.reduction);
        let polled = if self.muster.is_some() {
            self.poll_muster(group, stamp)
        } else {
            let (channel_buffers, Cargo { on_host: operands, on_device }) =
                (&mut self.channel_buffers, cargo);
            let port =
                ProgramPort { group, channel_buffers, operands, on_device, reduction, stamp };
            self.flow.poll(&mut TracedPort::new(port, &group.flight_recorder, self.seq))
        };
        if std::mem::take(&mut self.channel_buffers.owes_ring) {
            group.ring_all(Channel::Collectives);
        }
        let has_moved = match polled {
            Ok(has_moved) => has_moved,
            Err(Fault::Differs) => {
                self.phase = Phase::Differing;
                true
            }
            Err(Fault::BadRange) => return Err(Failed::rejecting(group, BadRange)),
            Err(Fault::Device(error)) => return Failed::unless(group, Err(error)),
        };
        if self.flow.is_done() {
            self.channel_buffers
                .settle(|rank, pipe| pipe.is_sent() || group.departure(rank).is_some());
            if self.channel_buffers.unsettled.is_empty() {
                self.abandon();
                return Ok(Advance::Done);
            }
        } else if !has_moved {
            self.channel_buffers.flush();
        }
        Ok(if has_moved { Advance::Moved } else { Advance::Stuck })
    }

    /// Returns whether anything moved.
    fn poll_muster(&mut self, group: &GroupState, stamp: u64) -> Result<bool, Fault> {
        let muster = self.muster.as_mut().ok_or(BadRange)?;
        let lease = &mut self.channel_buffers.pager_mut().ok_or(BadRange)?.lease;
        if !muster.take_slots(group, &self.flow.schedule, lease) {
            return Ok(false);
        }
        let has_moved = muster.exchange(group, &mut self.channel_buffers.pipes, stamp)?;
        self.channel_buffers.owes_ring |= has_moved;
        let pager = self.channel_buffers.pager_mut().ok_or(BadRange)?;
        match muster.outcome(group)? {
            Outcome::Pending => return Ok(has_moved),
            Outcome::Moved => return Ok(true),
            Outcome::Unlinked => pager.lease = None,
            Outcome::Linked(local_peers) => {
                pager.local_peers = local_peers;
                self.flow.schedule.link();
            }
        }
        self.muster = None;
        Ok(true)
    }

    /// Returns the slots in the depot. Other ranks may still be reading those of a call that failed.
    pub fn abandon(&mut self) -> Option<Lease> {
        let lease = self.channel_buffers.pager_mut().and_then(|pager| pager.lease.take());
        (self.phase, self.muster) = (Phase::Idle, None);
        self.channel_buffers.free_scratch();
        lease
    }

    #[cold]
    fn check_absences(&mut self, group: &GroupState, cargo: Cargo<'_>) -> Result<Advance, Failed> {
        let Some(rank) = self.missed_rank(group) else {
            return Ok(Advance::Stuck);
        };
        // It may have delivered its part between our last look and its end.
        let advance = self.step(group, cargo)?;
        if advance == Advance::Stuck && self.missed_rank(group) == Some(rank) {
            group.declare_absent(rank);
            return Err(Failed);
        }
        Ok(advance)
    }

    /// An absent rank without which the call cannot end.
    fn missed_rank(&self, group: &GroupState) -> Option<usize> {
        let missed = |(rank, way): (usize, Way)| {
            let is_missed =
                group.is_absent(rank) && (way == Way::Out || group.has_nothing_on_its_way(rank));
            is_missed.then_some(rank).or_else(|| group.absent_along_with(rank))
        };
        let unsent = self.channel_buffers.unsettled.iter().filter(|_| self.flow.is_done());
        let mut awaited =
            self.blocked().iter().copied().chain(unsent.map(|&rank| (rank, Way::Out)));
        awaited.find_map(missed).or_else(|| {
            let gossip = group.multi_host.as_ref()?.gossip.lock();
            let left_before = |&rank: &usize| {
                gossip
                    .leave_notice(rank)
                    .is_some_and(|leave_notice| leave_notice.finished < self.seq)
            };
            gossip.departures().map(|(rank, _)| rank).find(left_before)
        })
    }

    /// Before sleeping. Returns whether the sleep must be brief.
    pub fn listen(
        &self,
        group: &GroupState,
        multi_host: &MultiHost,
        awaited: &mut Vec<usize>,
    ) -> bool {
        if self.phase != Phase::Flowing || group.must_fail(self.seq) {
            return false;
        }
        let blocked = self.blocked().iter().map(|&(rank, _)| rank);
        if awaited.is_empty() {
            awaited.extend(blocked.clone().chain(
                self.channel_buffers.unsettled.iter().copied().filter(|_| self.flow.is_done()),
            ));
        }
        let waker = &multi_host.wakers[Channel::Collectives as usize];
        let ranks = blocked.chain(self.channel_buffers.unsettled.iter().copied());
        ranks
            .fold(false, |is_brief, rank| is_brief | self.channel_buffers.pipes[rank].listen(waker))
    }
}
