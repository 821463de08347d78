//! An endpoint's open consensus sessions, and the outcomes of those that have ended. The outcomes
//! are kept to answer members that ask late.

use std::collections::VecDeque;
use std::sync::Arc;

use allfold_proto::consensus::Decision;
use allfold_proto::membership::{Epoch, PeerInfo};

use super::session::Session;
use crate::transport::{Peer, PeerMessage};

/// A rank that has been cut off for more epochs than this gets no answer, and so no quorum.
const REMEMBERED_EPOCHS: usize = 64;

#[derive(Default)]
pub(crate) struct SessionTable {
    pub open: Vec<Arc<Session>>,
    past: VecDeque<EndedSession>,
}

struct EndedSession {
    epoch: Epoch,
    /// `None` if this member has resigned.
    decision: Option<Decision>,
    /// The members that were left out, who may come back and ask.
    left_out: Vec<PeerInfo>,
}

impl SessionTable {
    /// Moves a session to the ended ones. No decision means that this member has resigned.
    pub fn close(&mut self, session: &Session, decision: Option<Decision>) {
        let epoch = session.epoch;
        self.open.retain(|open| open.epoch != epoch);
        self.past.retain(|past| past.epoch != epoch);
        let excluded_ranks =
            decision.iter().flat_map(|decision| decision.excluded_ranks(session.members.len()));
        let left_out = excluded_ranks.map(|rank| session.members[rank].clone()).collect();
        self.past.truncate(REMEMBERED_EPOCHS - 1);
        self.past.push_front(EndedSession { epoch, decision, left_out });
    }

    /// The members of the open sessions, and those that the ended ones have left out.
    pub(super) fn known_members(&self) -> impl Iterator<Item = &PeerInfo> {
        let current = self.open.iter().flat_map(|session| &session.members);
        current.chain(self.past.iter().flat_map(|past| &past.left_out))
    }

    pub(super) fn has_ended(&self, epoch: Epoch) -> bool {
        self.past.iter().any(|past| past.epoch == epoch)
    }

    /// Tells a member how an epoch has ended, if it has. Returns whether it has.
    pub(super) fn send_final_answer(&self, peer: &Peer, epoch: Epoch) -> bool {
        let Some(past) = self.past.iter().find(|past| past.epoch == epoch) else { return false };
        peer.send(&PeerMessage::final_answer(epoch, past.decision.clone()), None);
        true
    }

    /// Returns whether the peer's offer comes too late for the group to form. If that epoch has
    /// ended, the peer is told how.
    pub fn reject_late_offer(&self, peer: &Peer, epoch: Epoch) -> bool {
        self.send_final_answer(peer, epoch)
            || self.open.iter().any(|open| open.epoch == epoch && open.has_begun())
    }
}
