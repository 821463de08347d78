//! A group's collectives, which run one at a time in the order of their numbers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::cells::Cells;
use super::lane::{Advance, Backlog, Lane, Stall};
use super::mover::Operands;
use super::run::{Failed, Run};
use super::task::Task;
use super::team::Team;
use super::{export, quick};
use crate::buffer::Span;
use crate::element::DType;
use crate::error::{Error, ErrorKind, Result};
use crate::link::Channel;
use crate::plan::{Call, Checked, Collective, Posted};
use crate::sync::{AtomicU64, AtomicUsize, Mutex, Ordering};

/// How long a failed call waits for peers to let go of its buffers, before it ends without them.
const LET_GO: Duration = Duration::from_millis(20);

pub(crate) struct Collectives {
    /// The number of the last call that was made.
    issued: AtomicU64,
    /// Async calls that have not begun, by number. Blocking calls wait on their own threads.
    queue: Mutex<VecDeque<Queued>>,
    async_calls: AtomicUsize,
    runner: Mutex<Runner>,
    /// The call that the watch thread last saw, and for how long.
    age: Mutex<(u64, Duration)>,
}

struct Queued {
    seq: u64,
    call: Checked,
    tables: Vec<u64>,
    /// A refusal has none. It stands in for its call, so that the peers hear of it.
    task: Option<Task>,
}

struct Runner {
    run: Run,
    /// The async call that `run` is on.
    current: Option<Queued>,
    failed_at: Option<Instant>,
}

impl Collectives {
    pub fn new(rank: usize, size: usize) -> Self {
        Self {
            issued: AtomicU64::new(0),
            queue: Mutex::default(),
            async_calls: AtomicUsize::new(0),
            runner: Mutex::new(Runner {
                run: Run::new(rank, size),
                current: None,
                failed_at: None,
            }),
            age: Mutex::default(),
        }
    }

    /// The number must go to a call or a refusal, or the group waits for it until its deadline.
    #[inline]
    pub fn next_seq(&self) -> u64 {
        self.issued.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn push(&self, queued: Queued) {
        let mut queue = self.queue.lock();
        let index = queue.partition_point(|other| other.seq < queued.seq);
        queue.insert(index, queued);
        self.async_calls.fetch_add(1, Ordering::SeqCst);
    }

    /// Takes the next async call if its turn has come, and its stream has reached it.
    fn take_next(&self, team: &Team) -> Option<Queued> {
        let mut queue = self.queue.lock();
        let next = queue.front_mut().filter(|next| is_turn_of(team, next.seq))?;
        let mut skipped = None;
        if let Some(task) = next.task.as_mut().filter(|_| !team.dooms(next.seq))
            && let Err(error) = task.start()?
        {
            next.call = Checked::refusal(next.call.collective);
            next.tables.clear();
            skipped = next.task.take().map(|task| (task, error));
        }
        let next = queue.pop_front();
        drop(queue);
        if let Some((task, error)) = skipped {
            task.finish(Err(error));
        }
        next
    }
}

#[inline]
fn is_turn_of(team: &Team, seq: u64) -> bool {
    team.finished.load(Ordering::Acquire) + 1 == seq
}

impl Runner {
    /// Tidies up after a call, good or bad, and gives the next one its turn.
    #[inline]
    fn end(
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
        let outcome = outcome.map_err(|Failed| self.give_up(team, seq, call));
        team.finished.store(seq, Ordering::Release);
        outcome
    }

    #[cold]
    fn give_up(&mut self, team: &Team, seq: u64, call: &Checked) -> Error {
        team.stop(Channel::Collectives);
        if let Some(lease) = self.run.abandon() {
            team.detain(Channel::Collectives, lease);
        }
        team.error(&team.label(call.signature.name(), Some(seq)))
    }

    fn advance(&mut self, team: &Team, queued: &mut Queued) -> Result<Advance, Failed> {
        if self.failed_at.is_some() {
            return Err(Failed);
        }
        let operands = queued.operands();
        if !self.run.is_active() {
            let exposed =
                queued.task.as_ref().and_then(|task| export::expose(team, &queued.call, task));
            let tables = queued.tables.iter().copied();
            self.run.enter(team, queued.seq, &queued.call, tables, operands.input, exposed)?;
        }
        self.run.poll(team, operands)
    }

    /// Returns false while it is worth waiting for the peers to let go of a failed call's buffers.
    fn reclaim_buffers(&mut self, team: &Team, queued: &mut Queued) -> bool {
        let Some(task) = queued.task.as_mut().filter(|_| self.run.has_exposed_buffers(team)) else {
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

impl Queued {
    fn operands(&self) -> Operands<'_> {
        Operands {
            input: self.task.as_ref().map_or(Span::EMPTY, Task::input),
            output: self.task.as_ref().map_or(Span::EMPTY, Task::output),
        }
    }
}

impl Backlog for Collectives {
    const CHANNEL: Channel = Channel::Collectives;

    fn advance(&self, team: &Team) -> Advance {
        if !self.has_async_calls() {
            return Advance::Done;
        }
        let mut runner = self.runner.lock();
        let was_running = runner.current.is_some();
        let Some(mut queued) = runner.current.take().or_else(|| self.take_next(team)) else {
            return if self.has_async_calls() { Advance::Stuck } else { Advance::Done };
        };
        let outcome = match runner.advance(team, &mut queued) {
            Ok(Advance::Done) => Ok(()),
            Err(Failed) if runner.reclaim_buffers(team, &mut queued) => Err(Failed),
            pending => {
                runner.current = Some(queued);
                let is_stuck = was_running && !matches!(pending, Ok(Advance::Moved));
                return if is_stuck { Advance::Stuck } else { Advance::Moved };
            }
        };
        let outcome = runner.end(team, queued.seq, &queued.call, queued.operands().output, outcome);
        // Still under the lock, so that calls are seen to end in order.
        if let Some(task) = queued.task {
            task.finish(outcome);
        }
        self.async_calls.fetch_sub(1, Ordering::SeqCst);
        drop(runner);
        team.ring(Channel::Collectives, 0..team.size());
        Advance::Moved
    }

    #[inline]
    fn has_async_calls(&self) -> bool {
        self.async_calls.load(Ordering::SeqCst) > 0
    }

    fn stall(&self, team: &Team, older: Duration) -> Option<Stall> {
        let seq = team.finished.load(Ordering::Acquire) + 1;
        if seq > self.issued.load(Ordering::Relaxed) {
            return None;
        }
        let mut age = self.age.lock();
        *age = (seq, if age.0 == seq { age.1 + older } else { Duration::ZERO });

        let cells = Cells(team, seq);
        let (name, on) = match cells.signature(team.rank) {
            None => {
                let queue = self.queue.lock();
                (queue.front().map_or("a call", |next| next.call.signature.name()), vec![team.rank])
            }
            Some(own) => (own.name(), awaited_ranks(team, seq)),
        };
        Some(Stall { id: seq, call: team.label(name, Some(seq)), on, age: age.1 })
    }

    fn stop_if_idle(&self, team: &Team) {
        if let Some(runner) = self.runner.try_lock()
            && !runner.run.is_active()
            && team.dooms(team.finished.load(Ordering::Acquire) + 1)
        {
            team.stop(Channel::Collectives);
        }
    }
}

/// The ranks that have not entered the call; or else those that have served the least of it.
fn awaited_ranks(team: &Team, seq: u64) -> Vec<usize> {
    let progress = |rank: usize| {
        let mailbox = &team.mailboxes[rank];
        (mailbox.last_entered() >= seq).then(|| mailbox.served().get())
    };
    let standings: Vec<_> = team.others().map(|rank| (rank, progress(rank))).collect();
    let least = standings.iter().map(|standing| standing.1).min();
    let last = standings.iter().filter(|standing| Some(standing.1) == least);
    let ranks: Vec<_> = last.map(|standing| standing.0).collect();
    if ranks.is_empty() { vec![team.rank] } else { ranks }
}

impl Lane<Collectives> {
    /// Runs a blocking call on this thread.
    #[inline(always)]
    pub fn call(&self, call: &Call<'_>, checked: &Checked, operands: Operands<'_>) -> Result<()> {
        let (team, seq) = (&*self.team, self.backlog.next_seq());
        if is_turn_of(team, seq) && quick::all_reduce(team, seq, checked, operands).is_some() {
            team.finished.store(seq, Ordering::Release);
            team.ring(Channel::Collectives, 0..team.size());
            return Ok(());
        }
        // Copies, so that the originals can stay in registers on the way above.
        self.see_through(seq, &{ *call }, &checked.clone(), &{ operands })
    }

    #[inline(never)]
    fn see_through(
        &self,
        seq: u64,
        call: &Call<'_>,
        checked: &Checked,
        &operands: &Operands<'_>,
    ) -> Result<()> {
        let team = &*self.team;
        if self.has_suspended_call() {
            let cause = Error::invalid("it was made while another was suspended for a signal");
            return Err(self.refuse(seq, call.collective, cause));
        }
        let mut outcome = None;
        let mut step = |spins: u32| {
            if !is_turn_of(team, seq) {
                return match self.backlog.advance(team) {
                    Advance::Done if !is_turn_of(team, seq) => Advance::Stuck,
                    Advance::Stuck => Advance::Stuck,
                    _ => Advance::Moved,
                };
            }
            let mut runner = self.backlog.runner.lock();
            let run = &mut runner.run;
            let entered = match run.is_active() {
                true => Ok(()),
                false => run.enter(
                    team,
                    seq,
                    checked,
                    call.tables(checked, team.size()),
                    operands.input,
                    None,
                ),
            };
            let polled = entered.and_then(|()| run.hurry(team, operands, spins));
            let ended = match polled {
                Ok(Advance::Done) => Ok(()),
                Ok(pending) => return pending,
                Err(failed) => Err(failed),
            };
            outcome = Some(runner.end(team, seq, checked, operands.output, ended));
            drop(runner);
            team.ring(Channel::Collectives, 0..team.size());
            Advance::Done
        };
        let spins = if team.is_crowded { 0 } else { quick::SPINS };
        if step(spins) != Advance::Done && self.block(|| step(0)) {
            let call = team.label(checked.signature.name(), Some(seq));
            let message = format!("{call} was interrupted, which aborts the group");
            return Err(Error::new(ErrorKind::Interrupted, message));
        }
        outcome.unwrap_or(Ok(()))
    }

    /// Queues an async call under a number from `next_seq`. Its node must have been launched.
    pub fn submit(&self, seq: u64, call: &Call<'_>, checked: Checked, task: Task) {
        let tables = call.tables(&checked, self.team.size()).collect();
        self.backlog.push(Queued { seq, call: checked, tables, task: Some(task) });
        self.notice_queued();
    }

    /// Spends a number on a call that this rank will not make, and returns the error for it.
    #[cold]
    pub fn refuse(&self, seq: u64, collective: Collective, cause: Error) -> Error {
        let label = self.team.label(collective.name(), Some(seq));
        let error = match self.team.dooms(seq) {
            true => self.team.error(&label),
            false => cause.within(format_args!("{label} was refused")),
        };
        let call = Checked::refusal(collective);
        self.backlog.push(Queued { seq, call, tables: Vec::new(), task: None });
        // Posted at once if it can be, as the program may be about to exit with the error.
        self.backlog.advance(&self.team);
        self.notice_queued();
        error
    }
}
