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
use crate::member::{Cause, Departure, Epoch, Fact, Farewell, MemberId, Verdict};
use crate::net::Gate;
use crate::sync::{AtomicBool, Condvar, Mutex, Ordering};
use crate::sys::socket::Socket;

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
    pub(super) fn new(team: Arc<Team>) -> Arc<Self> {
        Arc::new(Self {
            collectives: Lane::new(Arc::clone(&team), Collectives::new(&team)),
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
        let departure = Departure { farewell: Farewell::Left, cause };
        let facts = match (notice, &self.team.spread) {
            (Notice::Failed { from_seq, verdict }, None) => return self.adopt(verdict, from_seq),
            (Notice::Left, None) => return self.team.note_left(rank, departure),
            (Notice::Failed { from_seq, verdict }, Some(_)) => {
                vec![Fact::Failed { from_seq, verdict }]
            }
            (Notice::Left, Some(_)) => {
                vec![Fact::Gone { rank, departure: departure.clone(), will: None }]
            }
            (Notice::Facts(facts), _) => facts,
        };
        let Some(spread) = &self.team.spread else { return };
        let mut board = spread.board.lock();
        for mut fact in facts {
            // Only its neighbours have heard why it gave up, if it did.
            if let Fact::Gone { rank: gone, departure: Departure { cause, .. }, .. } = &mut fact
                && *gone == rank
            {
                cause.clone_from(&departure.cause);
            }
            board.post(rank, fact);
        }
    }

    fn adopt(&self, verdict: Verdict, from_seq: u64) {
        self.team.adopt(verdict, from_seq);
        self.lanes().iter().for_each(|lane| lane.stop_if_idle());
    }

    /// In a group that spans hosts: answers what has been asked, passes the news on, and acts on it.
    /// `awake` is the time since the last tick, if this is one.
    pub(super) fn tend_board(&self, awake: Option<Duration>) {
        let team = &*self.team;
        let Some(spread) = &team.spread else { return };
        let mut board = spread.board.lock();
        if let Some(awake) = awake {
            board.tick(awake, |rank| team.peers[rank].silence());
        }
        // Its waits matter only until it has got past the call.
        if let Some(asked) = board.asked() {
            let is_past = team.finished.load(Ordering::Acquire) >= asked;
            let waits = if is_past { Vec::new() } else { team.home.me.waits.lock().clone() };
            board.answer(spread.standing(asked, waits));
        }
        let failure =
            board.failure().filter(|failure| !team.dooms(failure.0) || team.verdict().is_none());
        let failure = failure.map(|(from_seq, verdict)| (from_seq, verdict.clone()));
        let is_new = |&(rank, _): &(usize, &Departure)| team.departure(rank).is_none();
        let gone: Vec<_> =
            board.departures().filter(is_new).map(|(rank, it)| (rank, it.clone())).collect();
        // Time alone makes a rank absent for good, so waiting calls look again at each tick.
        let is_alarming = awake.is_some()
            && (team.is_alarmed()
                || !board.silent_for(team.home.settings.heartbeat_timeout).is_empty());
        drop(board);
        // First, since a call that fails may end the process.
        spread.pass_on_news(
            &team.home,
            team.epoch,
            &team.peers,
            !self.has_left.load(Ordering::Acquire),
        );
        if let Some((from_seq, verdict)) = failure {
            self.adopt(verdict, from_seq);
        }
        gone.into_iter().for_each(|(rank, departure)| team.note_left(rank, departure));
        if is_alarming {
            team.raise_alarm();
        }
    }
}

/// What the endpoint's threads and its users share.
pub(super) struct Hub {
    pub home: Arc<Home>,
    pub directory: Mutex<Directory>,
    /// Notified after the watch thread has changed the directory or a peer.
    pub changed: Condvar,
    pub is_closing: AtomicBool,
}

impl Hub {
    /// Only the first farewell counts.
    pub fn see_off(&self, peer: &Peer, farewell: Farewell) {
        if peer.departure.get().is_none() {
            self.directory.lock().see_off(&self.home, peer, farewell);
        }
    }
}

#[derive(Default)]
pub(super) struct Directory {
    pub engines: Vec<Arc<Engine>>,
    /// Connections that we have opened, for the watch thread to take over.
    pub dialled: Vec<Arc<Socket>>,
    /// The TCP listener, likewise.
    pub gate: Option<Gate>,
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

    fn see_off(&mut self, home: &Home, peer: &Peer, farewell: Farewell) {
        let cause = self.cause(peer.id());
        let _ = peer.departure.set(Departure { farewell, cause });
        peer.hang_up();
        peer.waits.lock().clear();
        home.peers.lock().remove(&peer.id());
        self.causes.remove(&peer.id());
        self.raise_alarms(peer.id());
    }

    pub fn raise_alarms(&self, id: MemberId) {
        let concerned =
            self.engines.iter().filter_map(|engine| Some((engine, engine.rank_of(id)?)));
        concerned.for_each(|(engine, rank)| engine.team.note_absent(rank));
    }
}
