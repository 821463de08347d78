//! One rank's way through one collective across hosts. It never blocks.

use std::sync::Arc;

use super::census::Census;
use super::muster::{Muster, Outcome};
use super::pager::Pager;
use super::port::{FarPort, Fault, Gear};
use super::traced_port::TracedPort;
use crate::buffer::BadRange;
use crate::engine::failed::Failed;
use crate::engine::lane::Advance;
use crate::engine::near::crane::DeviceOperands;
use crate::engine::near::mover::Operands;
use crate::engine::team::Team;
use crate::engine::team::spread::Spread;
use crate::link::{Channel, Lease, Track};
use crate::plan::Checked;
use crate::plan::hosts::{Flow, Schedule, Terms, Way};
use crate::reduce::{Op, Reduction};
use crate::sync::Ordering;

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
pub(crate) struct FarRun {
    phase: Phase,
    seq: u64,
    reduction: Option<Reduction>,
    tables: Vec<u64>,
    /// At the start of a call on CUDA memory. The flow waits for it.
    muster: Option<Muster>,
    flow: Flow,
    gear: Gear,
}

impl FarRun {
    pub fn new(team: &Team, terms: Terms, track: Track) -> Self {
        let schedule = Schedule::new(Arc::clone(&team.map), team.rank, terms);
        Self {
            phase: Phase::Idle,
            seq: 0,
            reduction: None,
            tables: Vec::new(),
            muster: None,
            flow: Flow::new(schedule, team.size(), terms.depth),
            gear: Gear::new(team, track, terms.depth),
        }
    }

    pub fn is_active(&self) -> bool {
        self.phase != Phase::Idle
    }

    /// During a call on CUDA memory.
    pub fn pager(&self) -> Option<&Pager> {
        self.gear.pager()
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
        team: &Team,
        seq: u64,
        call: &Checked,
        tables: impl Iterator<Item = u64>,
        cargo: Cargo<'_>,
    ) -> Result<(), Failed> {
        let spread = team.spread.as_ref().filter(|_| !team.dooms(seq)).ok_or(Failed)?;
        self.tables.clear();
        self.tables.extend(tables);
        spread.note_entered(seq, call.signature, &self.tables);
        let op = call.factor.map(Op::PremulSum).or(call.signature.op());
        self.reduction =
            op.map(|op| Reduction { dtype: call.signature.dtype(), op, ranks: team.size() });
        let is_in_place = match cargo.on_device {
            Some(DeviceOperands { device, input, output }) => {
                self.gear.begin_paging(device);
                input.is_same_as(output)
            }
            None => cargo.on_host.input.is_same_as(cargo.on_host.output),
        };
        self.flow.schedule.prepare(call, &self.tables, is_in_place);
        self.flow.start();
        if let Some(operands) = cargo.on_device.filter(|_| self.flow.schedule.may_link()) {
            self.muster = Muster::new(team, operands.device, call.factor);
        }
        (self.phase, self.seq) = (Phase::Flowing, seq);
        Ok(())
    }

    /// After `Done` the run is idle, and stays `Done`. After an error, `abandon` makes it idle.
    pub fn poll(&mut self, team: &Team, cargo: Cargo<'_>) -> Result<Advance, Failed> {
        let advance = self.step(team, cargo)?;
        // A call that runs ahead must not fail the one before it.
        if advance != Advance::Stuck || team.finished.load(Ordering::Acquire) + 1 != self.seq {
            return Ok(advance);
        }
        if let (Phase::Differing, Some(spread)) = (self.phase, &team.spread) {
            spread.differs_in.store(self.seq, Ordering::Relaxed);
            Census::of(team, self.seq).iter_mut().for_each(Census::ask);
        } else if team.is_alarmed() {
            return self.check_absences(team, cargo);
        }
        Ok(advance)
    }

    fn step(&mut self, team: &Team, cargo: Cargo<'_>) -> Result<Advance, Failed> {
        match self.phase {
            _ if team.dooms(self.seq) => return Err(Failed),
            Phase::Idle => return Ok(Advance::Done),
            Phase::Differing => return Ok(Advance::Stuck),
            Phase::Flowing => {}
        }
        let (stamp, reduction) = (self.flow.schedule.digest() ^ self.seq, self.reduction);
        let polled = if self.muster.is_some() {
            self.poll_muster(team, stamp)
        } else {
            let (gear, Cargo { on_host: operands, on_device }) = (&mut self.gear, cargo);
            let port = FarPort { team, gear, operands, on_device, reduction, stamp };
            self.flow.poll(&mut TracedPort::new(port, &team.logbook, self.seq))
        };
        if std::mem::take(&mut self.gear.owes_ring) {
            team.ring_all(Channel::Collectives);
        }
        let has_moved = match polled {
            Ok(has_moved) => has_moved,
            Err(Fault::Differs) => {
                self.phase = Phase::Differing;
                true
            }
            Err(Fault::BadRange) => return Err(Failed::rejecting(team, BadRange)),
            Err(Fault::Device(error)) => return Failed::unless(team, Err(error)),
        };
        if self.flow.is_done() {
            self.gear.settle(|rank, pipe| pipe.is_sent() || team.departure(rank).is_some());
            if self.gear.unsettled.is_empty() {
                self.abandon();
                return Ok(Advance::Done);
            }
        } else if !has_moved {
            self.gear.flush();
        }
        Ok(if has_moved { Advance::Moved } else { Advance::Stuck })
    }

    /// Returns whether anything moved.
    fn poll_muster(&mut self, team: &Team, stamp: u64) -> Result<bool, Fault> {
        let muster = self.muster.as_mut().ok_or(BadRange)?;
        let lease = &mut self.gear.pager_mut().ok_or(BadRange)?.lease;
        if !muster.take_slots(team, &self.flow.schedule, lease) {
            return Ok(false);
        }
        let has_moved = muster.exchange(team, &mut self.gear.pipes, stamp)?;
        self.gear.owes_ring |= has_moved;
        let pager = self.gear.pager_mut().ok_or(BadRange)?;
        match muster.outcome(team)? {
            Outcome::Pending => return Ok(has_moved),
            Outcome::Moved => return Ok(true),
            Outcome::Unlinked => pager.lease = None,
            Outcome::Linked(mates) => {
                pager.mates = mates;
                self.flow.schedule.link();
            }
        }
        self.muster = None;
        Ok(true)
    }

    /// Returns the slots in the depot. Other ranks may still be reading those of a call that failed.
    pub fn abandon(&mut self) -> Option<Lease> {
        let lease = self.gear.pager_mut().and_then(|pager| pager.lease.take());
        (self.phase, self.muster) = (Phase::Idle, None);
        self.gear.free_scratch();
        lease
    }

    #[cold]
    fn check_absences(&mut self, team: &Team, cargo: Cargo<'_>) -> Result<Advance, Failed> {
        let Some(rank) = self.missed_rank(team) else {
            return Ok(Advance::Stuck);
        };
        // It may have delivered its part between our last look and its end.
        let advance = self.step(team, cargo)?;
        if advance == Advance::Stuck && self.missed_rank(team) == Some(rank) {
            team.declare_absent(rank);
            return Err(Failed);
        }
        Ok(advance)
    }

    /// An absent rank without which the call cannot end.
    fn missed_rank(&self, team: &Team) -> Option<usize> {
        let missed = |(rank, way): (usize, Way)| {
            let is_missed =
                team.is_absent(rank) && (way == Way::Out || team.has_nothing_on_its_way(rank));
            is_missed.then_some(rank).or_else(|| team.absent_along_with(rank))
        };
        let unsent = self.gear.unsettled.iter().filter(|_| self.flow.is_done());
        let mut awaited =
            self.blocked().iter().copied().chain(unsent.map(|&rank| (rank, Way::Out)));
        awaited.find_map(missed).or_else(|| {
            let board = team.spread.as_ref()?.board.lock();
            let left_before =
                |&rank: &usize| board.will(rank).is_some_and(|will| will.finished < self.seq);
            board.departures().map(|(rank, _)| rank).find(left_before)
        })
    }

    /// Before sleeping. Returns whether the sleep must be brief.
    pub fn listen(&self, team: &Team, spread: &Spread, awaited: &mut Vec<usize>) -> bool {
        if self.phase != Phase::Flowing || team.dooms(self.seq) {
            return false;
        }
        let blocked = self.blocked().iter().map(|&(rank, _)| rank);
        if awaited.is_empty() {
            awaited.extend(
                blocked
                    .clone()
                    .chain(self.gear.unsettled.iter().copied().filter(|_| self.flow.is_done())),
            );
        }
        let waker = &spread.wakers[Channel::Collectives as usize];
        let ranks = blocked.chain(self.gear.unsettled.iter().copied());
        ranks.fold(false, |is_brief, rank| is_brief | self.gear.pipes[rank].listen(waker))
    }
}
