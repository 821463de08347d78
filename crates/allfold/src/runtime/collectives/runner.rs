//! Runs a group's current collective, through shared memory on one host or as a program across
//! hosts. Across hosts it also runs the next collective ahead of its turn.

use std::time::{Duration, Instant};

use allfold_kernels::DType;
use allfold_proto::call::Checked;
use allfold_proto::shm::tuning::CELL_BYTES;

use super::queued::Queued;
use crate::collective::program::cuda_executor::CudaProgramExecutor;
use crate::collective::program::run::{ProgramOperands, ProgramRun};
use crate::collective::shm::cuda_executor::{CudaExecutor, CudaState};
use crate::collective::shm::run::ShmRun;
use crate::collective::shm::{export, quick};
use crate::error::{Error, Result};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::polling::Advance;
use crate::memory::Span;
use crate::memory::operands::Operands;
use crate::record::{Stopwatch, Subject};
use crate::sync::Ordering;
use crate::transport::{ChannelKind, TrafficClass};

/// How long a failed call waits for peers to let go of its buffers, before it ends without them.
const BUFFER_RELEASE_TIMEOUT: Duration = Duration::from_millis(20);

/// A killed rank's GPU may write to our slots for this long, if a forked child keeps its CUDA
/// context alive.
const DEVICE_QUARANTINE: Duration = Duration::from_secs(1);

enum Runs {
    OneHost(Box<ShmRun>),
    /// One run for the even-numbered calls and one for the odd. Each has pipes of its own, so
    /// neither blocks the other at a rank that is running only one of them.
    MultiHost(Box<[ProgramRun; 2]>),
}

pub(super) struct Runner {
    runs: Runs,
    pub current: Option<Box<Queued>>,
    pub ahead: Option<Box<Queued>>,
    /// On one host, during a call on CUDA memory.
    cuda_state: Option<CudaState>,
    failed_at: Option<Instant>,
    /// For the even calls and the odd ones.
    stopwatches: [Stopwatch; 2],
}

impl Runner {
    pub fn new(group: &GroupState) -> Self {
        let runs = match &group.multi_host {
            None => Runs::OneHost(Box::new(ShmRun::new(group.rank, group.size()))),
            Some(multi_host) => {
                let run = |channel_kind| ProgramRun::new(group, multi_host.slicing, channel_kind);
                Runs::MultiHost(Box::new([ChannelKind::EvenCalls, ChannelKind::OddCalls].map(run)))
            }
        };
        Self {
            runs,
            current: None,
            ahead: None,
            cuda_state: None,
            failed_at: None,
            stopwatches: Default::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        match &self.runs {
            Runs::OneHost(run) => !run.is_active(),
            Runs::MultiHost(runs) => !runs.iter().any(ProgramRun::is_active),
        }
    }

    /// Enters a blocking call, unless that has been done, and polls it. On one host it spins up to
    /// `spins` times.
    #[inline]
    pub fn poll_spinning(
        &mut self,
        group: &GroupState,
        (seq, call): (u64, &Checked),
        tables: impl Iterator<Item = u64>,
        operands: Operands<'_>,
        spins: u32,
    ) -> Result<Advance, Failed> {
        self.time_if_long(group, seq, call, operands);
        let advance = match &mut self.runs {
            Runs::OneHost(run) => {
                if !run.is_active() {
                    run.enter(group, seq, call, tables, operands.input, None)?;
                }
                run.poll_spinning(group, operands, spins)
            }
            Runs::MultiHost(runs) => {
                let run = &mut runs[seq as usize % 2];
                let buffers = ProgramOperands { on_host: operands, on_device: None };
                if !run.is_active() {
                    run.enter(group, seq, call, tables, buffers)?;
                }
                run.poll(group, buffers)
            }
        }?;
        self.time_if_pending(group, seq, call, advance);
        Ok(advance)
    }

    /// Enters a queued call, unless that has been done, and polls it.
    pub fn advance(&mut self, group: &GroupState, queued: &mut Queued) -> Result<Advance, Failed> {
        if self.failed_at.is_some() {
            return Err(Failed);
        }
        let is_new = !std::mem::replace(&mut queued.has_entered, true);
        let (seq, call, mut operands) = (queued.seq, &queued.call, queued.operands());
        let tables = queued.tables.iter().copied();
        self.time_if_long(group, seq, call, operands);
        let advance = match (&mut self.runs, queued.on_device()) {
            (Runs::OneHost(run), Some(operands)) => {
                let cuda_state =
                    self.cuda_state.get_or_insert_with(|| CudaState::new(group, operands.device));
                if !run.is_active() {
                    if !group.must_fail(seq) && cuda_state.awaits_device_pool(group) {
                        return Ok(Advance::Stuck);
                    }
                    run.enter_on_device(
                        group,
                        (seq, call),
                        tables,
                        (cuda_state, operands.input.len()),
                    )?;
                }
                run.poll(group, &mut CudaExecutor { cuda_state, operands })
            }
            (Runs::OneHost(run), None) => {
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
            (Runs::MultiHost(_), _) if group.must_fail(seq) => Err(Failed),
            (Runs::MultiHost(runs), on_device) => {
                let (run, buffers) =
                    (&mut runs[seq as usize % 2], ProgramOperands { on_host: operands, on_device });
                if is_new {
                    run.enter(group, seq, call, tables, buffers)?;
                }
                run.poll(group, buffers)
            }
        }?;
        self.time_if_pending(group, seq, call, advance);
        Ok(advance)
    }

    /// Before a poll: starts the stopwatch of a long call. Reading the clock would show in the time
    /// of a short one.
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

    /// After a poll: if the call has not ended, records whom it is waiting for.
    #[inline]
    fn time_if_pending(&mut self, group: &GroupState, seq: u64, call: &Checked, advance: Advance) {
        #[cfg(test)]
        super::tests::panic_if_asked(group);
        let awaited = match (advance, &self.runs) {
            (Advance::Done, _) => return,
            (Advance::Moved, _) => None,
            (Advance::Stuck, Runs::OneHost(run)) => run.awaited(group),
            // The waits of a call that runs ahead would count the same time twice.
            _ if group.finished.load(Ordering::Acquire) + 1 != seq => None,
            (Advance::Stuck, Runs::MultiHost(runs)) => runs[seq as usize % 2].awaited(),
        };
        let subject = Subject::collective(seq, call.signature);
        self.stopwatches[seq as usize % 2].run(&group.flight_recorder, subject, awaited);
    }

    /// Polls the call that runs ahead, and returns whether it moved. Its outcome is reported only
    /// when its turn comes.
    pub fn advance_ahead(&mut self, group: &GroupState) -> bool {
        let Some(mut ahead) = self.ahead.take() else {
            return false;
        };
        let advance = Failed::on_panic(group, || self.advance(group, &mut ahead));
        self.ahead = Some(ahead);
        matches!(advance, Ok(Advance::Moved))
    }

    /// Whether the last poll found work under way on the GPU.
    pub fn awaits_device(&self) -> bool {
        match &self.runs {
            Runs::OneHost(_) => {
                self.cuda_state.as_ref().is_some_and(|cuda_state| !cuda_state.is_idle())
            }
            Runs::MultiHost(runs) => runs.iter().any(ProgramRun::awaits_device),
        }
    }

    /// Before a sleep: has the awaited sockets signal the notifier. Returns whether the sleep must
    /// be short.
    pub fn listen(&self, group: &GroupState) -> bool {
        let (Runs::MultiHost(runs), Some(multi_host)) = (&self.runs, &group.multi_host) else {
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
        if call.writes_output && call.signature.has_dtype(DType::Bool) {
            output.make_bools_valid();
        }
        let subject = Subject::collective(seq, call.signature);
        self.stopwatches[seq as usize % 2].stop(&group.flight_recorder, subject, outcome.is_ok());
        let outcome = outcome.map_err(|Failed| self.give_up(group, seq, call));
        self.cuda_state = None;
        group.finished.store(seq, Ordering::Release);
        outcome
    }

    #[cold]
    fn give_up(&mut self, group: &GroupState, seq: u64, call: &Checked) -> Error {
        // The GPU may still work for the call that runs ahead, which then stops the traffic class
        // itself.
        if !matches!(&self.runs, Runs::MultiHost(runs) if runs[(seq as usize + 1) % 2].cuda_executor().is_some())
        {
            group.stop(TrafficClass::Collectives);
        }
        let lease = match &mut self.runs {
            Runs::OneHost(run) => run.abandon(),
            Runs::MultiHost(runs) => runs[seq as usize % 2].abandon(),
        };
        if let Some(lease) = lease {
            let least = if self.cuda_state.is_some() { DEVICE_QUARANTINE } else { Duration::ZERO };
            group.quarantine_for(least, TrafficClass::Collectives, lease);
        }
        group.error(&group.label(call.signature.name(), Some(seq)))
    }

    /// Returns false while it is worth waiting for the peers, or the GPU, to let go of a failed
    /// call's buffers.
    pub fn reclaim_buffers(&mut self, group: &GroupState, queued: &mut Queued) -> bool {
        let on_device = match &self.runs {
            Runs::OneHost(_) => self.cuda_state.as_ref().map(CudaState::unfinished),
            Runs::MultiHost(runs) => {
                runs[queued.seq as usize % 2].cuda_executor().map(CudaProgramExecutor::unfinished)
            }
        };
        if let Some((events, task)) = on_device.zip(queued.task_mut()) {
            match group.await_device_work(events, &mut self.failed_at) {
                None => return false,
                Some(true) => {}
                Some(false) => {
                    group.quarantine(TrafficClass::Collectives, task.quarantine_borrows())
                }
            }
            self.failed_at = None;
            return true;
        }
        let is_exposed = matches!(&self.runs, Runs::OneHost(run) if run.has_exposed_buffers(group));
        let Some(task) = queued.task_mut().filter(|_| is_exposed) else {
            return true;
        };
        group.stop(TrafficClass::Collectives);
        if !group.have_all_stopped(TrafficClass::Collectives) {
            if self.failed_at.get_or_insert_with(Instant::now).elapsed() < BUFFER_RELEASE_TIMEOUT {
                return false;
            }
            group.quarantine(TrafficClass::Collectives, task.quarantine_borrows());
        }
        self.failed_at = None;
        true
    }
}
