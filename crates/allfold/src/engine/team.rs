//! One group's members, their mailboxes, and whether the group has failed.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::home::Home;
use super::spread::Spread;
use crate::error::{Error, ErrorKind};
use crate::link::{Bell, Channel, ChannelId, Mailbox, Message, Notice, Peer, Pipe, Rings, Track};
use crate::member::{Cause, Departure, Epoch, Fact, Farewell, Verdict, Will};
use crate::plan::hosts::HostMap;
use crate::plan::{self, Posted};
use crate::record::Logbook;
use crate::stream::Label;
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering};

pub(crate) struct Team {
    pub home: Arc<Home>,
    pub epoch: Epoch,
    pub name: Arc<str>,
    pub rank: usize,
    pub peers: Vec<Arc<Peer>>,
    pub map: Arc<HostMap>,
    /// This rank's place on its host. If the group has one host, seats are ranks.
    pub seat: usize,
    /// Those of this host, by seat.
    pub mailboxes: Vec<Mailbox>,
    /// `None` on one host.
    pub spread: Option<Spread>,
    /// Whether ranks outnumber cores. The same on all ranks of a host.
    pub is_crowded: bool,
    /// The number of the last collective that has ended here.
    pub finished: AtomicU64,
    pub logbook: Arc<Logbook>,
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
        &self.mailboxes[self.seat]
    }

    #[inline]
    pub fn others(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (0..self.rank).chain(self.rank + 1..self.size())
    }

    /// The members on this host, this one included.
    pub fn mates(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.map.mates_of(self.rank).iter().map(|&rank| &self.peers[rank])
    }

    /// One to each rank.
    pub fn pipes(&self, track: Track) -> Vec<Pipe> {
        let pipe = |(rank, peer): (usize, &Arc<Peer>)| match peer.far() {
            Some(far) => {
                Pipe::Far(Arc::clone(&far.wire), ChannelId::new(self.epoch, track as usize))
            }
            None => Pipe::Near(Rings::new(self.seat, self.map.seat_of(rank), track)),
        };
        self.peers.iter().enumerate().map(pipe).collect()
    }

    pub fn name_of(&self, rank: usize) -> String {
        self.peers[rank].card.as_rank(rank)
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

    /// Wakes whoever sleeps on this channel in these seats.
    #[inline(always)]
    pub fn ring(&self, channel: Channel, seats: impl IntoIterator<Item = usize>) {
        let bells = seats.into_iter().map(|seat| (self.mailboxes[seat].bell(channel), seat));
        Bell::ring_all(bells, |seat| self.peers[self.map.mates_of(self.rank)[seat]].ring());
    }

    #[inline(always)]
    pub fn ring_all(&self, channel: Channel) {
        self.ring(channel, 0..self.mailboxes.len());
    }

    #[inline(always)]
    pub fn ring_self(&self, channel: Channel) {
        self.ring(channel, [self.seat]);
    }

    /// Whether a peer seems to be on this thread's core, where spinning would only keep it out.
    pub fn shares_a_core(&self) -> bool {
        let core = rustix::thread::sched_getcpu() as u64 + 1;
        let last_core = |seat: usize| self.mailboxes[seat].waiting_core().load(Ordering::Relaxed);
        if last_core(self.seat) != core {
            self.mailbox().waiting_core().store(core, Ordering::Relaxed);
        }
        (0..self.mailboxes.len()).any(|seat| seat != self.seat && last_core(seat) == core)
    }

    pub fn wake_own_lanes(&self) {
        self.ring_self(Channel::Collectives);
        self.ring_self(Channel::Transfers);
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
            match &self.spread {
                Some(spread) => self.publish(spread, Fact::Failed { from_seq, verdict }),
                None => self.tell_all(Notice::Failed { from_seq, verdict }),
            }
        }
        self.fail_from(from_seq);
    }

    /// Declares that this rank is at fault. `what` completes "rank 2 (host b, pid 4711) ...".
    #[cold]
    pub fn abort(&self, what: &str) {
        let card = &self.home.me.card;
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
        self.raise_alarm();
    }

    /// Fails all calls that have not ended, with no verdict. Returns the last that did not fail.
    pub fn close(&self) -> u64 {
        self.fail_from(self.finished.load(Ordering::Acquire) + 1);
        self.fate.failed_from.load(Ordering::Acquire).saturating_sub(1)
    }

    fn fail_from(&self, seq: u64) {
        self.fate.failed_from.fetch_min(seq, Ordering::AcqRel);
        self.wake_own_lanes();
    }

    /// The verdict, if the calls that have been posted differ.
    pub fn mismatch(&self, seq: u64, posted: &impl Posted) -> Option<Verdict> {
        let difference = plan::compare(posted).err()?;
        Some(self.mismatch_among(seq, &difference.ranks, &difference.listing))
    }

    pub fn mismatch_among(&self, seq: u64, ranks: &[usize], listing: &str) -> Verdict {
        let culprits = ranks.iter().map(|&rank| self.peers[rank].id()).collect();
        let reason =
            format!("call #{seq} on group {:?} differs between ranks:{listing}", self.name);
        Verdict::against(ErrorKind::Mismatch, culprits, reason)
    }

    /// Tells the members that this rank has left, after `finished` collectives.
    pub fn say_farewell(&self, finished: u64) {
        let Some(spread) = &self.spread else {
            return self.tell_all(Notice::Left);
        };
        let written = |rank| Some((rank, self.transfer_frames(rank)[0])).filter(|sent| sent.1 > 0);
        let will = Some(Will { finished, frames: self.others().filter_map(written).collect() });
        let departure = Departure { farewell: Farewell::Left, cause: None };
        self.publish(spread, Fact::Gone { rank: self.rank, departure, will });
    }

    /// How many frames of sends and receives have gone to a rank on another host, and come from it.
    fn transfer_frames(&self, rank: usize) -> [u64; 2] {
        let channel = ChannelId::new(self.epoch, Track::Transfers as usize);
        self.peers[rank].far().map_or([0; 2], |far| far.wire.frames(channel))
    }

    fn publish(&self, spread: &Spread, fact: Fact) {
        spread.board.lock().post(self.rank, fact);
        spread.pass_on_news(&self.home, self.epoch, &self.peers, false);
    }

    fn tell_all(&self, notice: Notice) {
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
            self.logbook.note_verdict(verdict, Some(call.to_string()));
            self.home.recorder.write(&self.logbook);
            self.home.recorder.flush();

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

    /// Puts a verdict that no call has returned into the logbook. Returns whether it is news there.
    pub fn log_verdict(&self) -> bool {
        self.verdict().is_some_and(|verdict| self.logbook.note_verdict(verdict, None))
    }

    pub fn note_left(&self, rank: usize, departure: Departure) {
        let _ = self.fate.left[rank].set(departure);
        self.raise_alarm();
    }

    /// The endpoint has seen a member go, or fall silent.
    pub fn note_absent(&self, rank: usize) {
        match (&self.spread, self.peers[rank].departure.get()) {
            (None, _) => self.raise_alarm(),
            (Some(spread), Some(departure)) => {
                let gone = Fact::Gone { rank, departure: departure.clone(), will: None };
                spread.board.lock().post(self.rank, gone);
            }
            (Some(_), None) => {}
        }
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

    /// Across hosts only the board counts, so that all ranks go by the same evidence.
    pub fn departure(&self, rank: usize) -> Option<&Departure> {
        let seen = || self.peers[rank].departure.get().filter(|_| self.spread.is_none());
        self.fate.left[rank].get().or_else(seen)
    }

    pub fn is_absent(&self, rank: usize) -> bool {
        self.departure(rank).is_some() || self.is_silent(rank)
    }

    fn is_silent(&self, rank: usize) -> bool {
        // The witnesses may have left since the verdict, and their reports with them.
        let blames = |verdict: &Verdict| {
            verdict.kind == ErrorKind::Unreachable
                && verdict.culprits.contains(&self.peers[rank].id())
        };
        self.silence(rank) >= self.home.settings.heartbeat_timeout
            || self.verdict().is_some_and(blames)
    }

    pub fn silence(&self, rank: usize) -> Duration {
        match &self.spread {
            Some(spread) => spread.board.lock().silence(rank),
            None => self.peers[rank].silence(),
        }
    }

    /// For an absent rank: whether all that it had sent has come. News from another host can
    /// overtake data.
    pub fn has_nothing_on_its_way(&self, rank: usize) -> bool {
        let (Some(spread), Some(far)) = (&self.spread, self.peers[rank].far()) else {
            return true;
        };
        self.departure(rank).is_none()
            || far.wire.is_dry()
            || spread.board.lock().has_been_gone_for(rank, self.home.settings.heartbeat_timeout)
    }

    /// The same for its sends and receives, which one that has left has counted.
    pub fn has_no_transfer_on_its_way(&self, rank: usize) -> bool {
        let written = self.spread.as_ref().and_then(|spread| {
            let board = spread.board.lock();
            let frames = board.will(rank)?.frames.iter().find(|frames| frames.0 == self.rank);
            Some(frames.map_or(0, |frames| frames.1))
        });
        written.is_some_and(|written| self.transfer_frames(rank)[1] >= written)
            || self.has_nothing_on_its_way(rank)
    }

    /// Declares that a call cannot do without an absent rank.
    #[cold]
    pub fn declare_absent(&self, rank: usize) {
        self.declare(self.verdict_on(rank));
    }

    /// For a rank that has gone, or is silent.
    pub fn verdict_on(&self, rank: usize) -> Verdict {
        let card = &self.peers[rank].card;
        let silence = || self.silence(rank).min(self.home.settings.heartbeat_timeout);
        let agreed = self.spread.as_ref().map(|spread| {
            spread.board.lock().verdict_on(rank, |rank| self.peers[rank].card.clone())
        });
        // A report of silence may have been taken back just now.
        agreed.filter(|verdict| !verdict.culprits.is_empty()).unwrap_or_else(|| {
            match self.departure(rank) {
                Some(departure) => departure.verdict(card, rank),
                None => Verdict::silent(card, rank, silence()),
            }
        })
    }

    /// Promises the peers that this channel will never touch their memory again.
    pub fn stop(&self, channel: Channel) {
        let flag = self.mailbox().stopped(channel);
        if flag.get() == 0 {
            flag.raise(1);
            self.ring_all(channel);
        }
    }

    /// For a rank on this host.
    pub fn has_stopped(&self, rank: usize, channel: Channel) -> bool {
        self.mailboxes[self.map.seat_of(rank)].stopped(channel).get() != 0
            || self.departure(rank).is_some_and(Departure::has_left)
            || self.peers[rank].is_dead.load(Ordering::Acquire)
    }

    pub fn have_all_stopped(&self, channel: Channel) -> bool {
        let mates = self.map.mates_of(self.rank);
        mates.iter().all(|&rank| rank == self.rank || self.has_stopped(rank, channel))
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
