//! What other threads share with the one that runs the table of transfers.
//!
//! That thread may be held up in the CUDA driver. So a thread that queues a call only leaves it in
//! an inbox, and the watch thread reads only a summary of each transfer.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::envelope::Envelope;
use super::matching::RESERVED_CALLS;
use crate::group::GroupState;
use crate::memory::Task;
use crate::stream::Node;
use crate::sync::{AtomicBool, AtomicUsize, Mutex, Ordering};

/// The most transfers that the watch thread looks at in one tick. With more than that open, it takes
/// them in turns, so a clock may start some ticks late.
const LOOKS_PER_TICK: usize = 1024;

#[expect(clippy::large_enum_variant, reason = "a box would add an allocation to each call")]
pub(super) enum Mail {
    Call(Envelope, Task),
    /// The stream has reached the transfer with this id.
    Ready(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaits {
    /// Its own stream or GPU.
    OwnWork,
    /// Room for the first message of this send.
    Room,
    /// The peer's next step.
    Peer,
}

#[derive(Clone)]
pub(crate) struct Summary {
    pub id: u64,
    pub envelope: Envelope,
    pub awaits: Awaits,
    /// For how long the watch thread had seen it awaited without a break, when it last looked.
    pub age: Option<Duration>,
    /// The time of that look, by [`Summaries::clock`].
    seen_at: Duration,
    /// `None` for a blocking call.
    node: Option<Arc<Node>>,
}

struct Summaries {
    by_id: FxHashMap<u64, Summary>,
    /// The sum of the watch thread's ticks.
    clock: Duration,
    /// The transfers that it has yet to look at in this round, the oldest last.
    unseen: Vec<u64>,
    /// The one that has been awaited for longest, which it looks at in every tick.
    oldest: Option<u64>,
}

pub(crate) struct OpenCalls {
    inbox: Mutex<VecDeque<Mail>>,
    has_mail: AtomicBool,
    summaries: Mutex<Summaries>,
    /// How many async calls have not ended, those in the inbox included.
    pub(super) async_calls: AtomicUsize,
    /// Whether the last pass left a transfer waiting for something that has to be polled.
    pub(super) awaits_device: AtomicBool,
}

impl OpenCalls {
    pub fn new() -> Arc<Self> {
        let summaries = Summaries {
            by_id: FxHashMap::with_capacity_and_hasher(2 * RESERVED_CALLS, FxBuildHasher),
            clock: Duration::ZERO,
            unseen: Vec::with_capacity(RESERVED_CALLS),
            oldest: None,
        };
        Arc::new(Self {
            inbox: Mutex::default(),
            has_mail: AtomicBool::new(false),
            summaries: Mutex::new(summaries),
            async_calls: AtomicUsize::new(0),
            awaits_device: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn has_async_calls(&self) -> bool {
        self.async_calls.load(Ordering::SeqCst) > 0
    }

    pub fn awaits_device(&self) -> bool {
        self.awaits_device.load(Ordering::Relaxed)
    }

    pub fn submit(&self, envelope: Envelope, task: Task) {
        self.async_calls.fetch_add(1, Ordering::SeqCst);
        self.send(Mail::Call(envelope, task));
    }

    pub(super) fn send(&self, mail: Mail) {
        let mut inbox = self.inbox.lock();
        inbox.push_back(mail);
        self.has_mail.store(true, Ordering::Release);
    }

    /// Swaps the inbox for `empty`, if there is mail. Returns whether there was.
    #[inline]
    pub(super) fn take_mail(&self, empty: &mut VecDeque<Mail>) -> bool {
        let has_mail = self.has_mail.load(Ordering::Acquire);
        if has_mail {
            let mut inbox = self.inbox.lock();
            self.has_mail.store(false, Ordering::Relaxed);
            std::mem::swap(&mut *inbox, empty);
        }
        has_mail
    }

    pub(super) fn publish(
        &self,
        id: u64,
        envelope: Envelope,
        awaits: Awaits,
        node: Option<&Arc<Node>>,
    ) {
        let by_id = &mut self.summaries.lock().by_id;
        let (age, seen_at) =
            by_id.get(&id).map_or((None, Duration::ZERO), |it| (it.age, it.seen_at));
        by_id.insert(id, Summary { id, envelope, awaits, age, seen_at, node: node.cloned() });
    }

    pub(super) fn withdraw(&self, id: u64) {
        self.summaries.lock().by_id.remove(&id);
    }

    /// Lets the transfers that something waits for grow `older`, and returns the oldest. Any other is
    /// not late, however long ago it was posted.
    pub fn age(&self, group: &GroupState, older: Duration) -> Option<Summary> {
        let Summaries { by_id, clock, unseen, oldest } = &mut *self.summaries.lock();
        // Most of what is left of a round may have ended.
        if unseen.is_empty() || by_id.len() <= LOOKS_PER_TICK {
            unseen.clear();
            unseen.extend(by_id.keys());
            unseen.sort_unstable_by_key(|&id| Reverse(id));
        }
        *clock += older;
        let turn = unseen.len().saturating_sub(LOOKS_PER_TICK);
        let look = |id| {
            let summary = by_id.get_mut(&id)?;
            if !older.is_zero() {
                summary.look(group, *clock);
            }
            Some((summary.age, Reverse(id)))
        };
        let found = oldest.iter().chain(&unseen[turn..]).copied().filter_map(look).max();
        // A look that only describes the stall is no tick, and uses up no turn.
        if !older.is_zero() {
            unseen.truncate(turn);
        }
        *oldest = found.map(|(_, Reverse(id))| id).or_else(|| by_id.keys().next().copied());
        by_id.get(oldest.as_ref()?).cloned()
    }
}

impl Summary {
    fn look(&mut self, group: &GroupState, now: Duration) {
        self.age.take_if(|_| self.node.as_ref().is_some_and(|node| node.take_clock_restart()));
        let age = self.age.map_or(Duration::ZERO, |age| age + (now - self.seen_at));
        self.age = self.node.as_ref().is_none_or(|node| node.is_awaited()).then_some(age);
        self.seen_at = now;
        if let (Some(age), Some(peer)) = (self.age, self.envelope.peer)
            && self.awaits != Awaits::OwnWork
        {
            group.watch_if_overdue(peer, age);
        }
    }
}
