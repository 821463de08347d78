//! One group's lanes and team, and what it makes of its members' news.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::collectives::Collectives;
use super::forming::session::Session;
use super::lane::{AnyLane, Lane};
use super::team::Team;
use super::transfers::Transfers;
use crate::link::{Message, Notice, Peer};
use crate::member::{Cause, Departure, Fact, Farewell, GroupRequest, MemberId, Verdict};
use crate::sync::{AtomicBool, Ordering};

/// Everything that runs one group.
pub(crate) struct Engine {
    pub team: Arc<Team>,
    request: GroupRequest,
    pub collectives: Arc<Lane<Collectives>>,
    pub transfers: Arc<Lane<Transfers>>,
    /// The members have been told that this rank has left.
    pub has_left: AtomicBool,
    /// Nobody can ask for its verdict any more.
    pub is_dropped: AtomicBool,
    /// The group has been re-formed, and the program has its successor.
    pub has_moved_on: AtomicBool,
    pub session: OnceLock<Arc<Session>>,
}

impl Engine {
    pub(super) fn new(request: GroupRequest, team: Arc<Team>) -> Arc<Self> {
        Arc::new(Self {
            collectives: Lane::new(Arc::clone(&team), Collectives::new(&team)),
            transfers: Lane::new(Arc::clone(&team), Transfers::new(&team)),
            team,
            request,
            has_left: AtomicBool::new(false),
            is_dropped: AtomicBool::new(false),
            has_moved_on: AtomicBool::new(false),
            session: OnceLock::new(),
        })
    }

    pub fn lanes(&self) -> [&dyn AnyLane; 2] {
        [&*self.collectives, &*self.transfers]
    }

    pub(super) fn is_finished_with(&self) -> bool {
        self.has_left.load(Ordering::Acquire) && self.is_dropped.load(Ordering::Acquire)
    }

    pub(super) fn rank_of(&self, id: MemberId) -> Option<usize> {
        self.team.peers.iter().position(|peer| peer.id() == id)
    }

    /// Fails the group if a member is forming another in its place, and lets that member know.
    /// Across hosts a group forms once its partners agree, which may be before such an offer comes.
    pub(super) fn reject_other_offers(&self, peer: &Peer) {
        let Self { team, request, .. } = self;
        let is_other = |epoch, key| epoch != team.epoch && key == request.key;
        let other =
            peer.offers.lock().extract_if(|&epoch, it| is_other(epoch, it.request.key)).last();
        if let Some((_, offer)) = other {
            let sides = [(&team.home.me.card, request), (&peer.card, &offer.request)];
            team.declare(GroupRequest::mismatch(sides));
            let (epoch, request, seats) = (team.epoch, request.clone(), team.mailboxes.len());
            let own =
                Message::Offer { epoch, request, seats, spans_hosts: true, is_crowded: false };
            peer.send(&own, None);
        }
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
                vec![Fact::Gone { rank, departure, will: None }]
            }
            (Notice::Facts(facts), _) => facts,
        };
        let Some(spread) = &self.team.spread else { return };
        let mut board = spread.board.lock();
        for fact in facts {
            board.post(rank, fact);
        }
    }

    pub(super) fn adopt(&self, verdict: Verdict, from_seq: u64) {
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
        let is_alarming = awake.is_some() && (team.is_alarmed() || board.is_limit_near());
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
