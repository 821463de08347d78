//! A blocking collective, which runs on its caller's thread.

use std::sync::{Arc, OnceLock};

use super::queued::{Origin, Queued};
use super::{Collectives, is_turn_of};
use crate::buffer::Lent;
use crate::engine::failed::Failed;
use crate::engine::lane::{Advance, Backlog, Lane};
use crate::engine::near::mover::Operands;
use crate::engine::near::quick;
use crate::error::{Error, ErrorKind, Result};
use crate::link::Channel;
use crate::plan::{Call, Checked};
use crate::record::Subject;
use crate::stream::Limit;
use crate::sync::Ordering;

impl Lane<Collectives> {
    #[inline(always)]
    pub fn call(&self, call: &Call<'_>, checked: &Checked, operands: Operands<'_>) -> Result<()> {
        let (team, seq) = (&*self.team, self.next_seq());
        if is_turn_of(team, seq) {
            let outcome = Failed::on_panic(
                team,
                #[inline(always)]
                || Ok(quick::collective(team, seq, checked, operands)),
            );
            if let Ok(Some(())) = outcome {
                team.logbook.note_brief(Subject::collective(seq, checked.signature));
                team.finished.store(seq, Ordering::Release);
                team.ring_all(Channel::Collectives);
                return Ok(());
            }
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
        let (mut outcome, mut has_entered) = (None, false);
        let mut step = |spins: u32| {
            if !is_turn_of(team, seq) {
                return match self.backlog.advance(team) {
                    Advance::Done if !is_turn_of(team, seq) => Advance::Stuck,
                    Advance::Stuck => Advance::Stuck,
                    _ => Advance::Moved,
                };
            }
            let mut runner = self.backlog.runner.lock();
            let tables = call.tables(checked, team.size());
            has_entered = true;
            let poll = || runner.hurry(team, (seq, checked), tables, operands, spins);
            let ended = match Failed::on_panic(team, poll) {
                Ok(Advance::Done) => Ok(()),
                Ok(pending) => return pending,
                Err(failed) => Err(failed),
            };
            outcome = Some(runner.end(team, seq, checked, operands.output, ended));
            drop(runner);
            team.ring_all(Channel::Collectives);
            Advance::Done
        };
        let spins = if team.is_crowded { 0 } else { quick::SPINS };
        if step(spins) != Advance::Done {
            let _ = self.wait(&mut Limit::until_check(), || step(0));
        }
        outcome.unwrap_or_else(|| {
            let tables = call.tables(checked, team.size()).collect();
            self.queue_and_block((seq, checked, tables), operands, has_entered)
        })
    }

    /// For a call that waits long enough to meet its thread's interrupt check. That check may make
    /// calls which come after this one, so other threads, and those calls, must be able to run it.
    #[cold]
    fn queue_and_block(
        &self,
        (seq, call, tables): (u64, &Checked, Vec<u64>),
        operands: Operands<'_>,
        has_entered: bool,
    ) -> Result<()> {
        /// Takes the call back, should this thread unwind.
        struct Recall<'a>(&'a Lane<Collectives>, u64);
        impl Drop for Recall<'_> {
            fn drop(&mut self) {
                let &mut Self(Lane { team, backlog, .. }, seq) = self;
                team.abort("panicked in a blocking call");
                let mut runner = backlog.runner.lock();
                let mut queue = backlog.queue.lock();
                for queued in runner.current.iter_mut().chain(&mut *queue) {
                    if queued.seq == seq {
                        queued.origin = Origin::Refusal;
                    }
                }
            }
        }

        let (team, outcome) = (&*self.team, Arc::new(OnceLock::new()));
        // SAFETY: this function ends only once the outcome is set, which drops them, or by `Recall`.
        let (input, output) = unsafe { (Lent::new(operands.input), Lent::new(operands.output)) };
        let origin = Origin::Blocking { input, output, outcome: Arc::clone(&outcome) };
        let mut queued = Queued::new(seq, call.clone(), tables, origin);
        queued.has_entered = has_entered;
        let recall = Recall(self, seq);
        self.backlog.push(queued);
        let is_interrupted = self.block(|| match self.backlog.advance(team) {
            _ if outcome.get().is_some() => Advance::Done,
            Advance::Done => Advance::Stuck,
            pending => pending,
        });
        std::mem::forget(recall);
        outcome.get().filter(|_| !is_interrupted).cloned().unwrap_or_else(|| {
            let call = team.label(call.signature.name(), Some(seq));
            let message = format!("{call} was interrupted, which aborts the group");
            Err(Error::new(ErrorKind::Interrupted, message))
        })
    }
}
