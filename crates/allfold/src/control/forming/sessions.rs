//! An endpoint's sessions, what it remembers of those that have ended, and how letters reach either.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allfold_proto::consensus::{ConsensusMessage, Decision};
use allfold_proto::membership::{Epoch, MemberId, PeerInfo};

use super::session::Session;
use crate::control::registry::{GroupTable, Registry};
use crate::runtime::group::GroupRuntime;
use crate::sync::Ordering;
use crate::transport::{Dispatch, Message, Peer};

/// A rank that has been cut off for more epochs than this gets no answer, and so no quorum.
const REMEMBERED_EPOCHS: usize = 64;

#[derive(Default)]
pub(crate) struct Sessions {
    pub open: Vec<Arc<Session>>,
    past: VecDeque<Past>,
}

struct Past {
    epoch: Epoch,
    last_word: ConsensusMessage,
    /// The members that were left out, who may come back and ask.
    outcasts: Vec<PeerInfo>,
}

impl Sessions {
    /// Without a decree, this member has resigned.
    pub fn close(&mut self, session: &Session, decision: Option<Decision>) {
        let epoch = session.epoch;
        self.open.retain(|open| open.epoch != epoch);
        self.past.retain(|past| past.epoch != epoch);
        let outcasts = decision.iter().flat_map(|decision| decision.outcasts(session.infos.len()));
        let outcasts = outcasts.map(|rank| session.infos[rank].clone()).collect();
        self.past.truncate(REMEMBERED_EPOCHS - 1);
        self.past.push_front(Past {
            epoch,
            last_word: ConsensusMessage::last_word(decision),
            outcasts,
        });
    }

    /// Tells a member how an epoch has ended, if it has. Returns whether it has.
    fn tell_end(&self, peer: &Peer, epoch: Epoch) -> bool {
        let past = self.past.iter().find(|past| past.epoch == epoch);
        past.inspect(|past| {
            peer.send(&Message::consensus(epoch, None, past.last_word.clone()), None)
        })
        .is_some()
    }

    /// Whether the peer's offer comes too late for the group to form.
    pub fn turn_down_offer(&self, peer: &Peer, epoch: Epoch) -> bool {
        self.tell_end(peer, epoch)
            || self.open.iter().any(|open| open.epoch == epoch && open.is_summoned())
    }
}

impl GroupTable {
    /// A group that was formed from scratch gets its session when that is first needed.
    pub fn session_of(&mut self, runtime: &GroupRuntime) -> Arc<Session> {
        let group = &*runtime.group;
        Arc::clone(runtime.session.get_or_init(|| {
            let infos = group.peers.iter().map(|peer| peer.info.clone()).collect();
            let limit = group.context.settings.heartbeat_timeout;
            let (epochs, known) = ((group.epoch, group.root), group.peers.iter());
            let session = Session::new(epochs, (group.rank, infos), limit, known);
            self.sessions.open.push(Arc::clone(&session));
            session
        }))
    }

    /// The card of a member, past or present, whose connection has been lost.
    pub fn info_of(&self, id: MemberId) -> Option<PeerInfo> {
        let Sessions { open, past } = &self.sessions;
        let infos = self.runtimes.iter().flat_map(|it| &it.group.peers).map(|peer| &peer.info);
        let infos = infos.chain(open.iter().flat_map(|session| &session.infos));
        infos.chain(past.iter().flat_map(|past| &past.outcasts)).find(|info| info.id == id).cloned()
    }
}

impl Registry {
    pub fn hear_consensus(&self, peer: &Peer, dispatch: Dispatch) {
        let (mut table, epoch) = (self.table.lock(), dispatch.epoch);
        if dispatch.consensus_message.is_request() && table.sessions.tell_end(peer, epoch) {
            return;
        }
        let open = table.sessions.open.iter().find(|open| open.epoch == epoch).cloned();
        let runtime = table.runtimes.iter().find(|runtime| runtime.group.epoch == epoch).cloned();
        let session = open.or_else(|| runtime.map(|runtime| table.session_of(&runtime)));
        drop(table);
        session.inspect(|session| session.hear(self, peer, dispatch));
    }

    /// For the watch thread, after anything has happened.
    pub fn tend_sessions(&self, runtimes: &[Arc<GroupRuntime>], awake: Duration) {
        runtimes.iter().for_each(|runtime| runtime.heed_session(self));
        let mut sessions = self.table.lock().sessions.open.clone();
        sessions.retain(|session| session.is_summoned());
        for session in sessions {
            let runtime = runtimes.iter().find(|runtime| runtime.group.epoch == session.epoch);
            session.tend(self, runtime.map(|runtime| &*runtime.group), awake);
        }
    }
}

impl GroupRuntime {
    /// A group fails once a council sits on it, and a rank that has left takes no part in that.
    pub(crate) fn heed_session(&self, registry: &Registry) {
        let Some(session) = self.session.get() else { return };
        if self.has_left.load(Ordering::Acquire) {
            session.resign(registry, true);
        } else if let Some((from_seq, verdict)) = session.cause()
            && (self.group.verdict().is_none() || !self.group.must_fail(*from_seq))
        {
            self.adopt(verdict.clone(), *from_seq);
        }
    }
}
