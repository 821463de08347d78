//! One group's members, their mailboxes, and whether the group has failed.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::home::Home;
use crate::error::{Error, ErrorKind};
use crate::link::{Bell, Channel, Mailbox, Message, Notice, Peer};
use crate::member::{Cause, Departure, Epoch, Verdict};
use crate::stream::Label;
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering};

pub(crate) struct Team {
    pub home: Arc<Home>,
    pub epoch: Epoch,
    pub name: Arc<str>,
    pub rank: usize,
    pub peers: Vec<Arc<Peer>>,
    pub mailboxes: Vec<Mailbox>,
    /// Whether ranks outnumber cores. The same on all ranks.
    pub is_crowded: bool,
    /// The number of the last collective that has ended here.
    pub finished: AtomicU64,
    pub fate: Fate,
}

pub(crate) struct Fate {
    timeout: Mutex<Duration>,
    /// The first collective that cannot succeed. Earlier ones have all that they need.
    failed_from: AtomicU64,
    verdict: OnceLock<Verdict>,
    /// What the first call that failed returned, and so all later ones.
    error: OnceLock<Error>,
    /// Set once any member has gone or fallen silent, which may or may not fail a call.
    is_alarmed: AtomicBool,
    left: Vec<OnceLock<Departure>>,
    /// Memory that a failed call had lent to peers which have not yet stopped.
    detained: Mutex<Vec<(Channel, Box<dyn Any + Send>)>>,
}

impl Fate {
    pub fn new(size: usize, timeout: Duration) -> Self {
        Self {
            timeout: Mutex::new(timeout),
            failed_from: AtomicU64::new(u64::MAX),
            verdict: OnceLock::new(),
            error: OnceLock::new(),
            is_alarmed: AtomicBool::new(false),
            left: (0..size).map(|_| OnceLock::new()).collect(),
            detained: Mutex::default(),
        }
    }
}

impl Drop for Fate {
    /// A frozen peer may still wake up and write, so what is detained is never given back.
    fn drop(&mut self) {
        std::mem::forget(std::mem::take(&mut *self.detained.lock()));
    }
}

impl Team {
    #[inline]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    #[inline]
    pub fn mailbox(&self) -> &Mailbox {
        &self.mailboxes[self.rank]
    }

    #[inline]
    pub fn others(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (0..self.rank).chain(self.rank + 1..self.size())
    }

    pub fn name_of(&self, rank: usize) -> String {
        self.peers[rank].hello.card.as_rank(rank)
    }

    pub fn label(&self, what: &'static str, number: Option<u64>) -> Label {
        let group = Some(Arc::clone(&self.name));
        Label { what, number, group }
    }

    pub fn timeout(&self) -> Duration {
        *self.fate.timeout.lock()
    }

    pub fn set_timeout(&self, timeout: Duration) {
        *self.fate.timeout.lock() = timeout;
    }

    /// Wakes whoever sleeps on this channel at these ranks.
    #[inline(always)]
    pub fn ring(&self, channel: Channel, ranks: impl IntoIterator<Item = usize>) {
        let bells = ranks.into_iter().map(|rank| (self.mailboxes[rank].bell(channel), rank));
        Bell::ring_all(bells, |rank| self.peers[rank].doorbell.ring());
    }

    /// Whether a peer seems to be on this thread's core, where spinning would only keep it out.
    pub fn shares_a_core(&self) -> bool {
        let core = rustix::thread::sched_getcpu() as u64 + 1;
        let last_core = |rank: usize| self.mailboxes[rank].waiting_core().load(Ordering::Relaxed);
        if last_core(self.rank) != core {
            self.mailbox().waiting_core().store(core, Ordering::Relaxed);
        }
        self.others().any(|rank| last_core(rank) == core)
    }

    pub fn wake_own_lanes(&self) {
        self.ring(Channel::Collectives, [self.rank]);
        self.ring(Channel::Transfers, [self.rank]);
    }

    /// Whether collective `seq` has to fail.
    #[inline]
    pub fn dooms(&self, seq: u64) -> bool {
        seq >= self.fate.failed_from.load(Ordering::Acquire)
    }

    /// Whether the group has a verdict, or was shut down.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.dooms(u64::MAX - 1)
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        self.fate.verdict.get()
    }

    /// Fails the group from its current collective on, and tells the members why.
    #[cold]
    pub fn declare(&self, verdict: Verdict) {
        let from_seq = self.finished.load(Ordering::Acquire) + 1;
        // A verdict that was there already goes out again, since it now applies to us from here.
        let verdict = self.fate.verdict.get_or_init(|| verdict).clone();
        if !self.dooms(from_seq) {
            // Sent before any call fails, as the process may exit right after that.
            self.tell_all(Notice::Failed { from_seq, verdict });
        }
        self.fail_from(from_seq);
    }

    /// Declares that this rank is at fault. `what` completes "rank 2 (host b, pid 4711) ...".
    #[cold]
    pub fn abort(&self, what: &str) {
        let card = &self.home.me.hello.card;
        self.declare(Verdict::on_rank(ErrorKind::Aborted, card, self.rank, what));
    }

    /// Declares that some peer's bytes make no sense.
    #[cold]
    pub fn reject_peer_data(&self) {
        self.abort("found a peer's lengths or offsets out of range");
    }

    /// Takes over a verdict that another member has declared.
    pub fn adopt(&self, verdict: Verdict, from_seq: u64) {
        let _ = self.fate.verdict.set(verdict);
        self.fail_from(from_seq.min(u64::MAX - 1));
    }

    /// Fails all calls that have not ended, with no verdict.
    pub fn close(&self) {
        self.fail_from(self.finished.load(Ordering::Acquire) + 1);
    }

    fn fail_from(&self, seq: u64) {
        self.fate.failed_from.fetch_min(seq, Ordering::AcqRel);
        self.wake_own_lanes();
    }

    pub fn tell_all(&self, notice: Notice) {
        let message = Message::Notice(self.epoch, notice);
        self.peers.iter().for_each(|peer| peer.send(&message, None));
    }

    /// The error for a call on a group that is over.
    #[cold]
    pub fn error(&self, call: &Label) -> Error {
        let Some(verdict) = self.fate.verdict.get() else {
            return Error::invalid(format_args!("{call} failed: the group has been shut down"));
        };
        let make = || {
            // Members of this rank's other groups need it too, should this error end the process.
            let cause =
                Message::Cause(Cause { group: self.name.to_string(), verdict: verdict.clone() });
            self.home.peers().iter().for_each(|peer| peer.send(&cause, None));

            let ranks = verdict.ranks(self.peers.iter().map(|peer| peer.id()));
            let reason = &verdict.reason;
            match verdict.kind {
                // These name the call that differed, which need not be this one.
                ErrorKind::Mismatch => Error::blaming(verdict.kind, ranks, reason),
                kind => Error::blaming(kind, ranks, format!("{call} failed: {reason}")),
            }
        };
        self.fate.error.get_or_init(make).clone()
    }

    pub fn note_left(&self, rank: usize, departure: Departure) {
        let _ = self.fate.left[rank].set(departure);
        self.raise_alarm();
    }

    /// Makes waiting calls check whether they need a member that is absent.
    pub fn raise_alarm(&self) {
        self.fate.is_alarmed.store(true, Ordering::Release);
        self.wake_own_lanes();
    }

    #[inline]
    pub fn is_alarmed(&self) -> bool {
        self.fate.is_alarmed.load(Ordering::Acquire)
    }

    pub fn departure(&self, rank: usize) -> Option<&Departure> {
        self.fate.left[rank].get().or(self.peers[rank].departure.get())
    }

    pub fn is_absent(&self, rank: usize) -> bool {
        self.departure(rank).is_some() || self.is_silent(rank)
    }

    fn is_silent(&self, rank: usize) -> bool {
        self.peers[rank].silence() >= self.home.settings.heartbeat_timeout
    }

    /// Declares that a call cannot do without an absent rank.
    #[cold]
    pub fn declare_absent(&self, rank: usize) {
        let card = &self.peers[rank].hello.card;
        self.declare(match self.departure(rank) {
            Some(departure) => departure.verdict(card, rank),
            None => Verdict::silent(card, rank, self.home.settings.heartbeat_timeout),
        });
    }

    /// Promises the peers that this channel will never touch their memory again.
    pub fn stop(&self, channel: Channel) {
        let flag = self.mailbox().stopped(channel);
        if flag.get() == 0 {
            flag.raise(1);
            self.ring(channel, 0..self.size());
        }
    }

    pub fn has_stopped(&self, rank: usize, channel: Channel) -> bool {
        self.mailboxes[rank].stopped(channel).get() != 0
            || self.departure(rank).is_some_and(Departure::has_left)
            || self.peers[rank].is_dead.load(Ordering::Acquire)
    }

    pub fn have_all_stopped(&self, channel: Channel) -> bool {
        self.others().all(|rank| self.has_stopped(rank, channel))
    }

    /// Keeps `memory` until no peer can touch it.
    pub fn detain(&self, channel: Channel, memory: impl Any + Send) {
        self.fate.detained.lock().push((channel, Box::new(memory)));
        self.release_detained();
    }

    /// Returns whether nothing is left.
    pub fn release_detained(&self) -> bool {
        let mut detained = self.fate.detained.lock();
        detained.retain(|&(channel, _)| !self.have_all_stopped(channel));
        detained.is_empty()
    }
}
