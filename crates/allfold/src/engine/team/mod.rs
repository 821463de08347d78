//! One group's members, their mailboxes, and whether the group has failed.

mod absences;
mod detention;
pub(super) mod spread;
mod verdicts;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use detention::Detained;

use super::endpoint::home::Home;
use crate::error::Error;
use crate::link::{Bell, Channel, ChannelId, Mailbox, Peer, Pipe, Rings, Track};
use crate::member::{Departure, Epoch, Verdict};
use crate::plan::hosts::HostMap;
use crate::record::Logbook;
use crate::stream::Label;
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering};
use spread::Spread;

pub(crate) struct Team {
    pub home: Arc<Home>,
    pub epoch: Epoch,
    /// The first epoch in its chain of re-formings.
    pub root: Epoch,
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
    /// Set once a decree has ended the epoch, to the one that this rank is to go on in.
    sequel: OnceLock<Option<Epoch>>,
    /// Memory that a failed call had lent to peers which have not yet stopped.
    detained: Mutex<Vec<Detained>>,
    /// A clone lives as long as the GPU is still working for a call that has failed.
    stragglers: Arc<()>,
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
            sequel: OnceLock::new(),
            detained: Mutex::default(),
            stragglers: Arc::default(),
        }
    }
}

impl Drop for Fate {
    /// A frozen peer may still wake up and write, so what is detained is never given back.
    fn drop(&mut self) {
        self.detained.lock().drain(..).for_each(std::mem::forget);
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
}
