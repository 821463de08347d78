//! Chooses a group's [`Algorithm`], and drives the current collective with it. Across hosts it also
//! runs the next collective ahead of its turn.

use std::time::{Duration, Instant};

use allfold_kernels::DType;
use allfold_proto::call::Checked;
use allfold_proto::shm::tuning::CELL_BYTES;

use super::queued::Queued;
use crate::collective::one_host::OneHost;
use crate::collective::program::run::ProgramRun;
use crate::collective::{Algorithm, CallContext};
use crate::error::{Error, Result};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::polling::Advance;
use crate::memory::Span;
use crate::record::{Stopwatch, Subject};
use crate::sync::Ordering;
use crate::transport::{ChannelKind, TrafficClass};

/// How long a failed call waits for peers to let go of its buffers, before it ends without them.
const BUFFER_RELEASE_TIMEOUT: Duration = Duration::from_millis(20);

enum Algorithms {
    OneHost(Box<OneHost>),
    /// One run for the even-numbered calls and one for the odd. Each has its own channel, so
    /// neither blocks the other at a rank that is running only one of them.
    MultiHost(Box<[ProgramRun; 2]>),
}

impl Algorithms {
    /// The one that runs call number `seq`.
    fn of(&mut self, seq: u64) -> &mut dyn Algorithm {
        match self {
            Self::OneHost(algorithm) => &mut **algorithm,
            Self::MultiHost(runs) => &mut runs[seq as usize % 2],
        }
    }
}

pub(super) struct Runner {
    algorithms: Algorithms,
    pub current: Option<Box<Queued>>,
    pub ahead: Option<Box<Queued>>,
    failed_at: Option<Instant>,
    /// For the even calls and the odd ones.
    stopwatches: [Stopwatch; 2],
}

impl Runner {
    pub fn new(group: &GroupState) -> Self {
        let algorithms = match &group.multi_host {
            None => Algorithms::OneHost(Box::new(OneHost::new(group))),
            Some(_) => {
                let run = |channel_kind| ProgramRun::new(group, channel_kind);
                let runs = [ChannelKind::EvenCalls, ChannelKind::OddCalls].map(run);
                Algorithms::MultiHost(Box::new(runs))
            }
        };
        let (current, ahead, failed_at, stopwatches) = Default::default();
        Self { algorithms, current, ahead, failed_at, stopwatches }
    }

    pub fn is_idle(&mut self) -> bool {
        !(0..2).any(|seq| self.algorithms.of(seq).is_active())
    }

    /// Starts a call, unless it `has_started`, and polls it.
    #[inline(always)]
    pub fn poll(
        &mut self,
        cx: CallContext<'_>,
        tables: impl Iterator<Item = u64>,
        has_started: &mut bool,
    ) -> Result<Advance, Failed> {
        let stopwatch = &mut self.stopwatches[cx.seq as usize % 2];
        // This is the hot path, so it makes no virtual call.
        match &mut self.algorithms {
            Algorithms::OneHost(it) => drive(&mut **it, cx, tables, has_started, stopwatch),
            Algorithms::MultiHost(runs) => {
                drive(&mut runs[cx.seq as usize % 2], cx, tables, has_started, stopwatch)
            }
        }
    }

    /// [`poll`](Self::poll) for a queued call.
    pub fn advance(&mut self, group: &GroupState, queued: &mut Queued) -> Result<Advance, Failed> {
        if self.failed_at.is_some() {
            return Err(Failed);
        }
        let Queued { seq, call, tables, origin, has_started } = queued;
        let (operands, task) = (origin.operands(), origin.task());
        let cx = CallContext { group, seq: *seq, call, operands, task, spins: None };
        self.poll(cx, tables.iter().copied(), has_started)
    }

    /// Polls the call that runs ahead, and returns whether it moved. Its outcome is reported only
    /// when its turn comes.
    pub fn advance_ahead(&mut self, group: &GroupState) -> bool {
        let Some(mut ahead) = self.ahead.take() else { return false };
        let advance = Failed::on_panic(group, || self.advance(group, &mut ahead));
        self.ahead = Some(ahead);
        matches!(advance, Ok(Advance::Moved))
    }

    /// Whether the last poll found work under way on the GPU.
    pub fn awaits_device(&mut self) -> bool {
        (0..2).any(|seq| self.algorithms.of(seq).awaits_device())
    }

    /// Before a sleep: has the awaited sockets signal the notifier. Returns whether the sleep must
    /// be short.
    pub fn listen(&mut self, group: &GroupState) -> bool {
        self.algorithms.of(0).listen(group) | self.algorithms.of(1).listen(group)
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
        group.finished.store(seq, Ordering::Release);
        outcome
    }

    #[cold]
    fn give_up(&mut self, group: &GroupState, seq: u64, call: &Checked) -> Error {
        group.recall_loans();
        // The GPU may still work for the call that runs ahead, which then stops the traffic class
        // itself.
        if self.ahead.is_none() || self.algorithms.of(seq + 1).device_work().is_none() {
            group.stop(TrafficClass::Collectives);
        }
        self.algorithms.of(seq).abort(group);
        group.error(&group.label(call.signature.name(), Some(seq)))
    }

    /// Returns false while it is worth waiting for the peers, or the GPU, to let go of a failed
    /// call's buffers.
    pub fn reclaim_buffers(&mut self, group: &GroupState, queued: &mut Queued) -> bool {
        let algorithm = self.algorithms.of(queued.seq);
        let Some(task) = queued.origin.task_mut() else { return true };
        let is_released = if let Some(events) = algorithm.device_work() {
            group.await_device_work(events, &mut self.failed_at)
        } else if algorithm.has_exposed_buffers(group) {
            group.stop(TrafficClass::Collectives);
            let have_stopped = group.have_all_stopped(TrafficClass::Collectives);
            let waited = self.failed_at.get_or_insert_with(Instant::now).elapsed();
            (have_stopped || waited >= BUFFER_RELEASE_TIMEOUT).then_some(have_stopped)
        } else {
            return true;
        };
        let Some(is_released) = is_released else { return false };
        if !is_released {
            group.quarantine(TrafficClass::Collectives, task.quarantine_borrows());
        }
        self.failed_at = None;
        true
    }
}

/// Starts and polls a call, and times it for the flight recorder.
#[inline(always)]
fn drive(
    algorithm: &mut impl Algorithm,
    cx: CallContext<'_>,
    tables: impl Iterator<Item = u64>,
    has_started: &mut bool,
    stopwatch: &mut Stopwatch,
) -> Result<Advance, Failed> {
    let CallContext { group, seq, call, operands, .. } = cx;
    let (recorder, subject) = (&group.flight_recorder, || Subject::collective(seq, call.signature));
    // Reading the clock would show in the time of a short call, so that is timed only if it waits.
    let is_long = operands.input.len().max(operands.output.len()) > CELL_BYTES;
    if (is_long || recorder.is_detailed()) && !stopwatch.is_running() {
        stopwatch.run(recorder, subject(), None);
    }
    if !*has_started {
        match algorithm.start(cx, tables)? {
            Advance::Moved => *has_started = true,
            other => return Ok(other),
        }
    }
    let mut advance = algorithm.poll(cx)?;
    // A call that runs ahead must not fail the one before it.
    if advance == Advance::Stuck && group.has_absent_member() && cx.has_its_turn() {
        advance = check_absences(algorithm, cx)?;
    }
    if let Some(rank) = algorithm.take_late_rank() {
        stopwatch.charge(recorder, subject(), rank);
    }
    #[cfg(test)]
    super::tests::panic_if_asked(group);
    if advance != Advance::Done {
        // The waits of a call that runs ahead would count the same time twice.
        let waits = advance == Advance::Stuck && cx.has_its_turn();
        stopwatch.run(recorder, subject(), algorithm.awaited(group).filter(|_| waits));
    }
    Ok(advance)
}

/// For a call that is stuck: declares a verdict if it needs a rank that is absent.
#[cold]
#[inline(never)]
fn check_absences(algorithm: &mut dyn Algorithm, cx: CallContext<'_>) -> Result<Advance, Failed> {
    let Some(rank) = algorithm.needed_absent_rank(cx.group) else { return Ok(Advance::Stuck) };
    // The rank may have delivered its part since the last poll, just before it went.
    let advance = algorithm.poll(cx)?;
    if advance == Advance::Stuck && algorithm.needed_absent_rank(cx.group) == Some(rank) {
        cx.group.declare_absent(rank);
        return Err(Failed);
    }
    Ok(advance)
}
