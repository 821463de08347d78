//! The queue of a group's unfinished collectives: numbering them, and giving each its turn.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use allfold_proto::call::{Call, CallName, Checked, Posted};

use super::queued::{Origin, Queued};
use super::runner::Runner;
use crate::collective::shm::cells::PostedCalls;
use crate::error::{Error, Result};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::polling::Advance;
use crate::group::status_query::StatusQuery;
use crate::memory::task::Task;
use crate::runtime::op_queue::{OpQueue, PendingOps, Stall};
use crate::stream::{Stream, is_in_interrupt_check};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Mutex, Ordering, RunLock};
use crate::transport::TrafficClass;

pub(crate) struct Collectives {
    /// The number of the last call that was made.
    issued: AtomicU64,
    /// Blocking calls that are still waiting for their stream, and have no number yet.
    unnumbered: AtomicUsize,
    /// Queued calls that have not begun, by number. Most blocking calls stay on their own threads.
    pub(super) queue: Mutex<VecDeque<Box<Queued>>>,
    async_calls: AtomicUsize,
    pub(super) runner: RunLock<Runner>,
    /// The last call that could not start early, because the one before it still has its buffers.
    held_back: AtomicU64,
    awaits_device: AtomicBool,
    /// The call that the watch thread last saw, and for how long.
    age: Mutex<(u64, Duration)>,
    /// The time-outs of calls that have their own, by number. Some of those calls may have ended.
    timeouts: Mutex<BTreeMap<u64, Duration>>,
}

impl Collectives {
    pub fn new(group: &GroupState) -> Self {
        Self {
            issued: AtomicU64::new(0),
            unnumbered: AtomicUsize::new(0),
            queue: Mutex::default(),
            async_calls: AtomicUsize::new(0),
            runner: RunLock::new(Runner::new(group)),
            held_back: AtomicU64::new(0),
            awaits_device: AtomicBool::new(false),
            age: Mutex::default(),
            timeouts: Mutex::default(),
        }
    }

    /// Returns how many queued calls are ahead of it.
    pub(super) fn push(&self, queued: Box<Queued>) -> usize {
        let mut queue = self.queue.lock();
        let index = queue.iter().rposition(|other| other.seq < queued.seq).map_or(0, |it| it + 1);
        queue.insert(index, queued);
        self.async_calls.fetch_add(1, Ordering::SeqCst);
        index
    }

    /// Takes out the first call if `is_next` accepts its number, and `start` then starts it. That may
    /// call the CUDA driver, so the queue is unlocked meanwhile. The caller holds the runner, so no
    /// other thread takes the call behind it.
    fn take_if(
        &self,
        is_next: impl FnOnce(u64) -> bool,
        start: impl FnOnce(&mut Queued) -> Option<()>,
    ) -> Option<Box<Queued>> {
        let mut queue = self.queue.lock();
        queue.front().filter(|first| is_next(first.seq))?;
        let mut next = queue.pop_front()?;
        drop(queue);
        if start(&mut next).is_none() {
            self.queue.lock().push_front(next);
            return None;
        }
        Some(next)
    }

    /// Takes the next async call if its turn has come, and its stream has reached it.
    fn take_next(&self, group: &GroupState) -> Option<Box<Queued>> {
        let start = |next: &mut Queued| {
            if !group.must_fail(next.seq)
                && let Some(task) = next.origin.task_mut()
                && let Err(error) = task.start()?
            {
                let name = next.call.signature.call_name();
                next.call = Checked::refusal(name.unwrap_or(next.call.collective.into()));
                next.tables.clear();
                std::mem::replace(&mut next.origin, Origin::Refusal).finish(Err(error));
            }
            Some(())
        };
        self.take_if(|seq| is_turn_of(group, seq), start)
    }

    /// Takes the call after `running` to start it early, if nothing but `running` holds it back.
    fn take_ahead(&self, running: &Queued) -> Option<Box<Queued>> {
        let is_next = |seq| seq == running.seq + 1 && seq != self.held_back.load(Ordering::Relaxed);
        self.take_if(is_next, |next| {
            if !next.origin.task_mut()?.start_behind(running.origin.task()?)? {
                self.held_back.store(next.seq, Ordering::Relaxed);
                return None;
            }
            Some(())
        })
    }
}

#[inline]
pub(super) fn is_turn_of(group: &GroupState, seq: u64) -> bool {
    group.finished.load(Ordering::Acquire) + 1 == seq
}

impl PendingOps for Collectives {
    fn advance(&self, group: &GroupState) -> Advance {
        if !self.has_async_calls() {
            return Advance::Done;
        }
        let mut runner = self.runner.lock();
        let was_running = runner.current.is_some();
        let Some(mut queued) = runner.current.take().or_else(|| self.take_next(group)) else {
            let is_behind_device =
                |next: &Queued| next.origin.task().is_some_and(Task::awaits_device);
            let awaits_device =
                self.queue.lock().front().is_some_and(|next| is_behind_device(next));
            self.awaits_device.store(awaits_device, Ordering::Relaxed);
            return if self.has_async_calls() { Advance::Stuck } else { Advance::Done };
        };
        let outcome = match Failed::on_panic(group, || runner.advance(group, &mut queued)) {
            Ok(Advance::Done) => Ok(()),
            Err(Failed) if runner.reclaim_buffers(group, &mut queued) => Err(Failed),
            pending => {
                if group.multi_host.is_some() && runner.ahead.is_none() {
                    runner.ahead = self.take_ahead(&queued);
                }
                runner.current = Some(queued);
                let has_moved =
                    runner.advance_ahead(group) || matches!(pending, Ok(Advance::Moved));
                self.awaits_device.store(runner.awaits_device(), Ordering::Relaxed);
                let is_stuck = was_running && !has_moved;
                return if is_stuck { Advance::Stuck } else { Advance::Moved };
            }
        };
        let outcome =
            runner.end(group, queued.seq, &queued.call, queued.origin.operands().output, outcome);
        runner.current = runner.ahead.take();
        // Still under the lock, so that calls are seen to end in order.
        queued.origin.finish(outcome);
        self.async_calls.fetch_sub(1, Ordering::SeqCst);
        drop(runner);
        group.notify_all();
        Advance::Moved
    }

    #[inline]
    fn has_async_calls(&self) -> bool {
        self.async_calls.load(Ordering::SeqCst) > 0
    }

    fn awaits_device(&self) -> bool {
        self.has_async_calls() && self.awaits_device.load(Ordering::Relaxed)
    }

    fn stall(&self, group: &GroupState, older: Duration) -> Option<Stall> {
        let seq = group.finished.load(Ordering::Acquire) + 1;
        if seq > self.issued.load(Ordering::Relaxed) {
            return None;
        }
        let mut age = self.age.lock();
        *age = (seq, if age.0 == seq { age.1 + older } else { Duration::ZERO });

        let own = match &group.multi_host {
            Some(multi_host) => multi_host.signature(seq),
            None => PostedCalls(group, seq).signature(group.rank),
        };
        let (name, on) = match own {
            None => {
                // The call is out of the queue while some thread tries to start it.
                let queue = self.queue.lock();
                let next = queue.front().filter(|next| next.seq == seq);
                (next.map_or("a call", |next| next.call.signature.name()), vec![group.rank])
            }
            Some(own) if self.awaits_device() => (own.name(), vec![group.rank]),
            Some(own) => (own.name(), awaited_ranks(group, seq)),
        };
        let timeout = self.timeouts.lock().get(&seq).copied().unwrap_or_else(|| group.timeout());
        Some(Stall {
            id: seq,
            call: group.label(name, Some(seq)),
            tag: None,
            on,
            age: age.1,
            timeout,
        })
    }

    fn listen(&self, group: &GroupState) -> bool {
        self.runner.lock().listen(group)
    }

    fn stop_if_idle(&self, group: &GroupState) {
        if let Some(mut runner) = self.runner.try_lock()
            && runner.is_idle()
            && group.must_fail(group.finished.load(Ordering::Acquire) + 1)
        {
            group.stop(TrafficClass::Collectives);
        }
    }
}

fn awaited_ranks(group: &GroupState, seq: u64) -> Vec<usize> {
    let ranks = StatusQuery::of(group, seq)
        .map_or_else(|| slowest_local_peers(group, seq), |it| it.awaited_ranks());
    if ranks.is_empty() { vec![group.rank] } else { ranks }
}

/// The ranks that have not entered the call, or else those that have done the least of it.
fn slowest_local_peers(group: &GroupState, seq: u64) -> Vec<usize> {
    let progress = |rank: usize| {
        let mailbox = &group.mailboxes[rank];
        (mailbox.last_entered() >= seq).then(|| mailbox.served().get())
    };
    let by_rank: Vec<_> = group.others().map(|rank| (rank, progress(rank))).collect();
    // A program counts no slices in the mailboxes.
    let is_program =
        PostedCalls(group, seq).signature(group.rank).is_some_and(|it| it.is_on_device());
    if is_program && by_rank.iter().all(|entry| entry.1.is_some()) {
        let awaited = group.awaited.lock();
        return group.others().filter(|rank| awaited.contains(rank)).collect();
    }
    let least = by_rank.iter().map(|entry| entry.1).min();
    let last = by_rank.iter().filter(|entry| Some(entry.1) == least);
    last.map(|entry| entry.0).collect()
}

impl OpQueue<Collectives> {
    /// Takes the next sequence number. It must go to a call or a refusal, or the group waits for it
    /// until its deadline.
    #[inline]
    pub fn next_seq(&self) -> u64 {
        if self.pending.unnumbered.load(Ordering::Relaxed) > 0 {
            self.abort_if_overtaking();
        }
        self.pending.issued.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// A call from an interrupt check would overtake a suspended call that has no number yet, but
    /// follow it on the ranks where it has one.
    #[cold]
    #[inline(never)]
    fn abort_if_overtaking(&self) {
        if is_in_interrupt_check() {
            self.group.abort(
                "made a collective from an interrupt check while another waited for its stream",
            );
        }
    }

    /// Waits for the closures and events that a blocking call comes after.
    #[cold]
    pub fn wait_for_fence(&self, stream: &Stream) -> Result<()> {
        self.pending.unnumbered.fetch_add(1, Ordering::Relaxed);
        let outcome = stream.wait_for_fence(self.group.timeout());
        self.pending.unnumbered.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// Replaces the group's time-out for one call.
    pub(super) fn set_timeout_of(&self, seq: u64, timeout: Duration) {
        let mut timeouts = self.pending.timeouts.lock();
        *timeouts = timeouts.split_off(&self.group.finished.load(Ordering::Acquire));
        timeouts.insert(seq, timeout);
    }

    /// Queues an async call under a number from `next_seq`. Its node must have been launched.
    pub fn submit(
        &self,
        seq: u64,
        call: &Call<'_>,
        checked: Checked,
        task: Task,
        timeout: Option<Duration>,
    ) {
        timeout.inspect(|&timeout| self.set_timeout_of(seq, timeout));
        let tables = call.tables(&checked, self.group.size()).collect();
        // Whoever runs the calls ahead goes on to this one, and only the next two can start now.
        if self.pending.push(Queued::new(seq, checked, tables, Origin::Async(task))) < 2 {
            self.notice_queued();
        }
    }

    /// Uses up a sequence number on a call that this rank will not make, so that the other ranks
    /// fail instead of waiting. Returns the error for it. The caller must hold no lock.
    #[cold]
    pub fn refuse(&self, seq: u64, name: CallName, cause: Error) -> Error {
        let label = self.group.label(name.as_str(), Some(seq));
        let error = match self.group.must_fail(seq) {
            true => self.group.error(&label),
            false => cause.within(format_args!("{label} was refused")),
        };
        let call = Checked::refusal(name);
        self.pending.push(Queued::new(seq, call, Vec::new(), Origin::Refusal));
        // Posted at once if it can be, as the program may be about to exit with the error.
        self.pending.advance(&self.group);
        self.notice_queued();
        error.await_record();
        error
    }
}
