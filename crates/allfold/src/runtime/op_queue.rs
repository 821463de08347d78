//! The operation queue: how threads wait for a group's calls, and take turns to run them.
//!
//! [`OpQueue`] does the waiting, which is the same for both of a group's traffic classes. A
//! [`PendingOps`] holds the calls themselves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_proto::call::name_ranks;

use crate::group::GroupState;
use crate::group::polling::Advance;
use crate::stream::{Driver, Label, Limit, WaitError, is_in_interrupt_check};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use crate::transport::{Sleeper, TrafficClass};

/// A wait that begins this soon after a call was queued counts as "at once".
const AT_ONCE: Duration = Duration::from_micros(20);

/// How long a call sleeps if it waits for something that sends no notification: a GPU, or the
/// kernel to send its last bytes.
const SHORT_SLEEP: Duration = Duration::from_micros(100);

/// A waiter spins this many times as long for a GPU, whose steps are slower than a peer's.
const DEVICE_SPINS: u32 = 10;

/// How often a waiter polls between two readings of the clock.
const SPINS_PER_LOOK: u32 = 64;

/// The oldest unfinished call of a queue. The watch thread makes warnings and time-outs of it.
pub(crate) struct Stall {
    /// Tells one call of the queue from the next.
    pub id: u64,
    pub call: Label,
    /// That of a send, or of a receive that names one.
    pub tag: Option<u64>,
    /// The ranks that it waits for. This rank, if its stream or its GPU holds the call up.
    pub on: Vec<usize>,
    /// How long the watch thread has seen it.
    pub age: Duration,
    /// The age at which it fails.
    pub timeout: Duration,
}

impl Stall {
    /// `recv on group "world" with tag 7`
    pub fn describe_call(&self) -> String {
        let tag = self.tag.map(|tag| format!(" with tag {tag}"));
        format!("{}{}", self.call, tag.unwrap_or_default())
    }
}

/// The calls of one traffic class that have not ended.
pub(crate) trait PendingOps: Send + Sync + 'static {
    /// Does a bounded amount of work on the async calls. `Done` means that there are none.
    fn advance(&self, group: &GroupState) -> Advance;
    fn has_async_calls(&self) -> bool;
    /// Whether the last `advance` left a call waiting for its GPU, which has to be polled.
    fn awaits_device(&self) -> bool;
    /// Adds `older` to the age of each call whose clock is running, and returns the oldest call.
    fn stall(&self, group: &GroupState, older: Duration) -> Option<Stall>;
    /// The end of a message about a stall: lines that list what has been sent to this rank and has no
    /// receive.
    fn describe_waiting_messages(&self, _: &GroupState) -> String {
        String::new()
    }
    /// For a group that spans hosts, after the last poll before a sleep: has the sockets that the
    /// calls wait for signal the notifier. Returns whether the calls also wait for something that
    /// cannot signal it.
    fn listen(&self, group: &GroupState) -> bool;
    /// On a group that is over: stops the traffic class, unless a call is still touching memory.
    fn stop_if_idle(&self, group: &GroupState);
}

/// The progress thread and the watch thread see both kinds as `OpQueue<dyn PendingOps>`.
pub(crate) struct OpQueue<B: ?Sized> {
    pub group: Arc<GroupState>,
    class: TrafficClass,
    /// Threads that are waiting on this queue. They run it, so the progress thread stays away.
    waiters: AtomicUsize,
    /// Those of them that are in a blocking call.
    blocked: AtomicUsize,
    /// Those of them that are in their interrupt check, and so run nothing for now.
    suspended: AtomicUsize,
    /// Whether the program waited at once for its last async call. If so it probably will again,
    /// and waking the progress thread would only cost time.
    is_waited_at_once: AtomicBool,
    queued_at_ns: AtomicU64,
    origin: Instant,
    pub pending: B,
}

impl<B: PendingOps> OpQueue<B> {
    pub fn new(group: Arc<GroupState>, class: TrafficClass, pending: B) -> Arc<Self> {
        Arc::new(Self {
            group,
            class,
            pending,
            waiters: AtomicUsize::new(0),
            blocked: AtomicUsize::new(0),
            suspended: AtomicUsize::new(0),
            is_waited_at_once: AtomicBool::new(false),
            queued_at_ns: AtomicU64::new(0),
            origin: Instant::now(),
        })
    }
}

impl<B: PendingOps + ?Sized> OpQueue<B> {
    /// Makes sure that some thread runs a call that was just queued.
    pub fn notice_queued(&self) {
        self.wake_progress_thread();
        self.group.notify_self(self.class);
        let now = self.origin.elapsed().as_nanos() as u64;
        self.queued_at_ns.store(now, Ordering::Relaxed);
    }

    fn wake_progress_thread(&self) {
        self.group.context.wake_progress_thread(!self.is_waited_at_once.load(Ordering::Relaxed));
    }

    /// Whether the progress thread has to run this queue, because no waiter does.
    fn is_left_to_progress(&self) -> bool {
        match self.waiters.load(Ordering::SeqCst) {
            0 => self.pending.has_async_calls(),
            waiters => waiters == self.suspended.load(Ordering::SeqCst),
        }
    }

    fn look(&self, limit: &mut Limit) -> Result<Duration, WaitError> {
        limit.look_with(|check| {
            self.suspended.fetch_add(1, Ordering::SeqCst);
            let should_stop = check();
            self.suspended.fetch_sub(1, Ordering::SeqCst);
            should_stop
        })
    }

    fn was_just_queued(&self) -> bool {
        let queued_at = Duration::from_nanos(self.queued_at_ns.load(Ordering::Relaxed));
        self.origin.elapsed().saturating_sub(queued_at) < AT_ONCE
    }

    /// Calls `step` until it is done: spinning at first, and then sleeping on the notifier.
    pub fn wait(&self, limit: &mut Limit, step: impl FnMut() -> Advance) -> Result<(), WaitError> {
        self.waiters.fetch_add(1, Ordering::SeqCst);
        let outcome = self.spin_then_sleep(limit, step);
        self.waiters.fetch_sub(1, Ordering::SeqCst);
        if self.pending.has_async_calls() {
            self.group.context.wake_progress_thread(false);
        }
        outcome
    }

    fn spin_then_sleep(
        &self,
        limit: &mut Limit,
        mut step: impl FnMut() -> Advance,
    ) -> Result<(), WaitError> {
        let group = &*self.group;
        let notifier = group.mailbox().notifier(self.class);
        let (mut moves, mut spins, mut stuck_since) = (0u32, 0u32, None);
        let mut sleep = None;
        loop {
            match step() {
                Advance::Done => return Ok(()),
                Advance::Moved => {
                    (moves, spins, stuck_since, sleep) = (moves.wrapping_add(1), 0, None, None);
                    if moves.is_multiple_of(8) {
                        self.look(limit)?;
                    }
                    continue;
                }
                Advance::Stuck => spins = spins.saturating_add(1),
            }
            if let Some(ticket) = sleep.take() {
                let max_sleep = self.look(limit)?;
                let is_brief = group.multi_host.is_some() && self.pending.listen(group)
                    || self.pending.awaits_device();
                let short_sleep = SHORT_SLEEP.max(limit.waited() / 256).min(max_sleep);
                notifier.sleep(ticket, if is_brief { short_sleep } else { max_sleep });
                continue;
            }
            if !group.is_oversubscribed && spins < SPINS_PER_LOOK {
                std::hint::spin_loop();
                continue;
            }
            self.look(limit)?;
            let factor = if self.pending.awaits_device() { DEVICE_SPINS } else { 1 };
            let spin = group.context.settings.spin.saturating_mul(factor);
            if limit.waited() - *stuck_since.get_or_insert(limit.waited()) >= spin {
                sleep = Some(group.arm(self.class, Sleeper::Waiter));
            } else if group.is_oversubscribed || group.shares_a_core() {
                std::thread::yield_now();
            } else {
                spins = 0;
            }
        }
    }

    /// The wait of a blocking call. It cannot leave the call running, so an interrupt aborts the
    /// group. Returns whether that happened.
    pub fn block(&self, mut step: impl FnMut() -> Advance) -> bool {
        self.blocked.fetch_add(1, Ordering::Relaxed);
        let is_interrupted = self.wait(&mut Limit::none(), &mut step).is_err();
        if is_interrupted {
            self.group.abort("was interrupted in a blocking call");
            while self.wait(&mut Limit::none(), &mut step).is_err() {}
        }
        self.blocked.fetch_sub(1, Ordering::Relaxed);
        is_interrupted
    }

    /// Whether a blocking call that has not ended may be suspended under this thread's interrupt
    /// check, as it is under a Python signal handler.
    pub fn has_suspended_call(&self) -> bool {
        self.blocked.load(Ordering::Relaxed) > 0
            && is_in_interrupt_check()
            && self.pending.has_async_calls()
    }

    /// Runs the async calls until there are none.
    pub fn drain(&self, limit: &mut Limit) -> Result<(), WaitError> {
        self.wait(limit, || self.pending.advance(&self.group))
    }

    /// `Done` if there is nothing for the progress thread to do.
    pub fn advance_in_background(&self) -> Advance {
        if !self.is_left_to_progress() {
            return Advance::Done;
        }
        if self.is_waited_at_once.load(Ordering::Relaxed) {
            if self.was_just_queued() {
                // A waiter will probably come in a moment. If none does, the progress thread finds
                // the call after its next short sleep.
                self.group.context.has_new_work.store(true, Ordering::Relaxed);
                return Advance::Done;
            }
            self.is_waited_at_once.store(false, Ordering::Relaxed);
        }
        self.pending.advance(&self.group)
    }

    /// Has the notifier wake the progress thread.
    pub fn listen_in_background(&self) {
        if self.is_left_to_progress() {
            self.group.arm(self.class, Sleeper::Progress);
        }
    }

    /// See [`PendingOps::listen`].
    pub fn listen_to_sockets(&self) -> bool {
        self.group.multi_host.is_some()
            && self.is_left_to_progress()
            && self.pending.listen(&self.group)
    }

    /// Whether the progress thread has to poll a GPU.
    pub fn awaits_device(&self) -> bool {
        self.is_left_to_progress() && self.pending.awaits_device()
    }

    pub fn stall(&self, older: Duration) -> Option<Stall> {
        self.pending.stall(&self.group, older)
    }

    pub fn has_waiters(&self) -> bool {
        self.waiters.load(Ordering::SeqCst) > 0
    }

    /// Has the progress thread stand in for waiters that are all in their interrupt checks. A
    /// signal handler may itself be waiting for a peer that needs those calls to move.
    pub fn hand_over_if_suspended(&self) {
        if self.has_waiters() && self.is_left_to_progress() {
            self.group.context.wake_progress_thread(true);
        }
    }

    pub fn stop_if_idle(&self) {
        self.pending.stop_if_idle(&self.group);
    }
}

impl<B: PendingOps> Driver for OpQueue<B> {
    fn notice_ready(&self) {
        if !self.has_waiters() {
            self.wake_progress_thread();
        }
        self.group.notify_self(self.class);
    }

    fn notice_waiter(&self) {
        if self.was_just_queued() {
            self.is_waited_at_once.store(true, Ordering::Relaxed);
        }
    }

    fn poll(&self) {
        // The progress thread may be listening to sockets that the calls no longer wait for, or
        // may not know that it has a GPU to poll.
        let has_moved = self.pending.advance(&self.group) == Advance::Moved;
        if has_moved && self.group.multi_host.is_some() || self.pending.awaits_device() {
            self.group.context.wake_progress_thread(false);
        }
    }

    fn drive(&self, is_done: &dyn Fn() -> bool, limit: &mut Limit) -> Result<(), WaitError> {
        if is_done() {
            return Ok(());
        }
        // An empty queue means that the thread which took the node out is about to finish it.
        self.wait(limit, || {
            let advance = self.pending.advance(&self.group);
            if is_done() { Advance::Done } else { advance }
        })
    }

    fn describe_stall(&self) -> Option<String> {
        let stall = self.stall(Duration::ZERO)?;
        let messages = self.pending.describe_waiting_messages(&self.group);
        Some(format!(
            "{} is waiting for {}{messages}",
            stall.describe_call(),
            name_ranks(&stall.on)
        ))
    }
}
