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
    /// For how long the watch thread has seen it awaited without a break.
    pub age: Option<Duration>,
    /// `None` for a blocking call.
    node: Option<Arc<Node>>,
}

pub(crate) struct OpenCalls {
    inbox: Mutex<VecDeque<Mail>>,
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
        let mut summaries = self.summaries.lock();
        let age = summaries.get(&id).and_then(|it| it.age);
        summaries.insert(id, Summary { id, envelope, awaits, age, node: node.cloned() });
    }

    pub(super) fn withdraw(&self, id: u64) {
        self.summaries.lock().remove(&id);
    }

    /// Adds `older` to the age of each transfer that something waits for, and returns the oldest.
    /// Any other is not late, however long ago it was posted.
    pub fn age(&self, group: &GroupState, older: Duration) -> Option<Summary> {
        let mut summaries = self.summaries.lock();
        for summary in summaries.values_mut().filter(|_| !older.is_zero()) {
            let age = summary.age.map_or(Duration::ZERO, |age| age + older);
            summary.age = summary.node.as_ref().is_none_or(|node| node.is_awaited()).then_some(age);
            if let (Some(age), Some(peer)) = (summary.age, summary.envelope.peer)
                && summary.awaits != Awaits::OwnWork
            {
                group.watch_if_overdue(peer, age);
            }
        }
        summaries.values().max_by_key(|it| (it.age, Reverse(it.id))).cloned()
    }
}
