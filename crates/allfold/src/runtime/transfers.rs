//! Runs a group's sends and receives: the lock around their table, and the waits for them.
//!
//! Unlike collectives they take no turns. Each pass moves all of them, as [`crate::p2p`] describes.

use std::sync::Arc;
use std::time::Duration;

use super::op_queue::{OpQueue, PendingOps, Stall};
use crate::error::{Error, ErrorKind, Result};
use crate::group::GroupState;
use crate::group::polling::Advance;
use crate::memory::task::Task;
use crate::memory::{LentSpan, Span};
use crate::p2p::{Awaits, Direction, Envelope, OpenCalls, Owner, TransferTable};
use crate::stream::{Limit, WaitError};
use crate::sync::{AtomicU64, MutexGuard, Ordering, RunLock};
use crate::transport::TrafficClass;

pub(crate) struct Transfers {
    /// Only a thread that runs the transfers waits for this lock.
    table: RunLock<TransferTable>,
    open_calls: Arc<OpenCalls>,
    /// For how long the watch thread has seen the table locked, since it was last taken.
    locked_ns: AtomicU64,
}

impl Transfers {
    pub fn new(group: &GroupState) -> Self {
        let open_calls = OpenCalls::new();
        let table = RunLock::new(TransferTable::new(group, Arc::clone(&open_calls)));
        Self { table, open_calls, locked_ns: AtomicU64::new(0) }
    }

    #[inline]
    fn table(&self) -> MutexGuard<'_, TransferTable, false> {
        let table = self.table.lock();
        self.locked_ns.store(0, Ordering::Relaxed);
        table
    }

    /// Whether every eager message has reached its receive, or its receiver has gone.
    pub fn is_all_delivered(&self, group: &GroupState) -> bool {
        self.table().is_all_delivered(group)
    }

    /// If one thread has had the table since an earlier tick, as it does when the CUDA driver holds
    /// it up: for how long. No transfer can move meanwhile, and no peer is to blame.
    fn stuck_for(&self, older: Duration) -> Option<Duration> {
        let older = self.table.try_lock().is_none().then_some(older.as_nanos() as u64)?;
        let locked_ns = self.locked_ns.fetch_add(older, Ordering::Relaxed);
        (locked_ns > 0).then(|| Duration::from_nanos(locked_ns))
    }
}

impl PendingOps for Transfers {
    fn advance(&self, group: &GroupState) -> Advance {
        match self.table().pass(group) {
            true => Advance::Moved,
            false if self.has_async_calls() => Advance::Stuck,
            false => Advance::Done,
        }
    }

    #[inline]
    fn has_async_calls(&self) -> bool {
        self.open_calls.has_async_calls()
    }

    fn awaits_device(&self) -> bool {
        self.open_calls.awaits_device()
    }

    fn stall(&self, group: &GroupState, older: Duration) -> Option<Stall> {
        let oldest = self.open_calls.age(group, older);
        if let Some(age) = self.stuck_for(older) {
            let (call, on) = (group.label("a send or receive", None), vec![group.rank]);
            return Some(Stall { id: 0, call, on, age, timeout: group.timeout() });
        }
        let oldest = oldest?;
        let on = match oldest.envelope.peer {
            _ if oldest.awaits == Awaits::OwnWork || group.size() == 1 => vec![group.rank],
            Some(peer) => vec![peer],
            None => group.others().collect(),
        };
        Some(Stall {
            id: oldest.id,
            call: oldest.envelope.label(group),
            on,
            age: oldest.age.unwrap_or_default(),
            timeout: oldest.age.map_or(Duration::MAX, |_| group.timeout()),
        })
    }

    fn listen(&self, group: &GroupState) -> bool {
        let Some(multi_host) = &group.multi_host else { return false };
        self.table().register_waker(&multi_host.wakers[TrafficClass::Transfers as usize])
    }

    fn stop_if_idle(&self, group: &GroupState) {
        if self.table.try_lock().is_some_and(|table| table.is_empty()) {
            group.stop(TrafficClass::Transfers);
        }
    }
}

impl OpQueue<Transfers> {
    /// Runs a blocking send or receive, and returns the peer.
    pub fn call(&self, envelope: Envelope, span: Span<'_>) -> Result<usize> {
        /// Fails the group and takes the transfer out of the table, should this thread unwind.
        struct UnwindGuard<'a>(&'a OpQueue<Transfers>, u64);
        impl Drop for UnwindGuard<'_> {
            fn drop(&mut self) {
                let &mut Self(OpQueue { group, pending, .. }, id) = self;
                group.abort("panicked in a send or a receive");
                let mut table = pending.table();
                table.fail_all(group);
                table.pass(group);
                table.take_outcome(id);
            }
        }

        let group = &*self.group;
        if group.is_over() {
            return Err(group.error(&envelope.label(group)));
        }
        let mut table = self.pending.table();
        if !self.pending.has_async_calls()
            && let Some(peer) = table.try_quick(group, envelope, span, !group.is_oversubscribed)
        {
            return Ok(peer);
        }
        // SAFETY: the transfer leaves the table before this function ends, by `step` or
        // `UnwindGuard`.
        let id = table.add(group, envelope, Owner::Caller(unsafe { LentSpan::new(span) }));
        drop(table);
        let guard = UnwindGuard(self, id);
        let mut outcome = None;
        let mut step = || {
            let mut table = self.pending.table();
            let moved = table.pass(group);
            outcome = table.take_outcome(id);
            match outcome {
                Some(_) => Advance::Done,
                None if moved => Advance::Moved,
                None => Advance::Stuck,
            }
        };
        let is_interrupted = step() != Advance::Done && self.block(step);
        std::mem::forget(guard);
        outcome.filter(|_| !is_interrupted).unwrap_or_else(|| {
            let message =
                format!("{} was interrupted, which aborts the group", envelope.label(group));
            Err(Error::new(ErrorKind::Interrupted, message))
        })
    }

    /// Waits for the async sends, each until its deadline.
    pub fn finish_sends(&self) -> Result<(), WaitError> {
        if !self.pending.has_async_calls() {
            return Ok(());
        }
        let sends = self.pending.table().async_sends(&self.group);
        sends.iter().try_for_each(|node| node.wait(&mut Limit::none()))
    }

    /// Runs the async calls until the limit, without counting as their waiter, and then cancels the
    /// idle receives. Nobody may be going to answer those, which is no fault, so their errors are
    /// left to their own handles. Returns whether all calls have ended.
    pub fn finish_or_cancel(&self, limit: &mut Limit) -> Result<bool, WaitError> {
        if let Err(WaitError::Interrupted) = self.drain(limit) {
            return Err(WaitError::Interrupted);
        }
        let cancelled = self.pending.table().cancel_idle_receives(&self.group);
        cancelled.iter().for_each(|node| node.dismiss_cancellation());
        Ok(!self.pending.has_async_calls())
    }

    /// Adds an async call, whose node must have been launched.
    pub fn submit(&self, envelope: Envelope, mut task: Task) {
        if let Some(peer) = self.try_at_once(envelope, &mut task) {
            if envelope.direction == Direction::Recv {
                let _ = task.node.source.set(peer);
            }
            return task.finish(Ok(()));
        }
        self.pending.open_calls.submit(envelope, task);
        self.notice_queued();
    }

    /// Tries the short cut for an async call that nothing holds back, and returns the peer.
    fn try_at_once(&self, envelope: Envelope, task: &mut Task) -> Option<usize> {
        let group = &*self.group;
        let is_on_host = task.device_dependencies.is_empty() && task.on_device().is_none();
        if self.pending.has_async_calls() || group.is_over() || !is_on_host {
            return None;
        }
        let mut table = self.pending.table.try_lock()?;
        self.pending.locked_ns.store(0, Ordering::Relaxed);
        task.start()?.ok()?;
        let span = if envelope.direction == Direction::Send { task.input() } else { task.output() };
        table.try_quick(group, envelope, span, false)
    }
}
