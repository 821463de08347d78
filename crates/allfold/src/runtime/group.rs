//! One group's lanes and team, and what it makes of its members' news.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allfold_proto::membership::{
    Cause, Departure, DepartureKind, GroupRequest, MemberId, Update, Verdict,
};

use super::collectives::Collectives;
use super::op_queue::{AnyOpQueue, OpQueue};
use crate::control::forming::session::Session;
use crate::group::GroupState;
use crate::p2p::Transfers;
use crate::sync::{AtomicBool, Ordering};
use crate::transport::{Message, Notice, Peer};

/// Everything that runs one group.
pub(crate) struct GroupRuntime {
    pub group: Arc<GroupState>,
    request: GroupRequest,
    pub collectives: Arc<OpQueue<Collectives>>,
    pub transfers: Arc<OpQueue<Transfers>>,
    /// The members have been told that this rank has left.
    pub has_left: AtomicBool,
    /// Nobody can ask for its verdict any more.
    pub is_dropped: AtomicBool,
    /// The group has been re-formed, and the program has its successor.
    pub has_moved_on: AtomicBool,
    pub session: OnceLock<Arc<Session>>,
}

impl GroupRuntime {
    pub(crate) fn new(request: GroupRequest, group: Arc<GroupState>) -> Arc<Self> {
        Arc::new(Self {
            collectives: OpQueue::new(Arc::clone(&group), Collectives::new(&group)),
            transfers: OpQueue::new(Arc::clone(&group), Transfers::new(&group)),
            group,
            request,
            has_left: AtomicBool::new(false),
            is_dropped: AtomicBool::new(false),
            has_moved_on: AtomicBool::new(false),
            session: OnceLock::new(),
        })
    }

    pub fn op_queues(&self) -> [&dyn AnyOpQueue; 2] {
        [&*self.collectives, &*self.transfers]
    }

    pub(crate) fn is_finished_with(&self) -> bool {
        self.has_left.load(Ordering::Acquire) && self.is_dropped.load(Ordering::Acquire)
    }

    pub(crate) fn rank_of(&self, id: MemberId) -> Option<usize> {
        self.group.peers.iter().position(|peer| peer.id() == id)
    }

    /// Fails the group if a member is forming another in its place, and lets that member know.
    /// Across hosts a group forms once its partners agree, which may be before such an offer comes.
    pub(crate) fn reject_other_offers(&self, peer: &Peer) {
        let Self { group, request, .. } = self;
        let is_other = |epoch, key| epoch != group.epoch && key == request.key;
        let other =
            peer.offers.lock().extract_if(|&epoch, it| is_other(epoch, it.request.key)).last();
        if let Some((_, offer)) = other {
            let sides = [(&group.context.me.info, request), (&peer.info, &offer.request)];
            group.declare(GroupRequest::mismatch(sides));
            let (epoch, request, local_ranks) =
                (group.epoch, request.clone(), group.mailboxes.len());
            let own = Message::Offer {
                epoch,
                request,
                local_ranks,
                spans_hosts: true,
                is_crowded: false,
            };
            peer.send(&own, None);
        }
    }

    /// Applies what the member with `rank` has said about this group.
    pub(crate) fn hear(&self, rank: usize, notice: Notice, cause: Option<(Cause, Duration)>) {
        let departure = Departure { departure_kind: DepartureKind::Left, cause };
        let updates = match (notice, &self.group.multi_host) {
            (Notice::Failed { from_seq, verdict }, None) => return self.adopt(verdict, from_seq),
            (Notice::Left, None) => return self.group.note_left(rank, departure),
            (Notice::Failed { from_seq, verdict }, Some(_)) => {
                vec![Update::Failed { from_seq, verdict }]
            }
            (Notice::Left, Some(_)) => {
                vec![Update::Gone { rank, departure, leave_notice: None }]
            }
            (Notice::Updates(updates), _) => updates,
        };
        let Some(multi_host) = &self.group.multi_host else { return };
        let mut gossip = multi_host.gossip.lock();
        for update in updates {
            gossip.post(rank, update);
        }
    }

    pub(crate) fn adopt(&self, verdict: Verdict, from_seq: u64) {
        self.group.adopt(verdict, from_seq);
        self.op_queues().iter().for_each(|op_queue| op_queue.stop_if_idle());
    }

    /// In a group that spans hosts: answers what has been asked, passes the news on, and acts on it.
    /// `awake` is the time since the last tick, if this is one.
    pub(crate) fn tend_gossip(&self, awake: Option<Duration>) {
        let group = &*self.group;
        let Some(multi_host) = &group.multi_host else { return };
        let mut gossip = multi_host.gossip.lock();
        if let Some(awake) = awake {
            gossip.tick(awake, |rank| group.peers[rank].silence());
        }
        // Its waits matter only until it has got past the call.
        if let Some(asked) = gossip.asked() {
            let is_past = group.finished.load(Ordering::Acquire) >= asked;
            let waits = if is_past { Vec::new() } else { group.context.me.waits.lock().clone() };
            gossip.answer(multi_host.standing(asked, waits));
        }
        let failure = gossip
            .failure()
            .filter(|failure| !group.must_fail(failure.0) || group.verdict().is_none());
        let failure = failure.map(|(from_seq, verdict)| (from_seq, verdict.clone()));
        let is_new = |&(rank, _): &(usize, &Departure)| group.departure(rank).is_none();
        let gone: Vec<_> =
            gossip.departures().filter(is_new).map(|(rank, it)| (rank, it.clone())).collect();
        // Time alone makes a rank absent for good, so waiting calls look again at each tick.
        let is_alarming = awake.is_some() && (group.is_alarmed() || gossip.is_limit_near());
        drop(gossip);
        // First, since a call that fails may end the process.
        multi_host.pass_on_news(
            &group.context,
            group.epoch,
            &group.peers,
            !self.has_left.load(Ordering::Acquire),
        );
        if let Some((from_seq, verdict)) = failure {
            self.adopt(verdict, from_seq);
        }
        gone.into_iter().for_each(|(rank, departure)| group.note_left(rank, departure));
        if is_alarming {
            group.raise_alarm();
        }
    }
}
