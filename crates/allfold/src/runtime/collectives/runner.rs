//! The collective that a group is running, and across hosts the one that runs ahead of its turn.

use std::time::{Duration, Instant};

use allfold_kernels::DType;
use allfold_proto::call::Checked;
use allfold_proto::shm::tuning::CELL_BYTES;

use super::queued::Queued;
use crate::collective::program::cuda_executor::Pager;
use crate::collective::program::run::{Cargo, ProgramRun};
use crate::collective::shm::cpu_executor::Operands;
use crate::collective::shm::cuda_executor::{Crane, Lift};
use crate::collective::shm::run::Run;
use crate::collective::shm::{export, quick};
use crate::error::{Error, Result};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::Span;
use crate::record::{Stopwatch, Subject};
use crate::runtime::op_queue::Advance;
use crate::sync::Ordering;
use crate::transport::{Channel, Track};

/// How long a failed call waits for peers to let go of its buffers, before it ends without them.
const LET_GO: Duration = Duration::from_millis(20);

/// A killed rank's GPU may write to our slots for this long, if a forked child keeps its context alive.
const DEVICE_AFTERLIFE: Duration = Duration::from_secs(1);

enum Runs {
    Near(Box<Run>),
    /// For the even calls and the odd ones. Each has pipes of its own, so neither is ever in the
    /// other's way at a rank that runs only one of them.
    RemotePeer(Box<[ProgramRun; 2]>),
}

pub(super) struct Runner {
    runs: Runs,
    pub current: Option<Box<Queued>>,
    pub ahead: Option<Box<Queued>>,
    /// On one host, during a call on CUDA memory.
    crane: Option<Crane>,
    failed_at: Option<Instant>,
    /// For the even calls and the odd ones.
    stopwatches: [Stopwatch; 2],
}

impl Runner {
    pub fn new(group: &GroupState) -> Self {
        let runs = match &group.multi_host {
            None => Runs::Near(Box::new(Run::new(group.rank, group.size()))),
            Some(multi_host) => {
                let run = |track| ProgramRun::new(group, multi_host.terms, track);
                Runs::RemotePeer(Box::new([Track::EvenCalls, Track::OddCalls].map(run)))
            }
        };
        Self {
            runs,
            current: None,
            ahead: None,
            crane: None,
            failed_at: None,
            stopwatches: Default::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        match &self.runs {
            Runs::Near(run) => !run.is_active(),
            Runs::RemotePeer(runs) => !runs.iter().any(ProgramRun::is_active),
        }
    }

    /// Enters a blocking call unless it has, and polls it. On one host it spins up to `spins` times.
    #[inline]
    pub fn hurry(
        &mut self,
        group: &GroupState,
        (seq, call): (u64, &Checked),
        tables: impl Iterator<Item = u64>,
        operands: Operands<'_>,
        spins: u32,
    ) -> Result<Advance, Failed> {
        self.time_if_long(group, seq, call, operands);
        let advance = match &mut self.runs {
            Runs::Near(run) => {
                if !run.is_active() {
                    run.enter(group, seq, call, tables, operands.input, None)?;
                }
                run.hurry(group, operands, spins)
            }
            Runs::RemotePeer(runs) => {
                let run = &mut runs[seq as usize % 2];
                let cargo = Cargo { on_host: operands, on_device: None };
                if !run.is_active() {
                    run.enter(group, seq, call, tables, cargo)?;
                }
                run.poll(group, cargo)
            }
        }?;
        self.time_if_pending(group, seq, call, advance);
        Ok(advance)
    }

    /// The same for an async call.
    pub fn advance(&mut self, group: &GroupState, queued: &mut Queued) -> Result<Advance, Failed> {
        if self.failed_at.is_some() {
            return Err(Failed);
        }
        let is_new = !std::mem::replace(&mut queued.has_entered, true);
        let (seq, call, mut operands) = (queued.seq, &queued.call, queued.operands());
        let tables = queued.tables.iter().copied();
        self.time_if_long(group, seq, call, operands);
        let advance = match (&mut self.runs, queued.on_device()) {
            (Runs::Near(run), Some(operands)) => {
                let crane = self.crane.get_or_insert_with(|| Crane::new(group, operands.device));
                if !run.is_active() {
                    if !group.must_fail(seq) && crane.awaits_device_pool(group) {
                        return Ok(Advance::Stuck);
                    }
                    run.enter_on_device(group, (seq, call), tables, (crane, operands.input.len()))?;
                }
                run.poll(group, &mut Lift { crane, operands })
            }
            (Runs::Near(run), None) => {
                if is_new {
                    let exposed = queued.task().and_then(|task| export::expose(group, call, task));
                    if exposed.is_none() && quick::collective(group, seq, call, operands).is_some()
                    {
                        return Ok(Advance::Done);
                    }
                    run.enter(group, seq, call, tables, operands.input, exposed)?;
                }
                run.poll(group, &mut operands)
            }
            (Runs::RemotePeer(_), _) if group.must_fail(seq) => Err(Failed),
            (Runs::RemotePeer(runs), on_device) => {
                let (run, cargo) =
                    (&mut runs[seq as usize % 2], Cargo { on_host: operands, on_device });
                if is_new {
                    run.enter(group, seq, call, tables, cargo)?;
                }
                run.poll(group, cargo)
            }
        }?;
        self.time_if_pending(group, seq, call, advance);
        Ok(advance)
    }

    /// Before a poll. Reading the clock would show in the time of a short call.
    #[inline]
    fn time_if_long(
        &mut self,
        group: &GroupState,
        seq: u64,
        call: &Checked,
        operands: Operands<'_>,
    ) {
        let stopwatch = &mut self.stopwatches[seq as usize % 2];
        let is_long = operands.input.len().max(operands.output.len()) > CELL_BYTES;
        if (is_long || group.flight_recorder.is_detailed()) && !stopwatch.is_running() {
            stopwatch.run(&group.flight_recorder, Subject::collective(seq, call.signature), None);
        }
    }

    /// After a poll.
    #[inline]
    fn time_if_pending(&mut self, group: &GroupState, seq: u64, call: &Checked, advance: Advance) {
        #[cfg(test)]
        super::tests::panic_if_asked(group);
        let awaited = match (advance, &self.runs) {
            (Advance::Done, _) => return,
            (Advance::Moved, _) => None,
            (Advance::Stuck, Runs::Near(run)) => run.awaited(group),
            // The waits of a call that runs ahead would count the same time twice.
            _ if group.finished.load(Ordering::Acquire) + 1 != seq => None,
            (Advance::Stuck, Runs::RemotePeer(runs)) => runs[seq as usize % 2].awaited(),
        };
        let subject = Subject::collective(seq, call.signature);
        self.stopwatches[seq as usize % 2].run(&group.flight_recorder, subject, awaited);
    }

    /// Returns whether the call that runs ahead has moved. How it ends shows when its turn comes.
    pub fn advance_ahead(&mut self, group: &GroupState) -> bool {
        let Some(mut ahead) = self.ahead.take() else {
            return false;
        };
        let advance = Failed::on_panic(group, || self.advance(group, &mut ahead));
        self.ahead = Some(ahead);
        matches!(advance, Ok(Advance::Moved))
    }

    /// Whether the last look found work under way on the GPU.
    pub fn awaits_device(&self) -> bool {
        match &self.runs {
            Runs::Near(_) => self.crane.as_ref().is_some_and(|crane| !crane.is_idle()),
            Runs::RemotePeer(runs) => runs.iter().any(ProgramRun::awaits_device),
        }
    }

    /// Before sleeping. Returns whether the sleep must be brief.
    pub fn listen(&self, group: &GroupState) -> bool {
        let (Runs::RemotePeer(runs), Some(multi_host)) = (&self.runs, &group.multi_host) else {
            return false;
        };
        let mut awaited = multi_host.awaited.lock();
        awaited.clear();
        let current = group.finished.load(Ordering::Acquire) as usize + 1;
        runs[current % 2].listen(group, multi_host, &mut awaited)
            | runs[(current + 1) % 2].listen(group, multi_host, &mut awaited)
    }

    /// Tidies up after a call, good or bad, and gives the next one its turn.
    #[inline]
    pub fn end(
        &mut self,
        group: &GroupState,
        seq: u64,
        call: &Checked,
        output: Span<'_>,
        outcome: Result<(), Failed>,
    ) -> Result<()> {
        if call.writes_output && call.signature.dtype() == DType::Bool {
            output.make_bools_valid();
        }
        let subject = Subject::collective(seq, call.signature);
        self.stopwatches[seq as usize % 2].stop(&group.flight_recorder, subject, outcome.is_ok());
        let outcome = outcome.map_err(|Failed| self.give_up(group, seq, call));
        self.crane = None;
        group.finished.store(seq, Ordering::Release);
        outcome
    }

    #[cold]
    fn give_up(&mut self, group: &GroupState, seq: u64, call: &Checked) -> Error {
        // The GPU may still work for the call that runs ahead, which then stops the channel itself.
        if !matches!(&self.runs, Runs::RemotePeer(runs) if runs[(seq as usize + 1) % 2].pager().is_some())
        {
            group.stop(Channel::Collectives);
        }
        let lease = match &mut self.runs {
            Runs::Near(run) => run.abandon(),
            Runs::RemotePeer(runs) => runs[seq as usize % 2].abandon(),
        };
        if let Some(lease) = lease {
            let least = if self.crane.is_some() { DEVICE_AFTERLIFE } else { Duration::ZERO };
            group.quarantine_for(least, Channel::Collectives, lease);
        }
        group.error(&group.label(call.signature.name(), Some(seq)))
    }

    /// Returns false while it is worth waiting for the peers, or the GPU, to let go of a failed
    /// call's buffers.
    pub fn reclaim_buffers(&mut self, group: &GroupState, queued: &mut Queued) -> bool {
        let on_device = match &self.runs {
            Runs::Near(_) => self.crane.as_ref().map(Crane::unfinished),
            Runs::RemotePeer(runs) => runs[queued.seq as usize % 2].pager().map(Pager::unfinished),
        };
        if let Some((events, task)) = on_device.zip(queued.task_mut()) {
            match group.outwait_device(events, &mut self.failed_at) {
                None => return false,
                Some(true) => {}
                Some(false) => group.quarantine(Channel::Collectives, task.quarantine_borrows()),
            }
            self.failed_at = None;
            return true;
        }
        let is_exposed = matches!(&self.runs, Runs::Near(run) if run.has_exposed_buffers(group));
        let Some(task) = queued.task_mut().filter(|_| is_exposed) else {
            return true;
        };
        group.stop(Channel::Collectives);
        if !group.have_all_stopped(Channel::Collectives) {
            if self.failed_at.get_or_insert_with(Instant::now).elapsed() < LET_GO {
                return false;
            }
            group.quarantine(Channel::Collectives, task.quarantine_borrows());
        }
        self.failed_at = None;
        true
    }
}
