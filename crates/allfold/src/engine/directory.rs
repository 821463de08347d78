//! The groups of one endpoint, and how news of a peer reaches them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::collectives::Collectives;
use super::home::Home;
use super::lane::{AnyLane, Lane};
use super::team::Team;
use super::transfers::Transfers;
use crate::link::{Notice, Peer};
use crate::member::{Cause, Departure, Epoch, Farewell, MemberId};
use crate::sync::{AtomicBool, Condvar, Mutex, Ordering};
use crate::sys::socket::Socket;
use crate::sys::wake::Doorbell;

/// Everything that runs one group.
pub(crate) struct Engine {
    pub team: Arc<Team>,
    pub collectives: Arc<Lane<Collectives>>,
    pub transfers: Arc<Lane<Transfers>>,
    /// The members have been told that this rank has left.
    pub has_left: AtomicBool,
    /// Nobody can ask for its verdict any more.
    pub is_dropped: AtomicBool,
}

impl Engine {
    pub(super) fn new(team: Team) -> Arc<Self> {
        let team = Arc::new(team);
        Arc::new(Self {
            collectives: Lane::new(Arc::clone(&team), Collectives::new(team.rank, team.size())),
            transfers: Lane::new(Arc::clone(&team), Transfers::new(&team)),
            team,
            has_left: AtomicBool::new(false),
            is_dropped: AtomicBool::new(false),
        })
    }

    pub fn lanes(&self) -> [&dyn AnyLane; 2] {
        [&*self.collectives, &*self.transfers]
    }

    pub(super) fn is_finished_with(&self) -> bool {
        self.has_left.load(Ordering::Acquire) && self.is_dropped.load(Ordering::Acquire)
    }

    fn rank_of(&self, id: MemberId) -> Option<usize> {
        self.team.peers.iter().position(|peer| peer.id() == id)
    }

    /// Applies what the member with `rank` has said about this group.
    pub(super) fn hear(&self, rank: usize, notice: Notice, cause: Option<(Cause, Duration)>) {
        match notice {
            Notice::Failed { from_seq, verdict } => {
                self.team.adopt(verdict, from_seq);
                self.lanes().iter().for_each(|lane| lane.stop_if_idle());
            }
            Notice::Left => {
                let farewell = Farewell::Left;
                self.team.note_left(rank, Departure { farewell, cause });
            }
        }
    }
}

/// What the endpoint's threads and its users share.
pub(super) struct Hub {
    pub home: Arc<Home>,
    pub directory: Mutex<Directory>,
    /// Notified after the watch thread has changed the directory or a peer.
    pub changed: Condvar,
    pub watch_bell: Doorbell,
    pub is_closing: AtomicBool,
}

#[derive(Default)]
pub(super) struct Directory {
    pub engines: Vec<Arc<Engine>>,
    /// Connections that we have opened, for the watch thread to take over.
    pub dialled: Vec<Arc<Socket>>,
    /// The latest verdict that each peer has announced, and when.
    causes: HashMap<MemberId, (Cause, Instant)>,
}

impl Directory {
    fn cause(&self, id: MemberId) -> Option<(Cause, Duration)> {
        self.causes.get(&id).map(|(cause, announced)| (cause.clone(), announced.elapsed()))
    }

    pub fn note_cause(&mut self, id: MemberId, cause: Cause) {
        self.causes.insert(id, (cause, Instant::now()));
    }

    pub fn hear(&mut self, peer: &Peer, epoch: Epoch, notice: Notice) {
        let engine = self.engines.iter().find(|engine| engine.team.epoch == epoch);
        if let Some((engine, rank)) = engine.and_then(|e| Some((e, e.rank_of(peer.id())?))) {
            engine.hear(rank, notice, self.cause(peer.id()));
        } else if let Some(offer) = peer.offers.lock().get_mut(&epoch) {
            offer.notices.push(notice);
        }
    }

    pub fn see_off(&mut self, home: &Home, peer: &Peer, farewell: Farewell) {
        let cause = self.cause(peer.id());
        let _ = peer.departure.set(Departure { farewell, cause });
        peer.hang_up();
        peer.waits.lock().clear();
        home.peers.lock().remove(&peer.id());
        self.causes.remove(&peer.id());
        self.raise_alarms(peer.id());
    }

    pub fn raise_alarms(&self, id: MemberId) {
        let concerned = self.engines.iter().filter(|engine| engine.rank_of(id).is_some());
        concerned.for_each(|engine| engine.team.raise_alarm());
    }
}
