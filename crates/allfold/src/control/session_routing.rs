//! Connects an endpoint's groups to their consensus sessions: creates a session when one is needed,
//! hands each message to the right one, and fails a group whose epoch is ending.

use std::sync::Arc;
use std::time::Duration;

use allfold_proto::membership::{MemberId, PeerInfo};

use super::session::Session;
use crate::control::managed_runtime::ManagedRuntime;
use crate::control::registry::{GroupTable, Registry};
use crate::sync::Ordering;
use crate::transport::{ConsensusEnvelope, Peer};

impl GroupTable {
    /// Returns the group's session. A group that was formed from scratch gets one on first use.
    pub fn session_of(&mut self, runtime: &ManagedRuntime) -> Arc<Session> {
        let group = &*runtime.group;
        Arc::clone(runtime.session.get_or_init(|| {
            let members = group.peers.iter().map(|peer| peer.info.clone()).collect();
            let limit = group.context.settings.heartbeat_timeout;
            let (epochs, known) = ((group.epoch, group.root), group.peers.iter());
            let session = Session::new(epochs, (group.rank, members), limit, known);
            self.sessions.open.push(Arc::clone(&session));
            session
        }))
    }

    /// Finds the peer info of a past or present member, to reconnect after its connection was lost.
    pub fn info_of(&self, id: MemberId) -> Option<PeerInfo> {
        let members = self.runtimes.iter().flat_map(|it| &it.group.peers).map(|peer| &peer.info);
        members.chain(self.sessions.known_members()).find(|info| info.id == id).cloned()
    }
}

impl Registry {
    pub fn handle_consensus_message(&self, peer: &Peer, envelope: ConsensusEnvelope) {
        let (mut table, epoch) = (self.table.lock(), envelope.epoch);
        if envelope.consensus_message.is_request() && table.sessions.send_final_answer(peer, epoch)
        {
            return;
        }
        let open = table.sessions.open.iter().find(|open| open.epoch == epoch).cloned();
        let runtime = table.runtime_of(epoch).cloned();
        let session = open.or_else(|| runtime.map(|runtime| table.session_of(&runtime)));
        drop(table);
        session.inspect(|session| session.handle_message(self, peer, envelope));
    }

    /// Advances every session that has begun. The watch thread calls this each time it wakes.
    pub fn advance_sessions(&self, runtimes: &[Arc<ManagedRuntime>], awake: Duration) {
        runtimes.iter().for_each(|runtime| runtime.apply_session(self));
        let mut sessions = self.table.lock().sessions.open.clone();
        sessions.retain(|session| session.has_begun());
        for session in sessions {
            let runtime = runtimes.iter().find(|runtime| runtime.group.epoch == session.epoch);
            session.advance(self, runtime.map(|runtime| &*runtime.group), awake);
        }
    }
}

impl ManagedRuntime {
    /// Fails the group with its session's cause, once there is one. If this rank has left the
    /// group, it resigns from the session instead.
    pub(crate) fn apply_session(&self, registry: &Registry) {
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
