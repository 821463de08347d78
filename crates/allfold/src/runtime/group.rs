//! One group's state and operation queues, and how it acts on updates from its members.

use std::sync::Arc;
use std::time::Duration;

use allfold_proto::membership::{Departure, GroupRequest, MemberId, Update, Verdict};

use super::collectives::Collectives;
use super::op_queue::{OpQueue, PendingOps};
use super::transfers::Transfers;
use crate::group::GroupState;
use crate::sync::{AtomicBool, Ordering};
use crate::transport::{Peer, PeerMessage, TrafficClass};

/// Everything that runs one group.
pub(crate) struct GroupRuntime {
    pub group: Arc<GroupState>,
    request: GroupRequest,
    pub collectives: Arc<OpQueue<Collectives>>,
    pub transfers: Arc<OpQueue<Transfers>>,
    /// The members have been told that this rank has left.
    pub has_left: AtomicBool,
    /// The program has dropped the group, so nobody can ask for its verdict any more.
    pub is_dropped: AtomicBool,
    /// The group has been re-formed, and the program has its successor.
    pub is_superseded: AtomicBool,
}

impl GroupRuntime {
    pub(crate) fn new(request: GroupRequest, group: Arc<GroupState>) -> Self {
        let (collectives, transfers) = (Collectives::new(&group), Transfers::new(&group));
        Self {
            collectives: OpQueue::new(Arc::clone(&group), TrafficClass::Collectives, collectives),
            transfers: OpQueue::new(Arc::clone(&group), TrafficClass::Transfers, transfers),
            group,
            request,
            has_left: AtomicBool::new(false),
            is_dropped: AtomicBool::new(false),
            is_superseded: AtomicBool::new(false),
        }
    }

    pub fn op_queues(&self) -> [&OpQueue<dyn PendingOps>; 2] {
        [&*self.collectives, &*self.transfers]
    }

    pub(crate) fn can_be_removed(&self) -> bool {
        self.has_left.load(Ordering::Acquire) && self.is_dropped.load(Ordering::Acquire)
    }

    pub(crate) fn rank_of(&self, id: MemberId) -> Option<usize> {
        self.group.peers.iter().position(|peer| peer.id() == id)
    }

    /// Fails the group if a member is forming a different group in its place, and tells that
    /// member. Across hosts a group forms as soon as this rank's partners agree, so such an offer
    /// may arrive afterwards.
    pub(crate) fn reject_other_offers(&self, peer: &Peer) {
        let Self { group, request, .. } = self;
        if let Some((other, verdict)) =
            peer.other_offer(&group.context.me.info, group.epoch, request)
        {
            peer.offers.lock().remove(&other);
            group.declare(verdict);
            let (epoch, request, local_ranks) =
                (group.epoch, request.clone(), group.mailboxes.len());
            let own = PeerMessage::Offer {
                epoch,
                request,
                local_ranks,
                spans_hosts: true,
                is_oversubscribed: false,
            };
            peer.send(&own, None);
        }
    }

    /// Applies what the member with `rank` has said about this group.
    pub(crate) fn apply_update(&self, rank: usize, update: Update) {
        match (&self.group.multi_host, update) {
            (Some(multi_host), update) => _ = multi_host.gossip.lock().post(rank, update),
            (None, Update::Failed { from_seq, verdict }) => self.adopt(verdict, from_seq),
            (None, Update::Gone { departure, .. }) => self.group.note_left(rank, departure),
            (None, _) => {}
        }
    }

    /// Accepts another rank's verdict, which fails the calls from number `from_seq` on.
    pub(crate) fn adopt(&self, verdict: Verdict, from_seq: u64) {
        self.group.adopt(verdict, from_seq);
        self.op_queues().iter().for_each(|op_queue| op_queue.stop_if_idle());
    }

    /// For a group that spans hosts: answers a status query, forwards new gossip, and applies it.
    /// `awake` is the time since the watch thread's last tick, if this call is for a tick.
    pub(crate) fn process_gossip(&self, awake: Option<Duration>) {
        let group = &*self.group;
        let Some(multi_host) = &group.multi_host else { return };
        let mut gossip = multi_host.gossip.lock();
        if let Some(awake) = awake {
            gossip.tick(awake, |rank| group.peers[rank].silence());
        }
        // What this rank waits for matters only until it has finished the call in question.
        if let Some(asked) = gossip.asked() {
            let is_past = group.finished.load(Ordering::Acquire) >= asked
                && !group.external.lock().has_collective_up_to(asked);
            let waits = if is_past { Vec::new() } else { group.context.me.waits.lock().clone() };
            gossip.answer(multi_host.call_status(asked, group.mailbox().reached().get(), waits));
        }
        let failure = gossip
            .failure()
            .filter(|failure| !group.must_fail(failure.0) || group.verdict().is_none());
        let failure = failure.map(|(from_seq, verdict)| (from_seq, verdict.clone()));
        let is_new = |&(rank, _): &(usize, &Departure)| group.departure(rank).is_none();
        let gone: Vec<_> =
            gossip.departures().filter(is_new).map(|(rank, it)| (rank, it.clone())).collect();
        // A rank can come to count as absent just because time has passed, so waiting calls check
        // again at each tick.
        let is_alarming = awake.is_some() && (group.has_absent_member() || gossip.is_limit_near());
        drop(gossip);
        // Forward first, since a call that fails may end the process.
        let may_dial = !self.has_left.load(Ordering::Acquire);
        multi_host.forward_updates(&group.context, group.epoch, &group.peers, may_dial);
        if let Some((from_seq, verdict)) = failure {
            self.adopt(verdict, from_seq);
        }
        gone.into_iter().for_each(|(rank, departure)| group.note_left(rank, departure));
        if is_alarming {
            group.signal_absence();
        }
    }
}
