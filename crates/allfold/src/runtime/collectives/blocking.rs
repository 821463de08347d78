//! A blocking collective, which runs on its caller's thread.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allfold_proto::call::{Call, Checked};

use super::pending::{Collectives, is_turn_of};
use super::queued::{Origin, Queued};
use crate::collective::CallContext;
use crate::collective::shm::quick;
use crate::error::{Error, ErrorKind, Result};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::polling::{Advance, SPINS};
use crate::memory::LentSpan;
use crate::memory::operands::Operands;
use crate::record::Subject;
use crate::runtime::op_queue::{OpQueue, PendingOps};
use crate::stream::Limit;
use crate::sync::Ordering;

type ReadTimeout = fn() -> Option<Duration>;

thread_local!(static READ_TIMEOUT: Cell<Option<ReadTimeout>> = const { Cell::new(None) });

/// Runs `body`, which makes one blocking collective under [`interruptible`](crate::interruptible).
/// If that call is queued, or has not ended by its first interrupt check, `read` gives its time-out.
/// This is for a time-out that takes longer to read than a small call takes to run.
#[inline]
pub fn with_lazy_timeout<R>(read: ReadTimeout, body: impl FnOnce() -> R) -> R {
    READ_TIMEOUT.set(Some(read));
    let outcome = body();
    READ_TIMEOUT.set(None);
    outcome
}

/// Reads the time-out that [`with_lazy_timeout`] has given this thread's call, once.
pub(crate) fn take_lazy_timeout() -> Option<Duration> {
    READ_TIMEOUT.take()?()
}

/// Gives the next call its turn.
#[inline(always)]
fn end_turn(group: &GroupState, seq: u64) {
    group.finished.store(seq, Ordering::Release);
    group.notify_all();
}

/// Aborts the group and takes the call back, should its thread unwind. [`Failed::on_panic`] would
/// keep the compiler from making a copy of the short cut for each collective, which costs 20 ns.
struct UnwindGuard<'a>(&'a OpQueue<Collectives>, u64);

impl Drop for UnwindGuard<'_> {
    #[cold]
    fn drop(&mut self) {
        let &mut Self(OpQueue { group, pending, .. }, seq) = self;
        group.abort("panicked in a blocking call");
        let (mut runner, mut queue) = (pending.runner.lock(), pending.queue.lock());
        match runner.current.iter_mut().chain(&mut *queue).find(|queued| queued.seq == seq) {
            Some(queued) => queued.origin = Origin::Refusal,
            None if is_turn_of(group, seq) => end_turn(group, seq),
            None => {}
        }
    }
}

impl OpQueue<Collectives> {
    /// Tries the short cut for small calls, and otherwise runs the call in full. If the operands
    /// `are_flat` as a rule, the short cut is compiled for contiguous ones alone, which is faster.
    #[inline(always)]
    pub fn call(
        &self,
        call: &Call<'_>,
        checked: &Checked,
        operands: Operands<'_>,
        are_flat: bool,
    ) -> Result<()> {
        let (group, seq) = (&*self.group, self.next_seq());
        let is_flat = operands.input.is_contiguous() && operands.output.is_contiguous();
        if is_turn_of(group, seq) && (is_flat || !are_flat) {
            let guard = UnwindGuard(self, seq);
            let outcome = quick::collective(group, seq, checked, operands);
            std::mem::forget(guard);
            if outcome.is_some() {
                group.flight_recorder.note_brief(Subject::collective(seq, checked.signature));
                end_turn(group, seq);
                return Ok(());
            }
        }
        // Pass copies, so that the short cut above can keep the originals in registers.
        self.run_to_end(seq, &{ *call }, &checked.clone(), &{ operands })
    }

    #[inline(never)]
    fn run_to_end(
        &self,
        seq: u64,
        call: &Call<'_>,
        checked: &Checked,
        &operands: &Operands<'_>,
    ) -> Result<()> {
        let group = &*self.group;
        let (mut outcome, mut has_started) = (None, false);
        let mut step = |spins: u32| {
            if !is_turn_of(group, seq) {
                return match self.pending.advance(group) {
                    Advance::Done if !is_turn_of(group, seq) => Advance::Stuck,
                    Advance::Stuck => Advance::Stuck,
                    _ => Advance::Moved,
                };
            }
            let mut runner = self.pending.runner.lock();
            let tables = call.tables(checked, group.size());
            let cx =
                CallContext { group, seq, call: checked, operands, task: None, spins: Some(spins) };
            let poll = || runner.poll(cx, tables, &mut has_started);
            let ended = match Failed::on_panic(group, poll) {
                Ok(Advance::Done) => Ok(()),
                Ok(pending) => return pending,
                Err(failed) => Err(failed),
            };
            outcome = Some(runner.end(group, seq, checked, operands.output, ended));
            drop(runner);
            group.notify_all();
            Advance::Done
        };
        let spins = if group.is_oversubscribed { 0 } else { SPINS };
        if step(spins) != Advance::Done {
            let _ = self.wait(&mut Limit::until_check(), || step(0));
        }
        let outcome = outcome.unwrap_or_else(|| {
            let tables = call.tables(checked, group.size()).collect();
            self.queue_and_block((seq, checked, tables), operands, has_started)
        });
        outcome.inspect_err(|_| group.await_record())
    }

    /// Queues a blocking call that has waited so long that its thread's interrupt check is due.
    /// That check may make calls which come after this one, so those calls, and other threads, must
    /// be able to run it.
    #[cold]
    fn queue_and_block(
        &self,
        (seq, call, tables): (u64, &Checked, Vec<u64>),
        operands: Operands<'_>,
        has_started: bool,
    ) -> Result<()> {
        if let Some(timeout) = take_lazy_timeout() {
            self.set_timeout_of(seq, timeout);
        }
        let (group, outcome) = (&*self.group, Arc::new(OnceLock::new()));
        // SAFETY: this function ends only once the outcome is set, which drops them, or by
        // `UnwindGuard`.
        let (input, output) =
            unsafe { (LentSpan::new(operands.input), LentSpan::new(operands.output)) };
        let origin = Origin::Blocking { input, output, outcome: Arc::clone(&outcome) };
        let mut queued = Queued::new(seq, call.clone(), tables, origin);
        queued.has_started = has_started;
        let guard = UnwindGuard(self, seq);
        self.pending.push(queued);
        let is_interrupted = self.block(|| match self.pending.advance(group) {
            _ if outcome.get().is_some() => Advance::Done,
            Advance::Done => Advance::Stuck,
            pending => pending,
        });
        std::mem::forget(guard);
        outcome.get().filter(|_| !is_interrupted).cloned().unwrap_or_else(|| {
            let call = group.label(call.signature.name(), Some(seq));
            let message = format!("{call} was interrupted, which aborts the group");
            Err(Error::new(ErrorKind::Interrupted, message))
        })
    }
}
