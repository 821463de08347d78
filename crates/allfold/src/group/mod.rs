//! One group's members, their mailboxes, and whether the group has failed.

mod absences;
pub(crate) mod context;
pub(crate) mod evictions;
pub(crate) mod failed;
pub(crate) mod multi_host;
mod quarantine;
pub(crate) mod status_query;
mod verdicts;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allfold_proto::membership::{Departure, Epoch, Verdict};
use allfold_proto::program::HostMap;

use crate::error::Error;
use crate::record::FlightRecorder;
use crate::stream::Label;
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering};
use crate::transport::{Channel, ChannelId, Mailbox, Notifier, Peer, Pipe, Rings, Track};
use context::Context;
use multi_host::MultiHost;
use quarantine::Quarantined;

pub(crate) struct GroupState {
    pub context: Arc<Context>,
    pub epoch: Epoch,
    /// The first epoch in its chain of re-formings.
    pub root: Epoch,
    pub name: Arc<str>,
    pub rank: usize,
    pub peers: Vec<Arc<Peer>>,
    pub map: Arc<HostMap>,
    /// This rank's place on its host. If the group has one host, seats are ranks.
    pub local_rank: usize,
    /// Those of this host, by seat.
    pub mailboxes: Vec<Mailbox>,
    /// `None` on one host.
    pub multi_host: Option<MultiHost>,
    /// Whether ranks outnumber cores. The same on all ranks of a host.
    pub is_crowded: bool,
    /// The number of the last collective that has ended here.
    pub finished: AtomicU64,
    pub flight_recorder: Arc<FlightRecorder>,
    pub error_state: ErrorState,
}

pub(crate) struct ErrorState {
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
    quarantined: Mutex<Vec<Quarantined>>,
    /// A clone lives as long as the GPU is still working for a call that has failed.
    stragglers: Arc<()>,
}

impl ErrorState {
    pub fn new(size: usize, timeout: Duration) -> Self {
        Self {
            timeout: Mutex::new(timeout),
            failed_from: AtomicU64::new(u64::MAX),
            verdict: OnceLock::new(),
            error: OnceLock::new(),
            is_alarmed: AtomicBool::new(false),
            left: (0..size).map(|_| OnceLock::new()).collect(),
            sequel: OnceLock::new(),
            quarantined: Mutex::default(),
            stragglers: Arc::default(),
        }
    }
}

impl Drop for ErrorState {
    /// A frozen peer may still wake up and write, so what is detained is never given back.
    fn drop(&mut self) {
        self.quarantined.lock().drain(..).for_each(std::mem::forget);
    }
}

impl GroupState {
    #[inline]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    #[inline]
    pub fn mailbox(&self) -> &Mailbox {
        &self.mailboxes[self.local_rank]
    }

    #[inline]
    pub fn others(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (0..self.rank).chain(self.rank + 1..self.size())
    }

    /// The members on this host, this one included.
    pub fn local_peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.map.local_peers_of(self.rank).iter().map(|&rank| &self.peers[rank])
    }

    /// One to each rank.
    pub fn pipes(&self, track: Track) -> Vec<Pipe> {
        let pipe = |(rank, peer): (usize, &Arc<Peer>)| match peer.far() {
            Some(far) => {
                Pipe::RemotePeer(Arc::clone(&far.wire), ChannelId::new(self.epoch, track as usize))
            }
            None => Pipe::Near(Rings::new(self.local_rank, self.map.local_rank_of(rank), track)),
        };
        self.peers.iter().enumerate().map(pipe).collect()
    }

    pub fn name_of(&self, rank: usize) -> String {
        self.peers[rank].info.as_rank(rank)
    }

    pub fn label(&self, what: &'static str, number: Option<u64>) -> Label {
        let group = Some(Arc::clone(&self.name));
        Label { what, number, group }
    }

    pub fn timeout(&self) -> Duration {
        *self.error_state.timeout.lock()
    }

    pub fn set_timeout(&self, timeout: Duration) {
        *self.error_state.timeout.lock() = timeout;
    }

    /// Wakes whoever sleeps on this channel in these seats.
    #[inline(always)]
    pub fn ring(&self, channel: Channel, local_ranks: impl IntoIterator<Item = usize>) {
        let notifiers = local_ranks
            .into_iter()
            .map(|local_rank| (self.mailboxes[local_rank].notifier(channel), local_rank));
        Notifier::ring_all(notifiers, |local_rank| {
            self.peers[self.map.local_peers_of(self.rank)[local_rank]].ring()
        });
    }

    #[inline(always)]
    pub fn ring_all(&self, channel: Channel) {
        self.ring(channel, 0..self.mailboxes.len());
    }

    #[inline(always)]
    pub fn ring_self(&self, channel: Channel) {
        self.ring(channel, [self.local_rank]);
    }

    /// Whether a peer seems to be on this thread's core, where spinning would only keep it out.
    pub fn shares_a_core(&self) -> bool {
        let core = rustix::thread::sched_getcpu() as u64 + 1;
        let last_core =
            |local_rank: usize| self.mailboxes[local_rank].waiting_core().load(Ordering::Relaxed);
        if last_core(self.local_rank) != core {
            self.mailbox().waiting_core().store(core, Ordering::Relaxed);
        }
        (0..self.mailboxes.len())
            .any(|local_rank| local_rank != self.local_rank && last_core(local_rank) == core)
    }

    pub fn wake_own_op_queues(&self) {
        self.ring_self(Channel::Collectives);
        self.ring_self(Channel::Transfers);
    }
}
