//! One epoch's council, and the connections that carry its letters.
//!
//! The watch thread answers and keeps the time, so a member that has joined needs no thread of the
//! program's. A session does without its group, which may have failed to form.
//!
//! The end of a member that has gone on without this one is no proof of death, or this one would go
//! on as well. A decree can be lost, so each kind of proof rules that out at its source:
//!
//! - What a member sees on its own host counts only if its [slate](super::evictions) is clean.
//! - A member gives its will, or resigns, only if it has not gone on.
//! - A goodbye from another host says nothing of any epoch, and does not count.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allfold_proto::consensus::{Consensus, ConsensusMessage, Decision, Stance};
use allfold_proto::membership::{
    Departure, DepartureKind, Epoch, MemberId, NOTABLE_SILENCE, PeerInfo, Verdict, VerdictKind,
};

use crate::control::registry::Registry;
use crate::group::evictions::Reading;
use crate::group::{GroupState, evictions};
use crate::sync::{AtomicBool, Condvar, Mutex, Ordering};
use crate::transport::{Dispatch, Message, Outbox, Peer, Purpose};

pub(crate) struct Session {
    pub epoch: Epoch,
    /// The first epoch in its chain.
    pub root: Epoch,
    pub rank: usize,
    pub infos: Vec<PeerInfo>,
    /// Why the epoch is over, and its first collective that fails. `grow` gives no reason.
    cause: OnceLock<(u64, Verdict)>,
    /// Some member has joined or resigned, so the group will not form if it has not yet.
    is_summoned: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    consensus: Consensus,
    /// By rank, and empty once the session has ended.
    links: Vec<Link>,
    growth: Option<Growth>,
    next: Option<Arc<Session>>,
    is_left_out: bool,
}

#[derive(Default)]
struct Link {
    peer: Option<Arc<Peer>>,
    /// The group's own evidence has been passed to the council.
    is_reported: bool,
}

/// What all members that are in `grow` know.
pub(crate) struct Growth {
    /// The members' cards by rank, with the contacts that the larger group needs.
    pub infos: Vec<PeerInfo>,
    /// Each with the rank at whose door it waits.
    pub newcomers: Vec<(usize, PeerInfo)>,
    /// Those of this host, whose deaths can then be proven.
    pub met: Vec<Arc<Peer>>,
}

pub(crate) enum Progress {
    /// This member is in it.
    Decided(Decision),
    LeftOut,
    Awaits(Vec<usize>),
    Lacks(Vec<usize>),
    Resigned,
}

impl Session {
    /// It has yet to be put in the directory.
    pub(crate) fn new<'a>(
        (epoch, root): (Epoch, Epoch),
        (rank, infos): (usize, Vec<PeerInfo>),
        silence_limit: Duration,
        known: impl Iterator<Item = &'a Arc<Peer>>,
    ) -> Arc<Self> {
        let known: HashMap<_, _> = known.map(|peer| (peer.id(), peer)).collect();
        let link = |info: &PeerInfo| Link {
            peer: known.get(&info.id).map(|&peer| Arc::clone(peer)),
            is_reported: false,
        };
        let (consensus, links) =
            (Consensus::new(rank, infos.len(), silence_limit), infos.iter().map(link).collect());
        let state = State { consensus, links, growth: None, next: None, is_left_out: false };
        Arc::new(Self {
            epoch,
            root,
            rank,
            infos,
            cause: OnceLock::new(),
            is_summoned: AtomicBool::new(false),
            state: Mutex::new(state),
            changed: Condvar::default(),
        })
    }

    pub(crate) fn cause(&self) -> Option<&(u64, Verdict)> {
        self.cause.get()
    }

    pub(crate) fn is_summoned(&self) -> bool {
        self.is_summoned.load(Ordering::Acquire)
    }

    pub fn has_joined(&self) -> bool {
        self.state.lock().consensus.has_joined()
    }

    /// That of the next epoch, if it has been decided and this member is in it.
    pub(crate) fn next(&self) -> Option<Arc<Self>> {
        self.state.lock().next.clone()
    }

    /// Once the program has the next group, that epoch is no longer this one's to resign from.
    pub(crate) fn hand_over(&self) {
        self.state.lock().next = None;
    }

    pub(crate) fn join(
        &self,
        (stance, growth): (Stance, Option<Growth>),
        cause: Option<(u64, Verdict)>,
        patience: Duration,
    ) {
        let state = &mut *self.state.lock();
        if state.consensus.has_joined() {
            return;
        }
        state.consensus.join(stance, patience);
        state.growth = growth;
        self.is_summoned.store(true, Ordering::Release);
        let Some((from_seq, verdict)) = cause else { return };
        for rank in
            (0..self.infos.len()).filter(|&it| verdict.culprits.contains(&self.infos[it].id))
        {
            match verdict.kind {
                VerdictKind::Late => state.consensus.note_late(rank),
                VerdictKind::Dead | VerdictKind::Unreachable => state.consensus.doubt(rank),
                _ => {}
            }
        }
        let _ = self.cause.set((from_seq, verdict));
    }

    /// On the caller's word, in this epoch and in those that have been decided after it.
    pub(crate) fn note_dead(&self, ids: &[MemberId]) {
        let state = &mut *self.state.lock();
        let ranks = (0..self.infos.len()).filter(|&rank| ids.contains(&self.infos[rank].id));
        ranks.for_each(|rank| state.consensus.note_dead(rank));
        state.next.as_ref().inspect(|next| next.inherit_deaths(ids));
    }

    /// An epoch that was decided with one of these in it cannot form, so it is not waited for.
    fn inherit_deaths(&self, ids: &[MemberId]) {
        let Some(rank) = self.infos.iter().position(|info| ids.contains(&info.id)) else { return };
        let verdict =
            Verdict::on_rank(VerdictKind::Dead, &self.infos[rank], rank, "has died or left");
        let _ = self.cause.set((1, verdict));
        self.is_summoned.store(true, Ordering::Release);
        self.note_dead(ids);
    }

    /// Sleeps for up to `nap`, unless the session has ended.
    pub(crate) fn progress(&self, nap: Duration) -> Progress {
        let mut state = self.state.lock();
        if !state.links.is_empty() {
            state = self.changed.wait(state, nap);
        }
        match (state.consensus.decision(), state.consensus.missing()) {
            _ if state.is_left_out => Progress::LeftOut,
            (Some(decision), _) => Progress::Decided(decision.clone()),
            _ if state.links.is_empty() => Progress::Resigned,
            (None, []) => Progress::Awaits(state.consensus.awaited()),
            (None, missing) => Progress::Lacks(missing.to_vec()),
        }
    }

    pub(crate) fn hear(&self, registry: &Registry, peer: &Peer, dispatch: Dispatch) {
        let Some(from) = self.infos.iter().position(|info| info.id == peer.id()) else { return };
        let state = &mut *self.state.lock();
        let Some(link) = state.links.get_mut(from) else { return };
        link.peer = registry.context.member(peer.id()).or(link.peer.take());
        dispatch.cause.into_iter().for_each(|cause| _ = self.cause.set(cause));
        self.is_summoned.store(true, Ordering::Release);
        state.consensus.hear(from, dispatch.consensus_message);
        // At once, since the next letter may be about the next epoch.
        if state.consensus.decision().is_some() {
            self.send_consensus_messages(registry, state);
            self.conclude(registry, state);
        }
    }

    /// `group` is the epoch's group, if it has formed here.
    pub(crate) fn tend(&self, registry: &Registry, group: Option<&GroupState>, awake: Duration) {
        let state = &mut *self.state.lock();
        if state.links.is_empty() {
            return;
        }
        let ended_here = self.gather_evidence(registry, state, group);
        match evictions::read(&registry.context.me, self.root) {
            Reading::Clean => ended_here.into_iter().for_each(|it| state.consensus.note_dead(it)),
            Reading::Full => {}
            Reading::LeftOut => {
                self.note_left_out(state);
                return self.end(registry, state, None);
            }
        }
        state.consensus.advance(awake);
        self.send_consensus_messages(registry, state);
        if state.consensus.decision().is_some() {
            self.conclude(registry, state);
        }
    }

    /// Returns the ranks of this host that have died or left, which is not yet proof.
    fn gather_evidence(
        &self,
        registry: &Registry,
        state: &mut State,
        group: Option<&GroupState>,
    ) -> Vec<usize> {
        let is_final =
            |departure: &Departure| !matches!(departure.departure_kind, DepartureKind::Lost(_));
        let has_ended = |peer: &Peer| {
            peer.is_dead.load(Ordering::Acquire) || peer.departure.get().is_some_and(is_final)
        };
        let mut ended_here = Vec::new();
        for (rank, link) in state.links.iter_mut().enumerate().filter(|it| it.0 != self.rank) {
            if link.peer.is_none() {
                link.peer = registry.context.member(self.infos[rank].id);
            }
            let has_left_group = |group: &GroupState| {
                has_ended(&group.peers[rank]) || group.departure(rank).is_some_and(is_final)
            };
            if registry.context.is_far(&self.infos[rank]) {
                let multi_host = group.and_then(|group| group.multi_host.as_ref());
                if multi_host
                    .is_some_and(|multi_host| multi_host.gossip.lock().is_proven_dead(rank))
                {
                    state.consensus.note_dead(rank);
                }
            } else if link.peer.as_deref().is_some_and(has_ended)
                || group.is_some_and(has_left_group)
            {
                ended_here.push(rank);
            }
            let is_news = !link.is_reported && group.is_some_and(|group| group.is_absent(rank));
            link.is_reported |= is_news;
            if is_news || link.peer.as_ref().is_some_and(|peer| peer.departure.get().is_some()) {
                state.consensus.doubt(rank);
            }
            link.peer
                .as_ref()
                .inspect(|peer| report_heartbeat(registry, &mut state.consensus, rank, peer));
        }
        ended_here
    }

    fn send_consensus_messages(&self, registry: &Registry, state: &mut State) {
        for (rank, consensus_message) in state.consensus.take_consensus_messages() {
            let (info, link) = (&self.infos[rank], &mut state.links[rank]);
            if consensus_message.is_request() && registry.context.is_far(info) {
                let peer = link.peer.insert(registry.context.far_member(info));
                // Each time, since a member that has gone on answers a knock only once.
                if peer.outbox.lock().lacks_line() {
                    registry.context.reactor.request(info.id, Purpose::Line);
                }
            }
            let Some(peer) = registry.context.member(info.id) else { continue };
            // Requests are repeated, and must leave room for the decree in a frozen rank's socket.
            if !consensus_message.is_request() || peer.silence() < NOTABLE_SILENCE && peer.flush() {
                let cause = self.cause().filter(|_| consensus_message.is_request()).cloned();
                peer.send(&Message::consensus(self.epoch, cause, consensus_message), None);
            }
        }
    }

    /// For members that the caller has chosen. Only the others hear of it.
    pub(crate) fn dictate(&self, registry: &Registry, members: &[usize]) {
        let state = &mut *self.state.lock();
        let decision =
            Decision { members: members.to_vec(), stance: Stance::default(), is_dictated: true };
        let outcasts = decision.outcasts(self.infos.len());
        let word = Message::consensus(
            self.epoch,
            None,
            ConsensusMessage::last_word(Some(decision.clone())),
        );
        for peer in outcasts.filter_map(|rank| registry.context.member(self.infos[rank].id)) {
            peer.send(&word, None);
        }
        self.end(registry, state, Some(decision));
    }

    fn conclude(&self, registry: &Registry, state: &mut State) {
        let Some(decision) = state.consensus.decision().cloned() else { return };
        match decision.new_rank_of(self.rank) {
            Some(_) if decision.is_dictated => {}
            Some(rank) => {
                let next = self.successor(registry, state, &decision, rank);
                registry.table.lock().sessions.open.push(Arc::clone(&next));
                state.next = Some(next);
            }
            None => self.note_left_out(state),
        }
        self.end(registry, state, Some(decision));
    }

    fn note_left_out(&self, state: &mut State) {
        let (info, what) = (&self.infos[self.rank], "was left out when the group re-formed");
        let _ = self.cause.set((1, Verdict::on_rank(VerdictKind::Excluded, info, self.rank, what)));
        state.is_left_out = true;
    }

    fn successor(
        &self,
        registry: &Registry,
        state: &State,
        decision: &Decision,
        rank: usize,
    ) -> Arc<Self> {
        let growth = state.growth.as_ref().filter(|_| decision.stance.would_grow);
        let old = growth.map_or(&self.infos, |growth| &growth.infos);
        let newcomers = growth.iter().flat_map(|growth| &growth.newcomers);
        // No more than the members, who thus keep their quorum if the newcomers never come.
        let newcomers = newcomers.filter(|it| decision.members.contains(&it.0)).map(|it| &it.1);
        let newcomers = newcomers.take(decision.members.len());
        let infos: Vec<_> =
            decision.members.iter().map(|&rank| &old[rank]).chain(newcomers).cloned().collect();
        let ids: Vec<_> = infos.iter().map(|info| info.id).collect();
        let epoch = Epoch::hash_of(&(self.epoch, ids));
        let known = state.links.iter().flat_map(|link| &link.peer);
        let known = known.chain(growth.iter().flat_map(|growth| &growth.met));
        let limit = registry.context.settings.heartbeat_timeout;
        let next = Self::new((epoch, self.root), (rank, infos), limit, known);
        let dead = decision.members.iter().filter(|&&rank| state.consensus.is_dead(rank));
        next.inherit_deaths(&dead.map(|&rank| self.infos[rank].id).collect::<Vec<_>>());
        next
    }

    /// This member will take no part in this epoch, or in any that has been decided after it.
    pub(crate) fn resign(&self, registry: &Registry, has_said_departure_kind: bool) {
        let state = &mut *self.state.lock();
        state.next.take().inspect(|next| next.resign(registry, false));
        if state.links.is_empty() {
            return;
        }
        if self.is_summoned() || !has_said_departure_kind {
            let word = Message::consensus(self.epoch, None, ConsensusMessage::last_word(None));
            let peers = self.infos.iter().filter_map(|info| registry.context.member(info.id));
            peers.for_each(|peer| peer.send(&word, None));
        }
        self.end(registry, state, None);
    }

    /// Lets go of the peers, and leaves it to the directory to answer stragglers.
    fn end(&self, registry: &Registry, state: &mut State, decision: Option<Decision>) {
        for peer in self.infos.iter().filter_map(|info| registry.context.member(info.id)) {
            peer.offers.lock().remove(&self.epoch);
        }
        // One that was left out may still choose members, but that must not end the others' chain.
        let is_in_chain = evictions::read(&registry.context.me, self.root) != Reading::LeftOut;
        let binding = decision.iter().filter(|decision| is_in_chain || !decision.is_dictated);
        for rank in binding.flat_map(|decision| decision.outcasts(self.infos.len())) {
            // One whose connection has closed is no member any more, but may be alive.
            let known = state.links.get_mut(rank).and_then(|link| link.peer.take());
            let outcast = known.or_else(|| registry.context.member(self.infos[rank].id));
            outcast.inspect(|outcast| evictions::write(outcast, self.root));
        }
        if decision.as_ref().is_some_and(|decision| decision.members.contains(&self.rank)) {
            // This member has got over the verdict, so that is not why it may go later.
            registry.context.announce_cause(None);
        }
        (state.links, state.growth) = (Vec::new(), None);
        let mut table = registry.table.lock();
        let runtime = table.runtimes.iter().find(|runtime| runtime.group.epoch == self.epoch);
        if let Some(runtime) = runtime.filter(|_| decision.is_some()) {
            runtime.group.note_decision(state.next.as_ref().map(|next| next.epoch));
        }
        table.sessions.close(self, decision);
        self.changed.notify_all();
    }
}

/// Tells the council whether this member hears the peer, if it has a connection that would show.
fn report_heartbeat(registry: &Registry, consensus: &mut Consensus, rank: usize, peer: &Peer) {
    if peer.departure.get().is_some() {
        return consensus.note_disconnected(rank);
    }
    let is_connected = matches!(*peer.outbox.lock(), Outbox::Socket(..) | Outbox::Line(_));
    let silence = peer.silence();
    // A dial that has only just begun is no sign of life.
    if is_connected || silence >= registry.context.settings.heartbeat_timeout {
        consensus.note_silence(rank, silence);
    }
}
