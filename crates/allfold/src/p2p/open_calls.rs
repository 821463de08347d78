//! What other threads share with the one that runs the table of transfers.
//!
//! That thread may be held up in the CUDA driver. So a thread that queues a call only leaves it in
//! an inbox, and the watch thread reads only a summary of each transfer.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::envelope::{Envelope, absent_for, has_left};
use super::matching::RESERVED_CALLS;
use crate::group::{Awaited, GroupState};
use crate::memory::Task;
use crate::stream::Node;
use crate::sync::{AtomicBool, AtomicUsize, Mutex, Ordering};
use crate::transport::TrafficClass;

pub(super) enum Mail {
    Call(Envelope, Task),
    /// The stream has reached the transfer with this id.
    Ready(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaits {
    /// Its own stream or GPU.
    OwnWork,
    /// A message that matches this receive.
    Message,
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
    /// For how long the watch thread has seen it awaited without a break.
    pub age: Option<Duration>,
    /// For how long it has been an idle receive whose senders have left.
    orphaned_for: Duration,
    /// `None` for a blocking call.
    node: Option<Arc<Node>>,
}

impl Summary {
    /// Whether it is a receive with no message, for which nothing waits, such as one for a stop
    /// signal. Its senders may leave without sending that.
    pub fn is_idle(&self) -> bool {
        self.awaits == Awaits::Message && !self.is_awaited()
    }

    fn is_awaited(&self) -> bool {
        self.node.as_ref().is_none_or(|node| node.is_awaited())
    }

    /// One of the senders of a receive with no message, if all of them have left in good order.
    pub fn left_sender(&self, group: &GroupState) -> Option<usize> {
        let is_possible = self.awaits == Awaits::Message && group.has_absent_member();
        let rank = is_possible.then(|| absent_for(group, self.envelope.peer, Awaited::Transfer))?;
        rank.filter(|&rank| has_left(group, rank))
    }
}

pub(crate) struct OpenCalls {
    inbox: Mutex<Vec<Mail>>,
    has_mail: AtomicBool,
    summaries: Mutex<FxHashMap<u64, Summary>>,
    /// How many async calls have not ended, those in the inbox included.
    pub(super) async_calls: AtomicUsize,
    /// Whether the last pass left a transfer waiting for something that has to be polled.
    pub(super) awaits_device: AtomicBool,
}

impl OpenCalls {
    pub fn new() -> Arc<Self> {
        let summaries = FxHashMap::with_capacity_and_hasher(2 * RESERVED_CALLS, FxBuildHasher);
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
        inbox.push(mail);
        self.has_mail.store(true, Ordering::SeqCst);
    }

    /// Swaps the inbox for `empty`.
    #[inline]
    pub(super) fn take_mail(&self, empty: &mut Vec<Mail>) {
        if self.has_mail.load(Ordering::SeqCst) {
            let mut inbox = self.inbox.lock();
            self.has_mail.store(false, Ordering::SeqCst);
            std::mem::swap(&mut *inbox, empty);
        }
    }

    pub(super) fn publish(
        &self,
        id: u64,
        envelope: Envelope,
        awaits: Awaits,
        node: Option<&Arc<Node>>,
    ) {
        let mut summaries = self.summaries.lock();
        let (age, orphaned_for) = (summaries.get(&id).and_then(|it| it.age), Duration::ZERO);
        summaries
            .insert(id, Summary { id, envelope, awaits, age, orphaned_for, node: node.cloned() });
    }

    pub(super) fn withdraw(&self, id: u64) {
        self.summaries.lock().remove(&id);
    }

    /// Whether this is true of all open calls. It is false while one has no summary yet.
    pub fn all(&self, is_so: impl Fn(&Summary) -> bool) -> bool {
        let summaries = self.summaries.lock();
        summaries.len() >= self.async_calls.load(Ordering::SeqCst) && summaries.values().all(is_so)
    }

    /// Adds `older` to the age of each transfer that something waits for, and returns the oldest.
    /// Any other is not late, however long ago it was posted.
    pub fn age(&self, group: &GroupState, older: Duration) -> Option<Summary> {
        let (mut summaries, mut overdue_sender) = (self.summaries.lock(), None);
        for summary in summaries.values_mut().filter(|_| !older.is_zero()) {
            let age = summary.age.map_or(Duration::ZERO, |age| age + older);
            summary.age = summary.is_awaited().then_some(age);
            match (summary.age, summary.left_sender(group), summary.envelope.peer) {
                // A future or a closure may have begun to wait, which wakes nobody.
                (Some(_), Some(_), _) => group.notify_self(TrafficClass::Transfers),
                // A program that only polls the receive must not hang.
                (None, Some(rank), _) => {
                    summary.orphaned_for += older;
                    if summary.orphaned_for >= group.timeout() {
                        overdue_sender = Some(rank);
                    }
                }
                (Some(age), None, Some(peer)) if summary.awaits != Awaits::OwnWork => {
                    group.watch_if_overdue(peer, age);
                }
                _ => {}
            }
        }
        let oldest = summaries.values().max_by_key(|it| (it.age, Reverse(it.id))).cloned();
        drop(summaries);
        overdue_sender.inspect(|&rank| group.declare_absent(rank));
        oldest
    }
}
