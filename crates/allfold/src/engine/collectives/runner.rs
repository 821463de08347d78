//! The collective that a group is running, and across hosts the one that runs ahead of its turn.

use std::time::{Duration, Instant};

use super::queued::Queued;
use crate::buffer::Span;
use crate::element::DType;
use crate::engine::failed::Failed;
use crate::engine::far::pager::Pager;
use crate::engine::far::run::{Cargo, FarRun};
use crate::engine::lane::Advance;
use crate::engine::near::crane::{Crane, Lift};
use crate::engine::near::export;
use crate::engine::near::mover::Operands;
use crate::engine::near::quick;
use crate::engine::near::run::Run;
use crate::engine::team::Team;
use crate::error::{Error, Result};
use crate::link::{Channel, Track};
use crate::plan::Checked;
use crate::plan::tuning::CELL_BYTES;
use crate::record::{Stopwatch, Subject};
use crate::sync::Ordering;

/// How long a failed call waits for peers to let go of its buffers, before it ends without them.
const LET_GO: Duration = Duration::from_millis(20);

/// A killed rank's GPU may write to our slots for this long, if a forked child keeps its context alive.
const DEVICE_AFTERLIFE: Duration = Duration::from_secs(1);

enum Runs {
    Near(Box<Run>),
    /// For the even calls and the odd ones. Each has pipes of its own, so neither is ever in the
    /// other's way at a rank that runs only one of them.
    Far(Box<[FarRun; 2]>),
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
    pub fn new(team: &Team) -> Self {
        let runs = match &team.spread {
            None => Runs::Near(Box::new(Run::new(team.rank, team.size()))),
            Some(spread) => {
                let run = |track| FarRun::new(team, spread.terms, track);
                Runs::Far(Box::new([Track::EvenCalls, Track::OddCalls].map(run)))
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
            Runs::Far(runs) => !runs.iter().any(FarRun::is_active),
        }
    }

    /// Enters a blocking call unless it has, and polls it. On one host it spins up to `spins` times.
    #[inline]
    pub fn hurry(
        &mut self,
        team: &Team,
        (seq, call): (u64, &Checked),
        tables: impl Iterator<Item = u64>,
        operands: Operands<'_>,
        spins: u32,
    ) -> Result<Advance, Failed> {
        self.time_if_long(team, seq, call, operands);
        let advance = match &mut self.runs {
            Runs::Near(run) => {
                if !run.is_active() {
                    run.enter(team, seq, call, tables, operands.input, None)?;
                }
                run.hurry(team, operands, spins)
            }
            Runs::Far(runs) => {
                let run = &mut runs[seq as usize % 2];
                let cargo = Cargo { on_host: operands, on_device: None };
                if !run.is_active() {
                    run.enter(team, seq, call, tables, cargo)?;
                }
                run.poll(team, cargo)
            }
        }?;
        self.time_if_pending(team, seq, call, advance);
        Ok(advance)
    }

    /// The same for an async call.
    pub fn advance(&mut self, team: &Team, queued: &mut Queued) -> Result<Advance, Failed> {
        if self.failed_at.is_some() {
            return Err(Failed);
        }
        let is_new = !std::mem::replace(&mut queued.has_entered, true);
        let (seq, call, mut operands) = (queued.seq, &queued.call, queued.operands());
        let tables = queued.tables.iter().copied();
        self.time_if_long(team, seq, call, operands);
        let advance = match (&mut self.runs, queued.on_device()) {
            (Runs::Near(run), Some(operands)) => {
                let crane = self.crane.get_or_insert_with(|| Crane::new(team, operands.device));
                if !run.is_active() {
                    if !team.dooms(seq) && crane.awaits_depot(team) {
                        return Ok(Advance::Stuck);
                    }
                    run.enter_on_device(team, (seq, call), tables, (crane, operands.input.len()))?;
                }
                run.poll(team, &mut Lift { crane, operands })
            }
            (Runs::Near(run), None) => {
                if is_new {
                    let exposed = queued.task().and_then(|task| export::expose(team, call, task));
                    if exposed.is_none() && quick::collective(team, seq, call, operands).is_some() {
                        return Ok(Advance::Done);
                    }
                    run.enter(team, seq, call, tables, operands.input, exposed)?;
                }
                run.poll(team, &mut operands)
            }
            (Runs::Far(_), _) if team.dooms(seq) => Err(Failed),
            (Runs::Far(runs), on_device) => {
                let (run, cargo) =
                    (&mut runs[seq as usize % 2], Cargo { on_host: operands, on_device });
                if is_new {
                    run.enter(team, seq, call, tables, cargo)?;
                }
                run.poll(team, cargo)
            }
        }?;
        self.time_if_pending(team, seq, call, advance);
        Ok(advance)
    }

    /// Before a poll. Reading the clock would show in the time of a short call.
    #[inline]
    fn time_if_long(&mut self, team: &Team, seq: u64, call: &Checked, operands: Operands<'_>) {
        let stopwatch = &mut self.stopwatches[seq as usize % 2];
        let is_long = operands.input.len().max(operands.output.len()) > CELL_BYTES;
        if (is_long || team.logbook.is_detailed()) && !stopwatch.is_running() {
            stopwatch.run(&team.logbook, Subject::collective(seq, call.signature), None);
        }
    }

    /// After a poll.
    #[inline]
    fn time_if_pending(&mut self, team: &Team, seq: u64, call: &Checked, advance: Advance) {
        #[cfg(test)]
        super::tests::panic_if_asked(team);
        let awaited = match (advance, &self.runs) {
            (Advance::Done, _) => return,
            (Advance::Moved, _) => None,
            (Advance::Stuck, Runs::Near(run)) => run.awaited(team),
            // The waits of a call that runs ahead would count the same time twice.
            _ if team.finished.load(Ordering::Acquire) + 1 != seq => None,
            (Advance::Stuck, Runs::Far(runs)) => runs[seq as usize % 2].awaited(),
        };
        let subject = Subject::collective(seq, call.signature);
        self.stopwatches[seq as usize % 2].run(&team.logbook, subject, awaited);
    }

    /// Returns whether the call that runs ahead has moved. How it ends shows when its turn comes.
    pub fn advance_ahead(&mut self, team: &Team) -> bool {
        let Some(mut ahead) = self.ahead.take() else {
            return false;
        };
        let advance = Failed::on_panic(team, || self.advance(team, &mut ahead));
        self.ahead = Some(ahead);
        matches!(advance, Ok(Advance::Moved))
    }

    /// Whether the last look found work under way on the GPU.
    pub fn awaits_device(&self) -> bool {
        match &self.runs {
            Runs::Near(_) => self.crane.as_ref().is_some_and(|crane| !crane.is_idle()),
            Runs::Far(runs) => runs.iter().any(FarRun::awaits_device),
        }
    }

    /// Before sleeping. Returns whether the sleep must be brief.
    pub fn listen(&self, team: &Team) -> bool {
        let (Runs::Far(runs), Some(spread)) = (&self.runs, &team.spread) else {
            return false;
        };
        let mut awaited = spread.awaited.lock();
        awaited.clear();
        let current = team.finished.load(Ordering::Acquire) as usize + 1;
        runs[current % 2].listen(team, spread, &mut awaited)
            | runs[(current + 1) % 2].listen(team, spread, &mut awaited)
    }

    /// Tidies up after a call, good or bad, and gives the next one its turn.
    #[inline]
    pub fn end(
        &mut self,
        team: &Team,
        seq: u64,
        call: &Checked,
        output: Span<'_>,
        outcome: Result<(), Failed>,
    ) -> Result<()> {
        if call.writes_output && call.signature.dtype() == DType::Bool {
            output.make_bools_valid();
        }
        let subject = Subject::collective(seq, call.signature);
        self.stopwatches[seq as usize % 2].stop(&team.logbook, subject, outcome.is_ok());
        let outcome = outcome.map_err(|Failed| self.give_up(team, seq, call));
        self.crane = None;
        team.finished.store(seq, Ordering::Release);
        outcome
    }

    #[cold]
    fn give_up(&mut self, team: &Team, seq: u64, call: &Checked) -> Error {
        // The GPU may still work for the call that runs ahead, which then stops the channel itself.
        if !matches!(&self.runs, Runs::Far(runs) if runs[(seq as usize + 1) % 2].pager().is_some())
        {
            team.stop(Channel::Collectives);
        }
        let lease = match &mut self.runs {
            Runs::Near(run) => run.abandon(),
            Runs::Far(runs) => runs[seq as usize % 2].abandon(),
        };
        if let Some(lease) = lease {
            let least = if self.crane.is_some() { DEVICE_AFTERLIFE } else { Duration::ZERO };
            team.detain_for(least, Channel::Collectives, lease);
        }
        team.error(&team.label(call.signature.name(), Some(seq)))
    }

    /// Returns false while it is worth waiting for the peers, or the GPU, to let go of a failed
    /// call's buffers.
    pub fn reclaim_buffers(&mut self, team: &Team, queued: &mut Queued) -> bool {
        let on_device = match &self.runs {
            Runs::Near(_) => self.crane.as_ref().map(Crane::unfinished),
            Runs::Far(runs) => runs[queued.seq as usize % 2].pager().map(Pager::unfinished),
        };
        if let Some((events, task)) = on_device.zip(queued.task_mut()) {
            match team.outwait_device(events, &mut self.failed_at) {
                None => return false,
                Some(true) => {}
                Some(false) => team.detain(Channel::Collectives, task.detain_borrows()),
            }
            self.failed_at = None;
            return true;
        }
        let is_exposed = matches!(&self.runs, Runs::Near(run) if run.has_exposed_buffers(team));
        let Some(task) = queued.task_mut().filter(|_| is_exposed) else {
            return true;
        };
        team.stop(Channel::Collectives);
        if !team.have_all_stopped(Channel::Collectives) {
            if self.failed_at.get_or_insert_with(Instant::now).elapsed() < LET_GO {
                return false;
            }
            team.detain(Channel::Collectives, task.detain_borrows());
        }
        self.failed_at = None;
        true
    }
}
