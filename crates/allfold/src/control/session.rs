//! The state of a *session*: the consensus that ends one epoch and decides on the next.
//!
//! The watch thread answers messages and keeps the time, so a member that has joined the consensus
//! needs none of the program's threads. A session does not depend on its group, which may have
//! failed to form. The steps that need the endpoint are in `session_driver.rs`.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allfold_proto::consensus::{Consensus, Decision, MemberInput};
use allfold_proto::membership::{Epoch, MemberId, PeerInfo, Verdict, VerdictKind};

use crate::sync::{AtomicBool, Condvar, Mutex, Ordering};
use crate::transport::Peer;

/// One member's part in the consensus on one epoch. Lock `state` before the group table.
pub(crate) struct Session {
    pub epoch: Epoch,
    /// The epoch that was formed from scratch, and from which this one descends.
    pub root: Epoch,
    pub rank: usize,
    pub members: Vec<PeerInfo>,
    /// The number of the first collective that fails, and why the epoch is over. `grow` sets none.
    pub(super) cause: OnceLock<(u64, Verdict)>,
    /// Some member has joined or resigned, so the group will not form if it has not yet.
    pub(super) has_begun: AtomicBool,
    pub(super) state: Mutex<SessionState>,
    pub(super) changed: Condvar,
}

pub(super) struct SessionState {
    pub(super) consensus: Consensus,
    /// By rank, and empty once the session has ended.
    pub(super) links: Vec<MemberLink>,
    pub(super) growth: Option<Growth>,
    pub(super) next: Option<Arc<Session>>,
    pub(super) is_left_out: bool,
}

/// The session's view of one member.
pub(super) struct MemberLink {
    pub(super) peer: Option<Arc<Peer>>,
    /// Consensus has been told that the group found this member absent.
    pub(super) is_reported: bool,
}

/// The joiners to add to the next epoch. All members that are in `grow` know the same list.
pub(crate) struct Growth {
    /// The members' peer info by rank, with the contacts that the larger group needs.
    pub members: Vec<PeerInfo>,
    /// Each joiner, with the rank whose join listener it is connected to.
    pub joiners: Vec<(usize, PeerInfo)>,
    /// The joiners on this host. They are connected already, so that their deaths can be proven.
    pub met: Vec<Arc<Peer>>,
}

pub(crate) enum SessionStatus {
    /// The next epoch has been decided, and this member is in it.
    Decided(Decision),
    LeftOut,
    /// Consensus is waiting for these ranks.
    Awaits(Vec<usize>),
    /// There is no quorum without these ranks.
    Lacks(Vec<usize>),
    Resigned,
}

impl Session {
    /// Creates a session, which the caller then adds to the group table. `known` are the peers that
    /// this endpoint already has.
    pub(crate) fn new<'a>(
        (epoch, root): (Epoch, Epoch),
        (rank, members): (usize, Vec<PeerInfo>),
        silence_limit: Duration,
        known: impl Iterator<Item = &'a Arc<Peer>>,
    ) -> Arc<Self> {
        let known: HashMap<_, _> = known.map(|peer| (peer.id(), peer)).collect();
        let link = |info: &PeerInfo| MemberLink {
            peer: known.get(&info.id).map(|&peer| Arc::clone(peer)),
            is_reported: false,
        };
        let consensus = Consensus::new(rank, members.len(), silence_limit);
        let links = members.iter().map(link).collect();
        let state = SessionState { consensus, links, growth: None, next: None, is_left_out: false };
        Arc::new(Self {
            epoch,
            root,
            rank,
            members,
            cause: OnceLock::new(),
            has_begun: AtomicBool::new(false),
            state: Mutex::new(state),
            changed: Condvar::default(),
        })
    }

    pub(crate) fn cause(&self) -> Option<&(u64, Verdict)> {
        self.cause.get()
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::Acquire)
    }

    pub fn has_joined(&self) -> bool {
        self.state.lock().consensus.has_joined()
    }

    /// The session of the next epoch, if that has been decided and this member is in it.
    pub(crate) fn next(&self) -> Option<Arc<Self>> {
        self.state.lock().next.clone()
    }

    /// Called once the program has the next group. Resigning from this epoch then no longer resigns
    /// from the next.
    pub(crate) fn forget_next(&self) {
        self.state.lock().next = None;
    }

    /// Enters the consensus with this member's vote. Only the first call has any effect.
    pub(crate) fn join(
        &self,
        (input, growth): (MemberInput, Option<Growth>),
        cause: Option<(u64, Verdict)>,
        timeout: Duration,
    ) {
        let state = &mut *self.state.lock();
        if state.consensus.has_joined() {
            return;
        }
        state.consensus.join(input, timeout);
        state.growth = growth;
        self.has_begun.store(true, Ordering::Release);
        let Some((from_seq, verdict)) = cause else { return };
        for rank in verdict.ranks(self.members.iter().map(|info| info.id)) {
            match verdict.kind {
                VerdictKind::Late => state.consensus.note_late(rank),
                VerdictKind::Dead | VerdictKind::Unreachable => state.consensus.suspect(rank),
                _ => {}
            }
        }
        let _ = self.cause.set((from_seq, verdict));
    }

    /// Records deaths that the caller vouches for, in this epoch and in those decided after it.
    pub(crate) fn note_dead(&self, ids: &[MemberId]) {
        let state = &mut *self.state.lock();
        let ranks = (0..self.members.len()).filter(|&rank| ids.contains(&self.members[rank].id));
        ranks.for_each(|rank| state.consensus.note_dead(rank));
        state.next.as_ref().inspect(|next| next.inherit_deaths(ids));
    }

    /// Gives this epoch up at once if it has one of these dead members, since it cannot form.
    pub(super) fn inherit_deaths(&self, ids: &[MemberId]) {
        let Some(rank) = self.members.iter().position(|info| ids.contains(&info.id)) else {
            return;
        };
        let verdict =
            Verdict::on_rank(VerdictKind::Dead, &self.members[rank], rank, "has died or left");
        let _ = self.cause.set((1, verdict));
        self.has_begun.store(true, Ordering::Release);
        self.note_dead(ids);
    }

    /// Returns the status, after waiting up to `sleep` for the session to end.
    pub(crate) fn await_status(&self, sleep: Duration) -> SessionStatus {
        let mut state = self.state.lock();
        if !state.links.is_empty() {
            state = self.changed.wait(state, sleep);
        }
        match (state.consensus.decision(), state.consensus.missing()) {
            _ if state.is_left_out => SessionStatus::LeftOut,
            (Some(decision), _) => SessionStatus::Decided(decision.clone()),
            _ if state.links.is_empty() => SessionStatus::Resigned,
            (None, []) => SessionStatus::Awaits(state.consensus.awaited()),
            (None, missing) => SessionStatus::Lacks(missing.to_vec()),
        }
    }
}
