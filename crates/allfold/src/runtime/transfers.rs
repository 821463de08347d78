//! Runs a group's sends and receives: the lock around their table, and the waits for them.
//!
//! Unlike collectives they take no turns. Each pass moves all of them, as [`crate::p2p`] describes.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use allfold_kernels::DType;

use super::op_queue::{OpQueue, PendingOps, Stall};
use crate::error::{Error, ErrorKind, Result};
use crate::group::GroupState;
use crate::group::polling::Advance;
use crate::memory::task::Task;
use crate::memory::{LentSpan, Span};
use crate::p2p::{Direction, Envelope, Owner, PeerState, Transfer, TransferState, TransferTable};
use crate::stream::{Limit, WaitError};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Mutex, Ordering, RunLock};
use crate::transport::TrafficClass;

/// How long the watch thread waits for the table's lock, before it leaves the calls for its next
/// tick.
const TABLE_LOCK_TIMEOUT: Duration = Duration::from_millis(20);

pub(crate) struct Transfers {
    table: RunLock<TransferTable>,
    /// Async calls that found the table locked. They do not wait for the lock, whose holder may be
    /// held up in the CUDA driver.
    deferred: Mutex<Vec<(Envelope, Task)>>,
    has_deferred: AtomicBool,
    /// Counts the uses of the table, so that a busy table can be told from one whose holder is
    /// stuck.
    uses: AtomicU64,
    /// The value of `uses` when the watch thread last failed to lock the table, and for how long it
    /// has had that value.
    unseen: Mutex<(u64, Duration)>,
    async_calls: AtomicUsize,
    awaits_device: AtomicBool,
}

impl Transfers {
    pub fn new(group: &GroupState) -> Self {
        Self {
            table: RunLock::new(TransferTable::new(group)),
            deferred: Mutex::default(),
            has_deferred: AtomicBool::new(false),
            uses: AtomicU64::new(0),
            unseen: Mutex::default(),
            async_calls: AtomicUsize::new(0),
            awaits_device: AtomicBool::new(false),
        }
    }

    /// Whether every eager message has reached its receive, or its receiver has gone.
    pub fn is_all_delivered(&self, group: &GroupState) -> bool {
        let table = self.table.lock();
        group.others().all(|rank| {
            let PeerState { pipe, eager_bytes, .. } = &table.peer_states[rank];
            pipe.has_receipts(&group.mailboxes, *eager_bytes) || group.is_absent(rank)
        })
    }

    /// Moves the deferred calls into the table. This must come before anything else is added, so
    /// that calls keep their order.
    #[inline]
    fn add_deferred<'a>(
        &self,
        table: &'a mut TransferTable,
        group: &GroupState,
    ) -> &'a mut TransferTable {
        if self.has_deferred.load(Ordering::SeqCst) {
            let mut deferred = self.deferred.lock();
            self.has_deferred.store(false, Ordering::SeqCst);
            for (envelope, task) in deferred.drain(..) {
                table.add(group, envelope, Owner::of(task));
            }
        }
        table
    }

    /// The caller must hold the table's lock.
    #[inline]
    fn note_use(&self) {
        self.uses.store(self.uses.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    /// Moves every transfer once, and finishes the async calls that have ended. Returns whether
    /// anything changed.
    fn pass(&self, table: &mut TransferTable, group: &GroupState) -> bool {
        self.note_use();
        self.add_deferred(table, group);
        table.transfers.iter_mut().for_each(|transfer| transfer.owner.look_at_device());
        let mut moved = table.pass(group);
        if group.has_absent_member() && !moved {
            moved = table.check_absences(group);
        }
        let mut awaits_device = false;
        for transfer in &mut table.transfers {
            transfer.log(group);
            moved |= transfer.settle(group);
            awaits_device |= transfer.owner.awaits_device();
        }
        self.awaits_device.store(awaits_device, Ordering::Relaxed);
        if moved {
            let is_ended = |transfer: &mut Transfer| {
                matches!(
                    (&transfer.state, &transfer.owner),
                    (TransferState::Ended(_), Owner::Task(_, None))
                )
            };
            for transfer in table.transfers.extract_if(.., is_ended) {
                take_outcome(transfer);
                self.async_calls.fetch_sub(1, Ordering::SeqCst);
            }
            table.to_notify[group.local_rank] = true;
            let to_notify = table.to_notify.iter_mut().enumerate();
            group.notify(
                TrafficClass::Transfers,
                to_notify.filter_map(|(local_rank, is)| std::mem::take(is).then_some(local_rank)),
            );
        }
        moved
    }
}

/// Returns the outcome of a blocking call that has ended; that of an async one goes to its `Work`.
fn take_outcome(transfer: Transfer) -> Option<Result<usize>> {
    let Transfer { envelope, owner, state: TransferState::Ended(outcome), .. } = transfer else {
        return None;
    };
    let is_recv = envelope.direction == Direction::Recv;
    if is_recv && envelope.dtype == DType::Bool {
        owner.span().make_bools_valid();
    }
    let peer = envelope.peer.unwrap_or(0);
    let Owner::Task(task, _) = owner else {
        return Some(outcome.map(|()| peer));
    };
    if is_recv && outcome.is_ok() {
        let _ = task.node.source.set(peer);
    }
    task.finish(outcome);
    None
}

impl PendingOps for Transfers {
    fn advance(&self, group: &GroupState) -> Advance {
        match self.pass(&mut self.table.lock(), group) {
            true => Advance::Moved,
            false if self.has_async_calls() => Advance::Stuck,
            false => Advance::Done,
        }
    }

    fn has_async_calls(&self) -> bool {
        self.async_calls.load(Ordering::SeqCst) > 0
    }

    fn awaits_device(&self) -> bool {
        self.awaits_device.load(Ordering::Relaxed)
    }

    fn stall(&self, group: &GroupState, older: Duration) -> Option<Stall> {
        // Whoever has the table may be held up in the CUDA driver, and the heartbeat must not wait.
        let start = Instant::now();
        let mut table = loop {
            match self.table.try_lock() {
                Some(table) => break table,
                None if group.is_over() => return None,
                None if start.elapsed() > TABLE_LOCK_TIMEOUT => {
                    let mut unseen = self.unseen.lock();
                    let uses = self.uses.load(Ordering::Relaxed);
                    if unseen.0 != uses {
                        *unseen = (uses, Duration::ZERO);
                        return None;
                    }
                    unseen.1 += older;
                    let (call, on) = (group.label("a send or receive", None), vec![group.rank]);
                    return Some(Stall {
                        id: 0,
                        call,
                        on,
                        age: unseen.1,
                        timeout: group.timeout(),
                    });
                }
                None => std::thread::yield_now(),
            }
        };
        if !older.is_zero() {
            table.age(group, older + std::mem::take(&mut self.unseen.lock().1));
        }
        let is_open = |t: &&Transfer| {
            !matches!(t.state, TransferState::Ended(_)) || t.owner.device().is_some()
        };
        let oldest = table.transfers.iter().filter(is_open).min_by_key(|it| Reverse(it.age))?;
        let on = match oldest.envelope.peer {
            _ if oldest.owner.awaits_device() => vec![group.rank],
            Some(peer) if oldest.is_running() => vec![peer],
            None if oldest.is_running() && group.size() > 1 => group.others().collect(),
            _ => vec![group.rank],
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
        let (table, Some(multi_host)) = (self.table.lock(), &group.multi_host) else {
            return false;
        };
        let waker = &multi_host.wakers[TrafficClass::Transfers as usize];
        let running = table.transfers.iter().filter(|transfer| transfer.is_running());
        let ranks = running.flat_map(|transfer| {
            transfer.envelope.peer.map_or(0..group.size(), |peer| peer..peer + 1)
        });
        ranks.filter(|&rank| table.peer_states[rank].pipe.register_waker(waker)).count() > 0
    }

    fn stop_if_idle(&self, group: &GroupState) {
        if self.table.try_lock().is_some_and(|table| table.transfers.is_empty()) {
            group.stop(TrafficClass::Transfers);
        }
    }
}

impl OpQueue<Transfers> {
    /// Runs a blocking send or receive, and returns the peer.
    pub fn call(&self, envelope: Envelope, span: Span<'_>) -> Result<usize> {
        /// Takes the transfer out of the table, should this thread unwind. The receiver may still
        /// write to its slots, so it has to fail.
        struct UnwindGuard<'a>(&'a OpQueue<Transfers>, u64);
        impl Drop for UnwindGuard<'_> {
            fn drop(&mut self) {
                let &mut Self(OpQueue { group, pending, .. }, id) = self;
                group.abort("panicked in a send or a receive");
                let mut table = pending.table.lock();
                table.transfers.extract_if(.., |it| it.id == id).for_each(|mut it| it.fail(group));
            }
        }

        let group = &*self.group;
        if group.is_over() {
            return Err(group.error(&envelope.label(group)));
        }
        let mut table = self.pending.table.lock();
        self.pending.note_use();
        if !self.pending.has_async_calls()
            && let Some(peer) = table.try_quick(group, envelope, span)
        {
            return Ok(peer);
        }
        // SAFETY: the transfer leaves the table before this function ends, by `step` or
        // `UnwindGuard`.
        let lent = unsafe { LentSpan::new(span) };
        let id =
            self.pending.add_deferred(&mut table, group).add(group, envelope, Owner::Caller(lent));
        drop(table);
        let guard = UnwindGuard(self, id);
        let mut outcome = None;
        let mut step = || {
            let mut table = self.pending.table.lock();
            let moved = self.pending.pass(&mut table, group);
            let is_ended = |t: &Transfer| t.id == id && matches!(t.state, TransferState::Ended(_));
            match table.transfers.iter().position(is_ended) {
                Some(index) => outcome = take_outcome(table.transfers.remove(index)),
                None => return if moved { Advance::Moved } else { Advance::Stuck },
            }
            Advance::Done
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
        let mut table = self.pending.table.lock();
        let transfers = self.pending.add_deferred(&mut table, &self.group).transfers.iter();
        let sends = transfers.filter(|it| it.envelope.direction == Direction::Send);
        let nodes: Vec<_> = sends.filter_map(|it| it.owner.node().cloned()).collect();
        drop(table);
        nodes.iter().try_for_each(|node| node.wait(&mut Limit::none()))
    }

    /// Adds an async call, whose node must have been launched.
    pub fn submit(&self, envelope: Envelope, task: Task) {
        let (group, pending) = (&*self.group, &self.pending);
        pending.async_calls.fetch_add(1, Ordering::SeqCst);
        if let Some(mut table) = pending.table.try_lock() {
            pending.add_deferred(&mut table, group).add(group, envelope, Owner::of(task));
        } else {
            let mut deferred = pending.deferred.lock();
            deferred.push((envelope, task));
            pending.has_deferred.store(true, Ordering::SeqCst);
        }
        self.notice_queued();
    }
}
