//! One epoch's council, and the connections that carry its letters.
//!
//! The watch thread answers and keeps the time, so a member that has joined needs no thread of the
//! program's. A session does without its group, which may have failed to form.
//!
//! The end of a member that has gone on without this one is no proof of death, or this one would go
//! on as well. A decree can be lost, so each kind of proof rules that out at its source:
//!
//! - What a member sees on its own host counts only if its [slate](super::slate) is clean.
//! - A member gives its will, or resigns, only if it has not gone on.
//! - A goodbye from another host says nothing of any epoch, and does not count.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::slate::{self, Reading};
use crate::engine::endpoint::directory::Hub;
use crate::engine::team::Team;
use crate::error::ErrorKind;
use crate::link::{Dispatch, Message, Outbox, Peer, Purpose};
use crate::member::{
    Card, Council, Decree, Departure, Epoch, Farewell, Letter, MemberId, NOTABLE_SILENCE, Stance,
    Verdict,
};
use crate::sync::{AtomicBool, Condvar, Mutex, Ordering};

pub(crate) struct Session {
    pub epoch: Epoch,
    /// The first epoch in its chain.
    pub root: Epoch,
    pub rank: usize,
    pub cards: Vec<Card>,
    /// Why the epoch is over, and its first collective that fails. `grow` gives no reason.
    cause: OnceLock<(u64, Verdict)>,
    /// Some member has joined or resigned, so the group will not form if it has not yet.
    is_summoned: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    council: Council,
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
    pub cards: Vec<Card>,
    /// Each with the rank at whose door it waits.
    pub newcomers: Vec<(usize, Card)>,
    /// Those of this host, whose deaths can then be proven.
    pub met: Vec<Arc<Peer>>,
}

pub(crate) enum Progress {
    /// This member is in it.
    Decided(Decree),
    LeftOut,
    Awaits(Vec<usize>),
    Lacks(Vec<usize>),
    Resigned,
}

impl Session {
    /// It has yet to be put in the directory.
    pub(crate) fn new<'a>(
        (epoch, root): (Epoch, Epoch),
        (rank, cards): (usize, Vec<Card>),
        silence_limit: Duration,
        known: impl Iterator<Item = &'a Arc<Peer>>,
    ) -> Arc<Self> {
        let known: HashMap<_, _> = known.map(|peer| (peer.id(), peer)).collect();
        let link = |card: &Card| Link {
            peer: known.get(&card.id).map(|&peer| Arc::clone(peer)),
            is_reported: false,
        };
        let (council, links) =
            (Council::new(rank, cards.len(), silence_limit), cards.iter().map(link).collect());
        let state = State { council, links, growth: None, next: None, is_left_out: false };
        Arc::new(Self {
            epoch,
            root,
            rank,
            cards,
            cause: OnceLock::new(),
            is_summoned: AtomicBool::new(false),
            state: Mutex::new(state),
            changed: Condvar::default(),
        })
    }

    pub(crate) fn cause(&self) -> Option<&(u64, Verdict)> {
        self.cause.get()
    }

    pub(super) fn is_summoned(&self) -> bool {
        self.is_summoned.load(Ordering::Acquire)
    }

    pub fn has_joined(&self) -> bool {
        self.state.lock().council.has_joined()
    }

    /// That of the next epoch, if it has been decided and this member is in it.
    pub(crate) fn next(&self) -> Option<Arc<Self>> {
        self.state.lock().next.clone()
    }

    /// Once the program has the next group, that epoch is no longer this one's to resign from.
    pub(super) fn hand_over(&self) {
        self.state.lock().next = None;
    }

    pub(crate) fn join(
        &self,
        (stance, growth): (Stance, Option<Growth>),
        cause: Option<(u64, Verdict)>,
        patience: Duration,
    ) {
        let state = &mut *self.state.lock();
        if state.council.has_joined() {
            return;
        }
        state.council.join(stance, patience);
        state.growth = growth;
        self.is_summoned.store(true, Ordering::Release);
        let Some((from_seq, verdict)) = cause else { return };
        for rank in
            (0..self.cards.len()).filter(|&it| verdict.culprits.contains(&self.cards[it].id))
        {
            match verdict.kind {
                ErrorKind::Late => state.council.note_late(rank),
                ErrorKind::Dead | ErrorKind::Unreachable => state.council.doubt(rank),
                _ => {}
            }
        }
        let _ = self.cause.set((from_seq, verdict));
    }

    /// On the caller's word, in this epoch and in those that have been decided after it.
    pub(super) fn note_dead(&self, ids: &[MemberId]) {
        let state = &mut *self.state.lock();
        let ranks = (0..self.cards.len()).filter(|&rank| ids.contains(&self.cards[rank].id));
        ranks.for_each(|rank| state.council.note_dead(rank));
        state.next.as_ref().inspect(|next| next.inherit_deaths(ids));
    }

    /// An epoch that was decided with one of these in it cannot form, so it is not waited for.
    fn inherit_deaths(&self, ids: &[MemberId]) {
        let Some(rank) = self.cards.iter().position(|card| ids.contains(&card.id)) else { return };
        let verdict =
            Verdict::on_rank(ErrorKind::Dead, &self.cards[rank], rank, "has died or left");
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
        match (state.council.decree(), state.council.missing()) {
            _ if state.is_left_out => Progress::LeftOut,
            (Some(decree), _) => Progress::Decided(decree.clone()),
            _ if state.links.is_empty() => Progress::Resigned,
            (None, []) => Progress::Awaits(state.council.awaited()),
            (None, missing) => Progress::Lacks(missing.to_vec()),
        }
    }

    pub(crate) fn hear(&self, hub: &Hub, peer: &Peer, dispatch: Dispatch) {
        let Some(from) = self.cards.iter().position(|card| card.id == peer.id()) else { return };
        let state = &mut *self.state.lock();
        let Some(link) = state.links.get_mut(from) else { return };
        link.peer = hub.home.member(peer.id()).or(link.peer.take());
        dispatch.cause.into_iter().for_each(|cause| _ = self.cause.set(cause));
        self.is_summoned.store(true, Ordering::Release);
        state.council.hear(from, dispatch.letter);
        // At once, since the next letter may be about the next epoch.
        if state.council.decree().is_some() {
            self.send_letters(hub, state);
            self.conclude(hub, state);
        }
    }

    /// `team` is the epoch's group, if it has formed here.
    pub(super) fn tend(&self, hub: &Hub, team: Option<&Team>, awake: Duration) {
        let state = &mut *self.state.lock();
        if state.links.is_empty() {
            return;
        }
        let ended_here = self.gather_evidence(hub, state, team);
        match slate::read(&hub.home.me, self.root) {
            Reading::Clean => ended_here.into_iter().for_each(|it| state.council.note_dead(it)),
            Reading::Full => {}
            Reading::LeftOut => {
                self.note_left_out(state);
                return self.end(hub, state, None);
            }
        }
        state.council.advance(awake);
        self.send_letters(hub, state);
        if state.council.decree().is_some() {
            self.conclude(hub, state);
        }
    }

    /// Returns the ranks of this host that have died or left, which is not yet proof.
    fn gather_evidence(&self, hub: &Hub, state: &mut State, team: Option<&Team>) -> Vec<usize> {
        let is_final = |departure: &Departure| !matches!(departure.farewell, Farewell::Lost(_));
        let has_ended = |peer: &Peer| {
            peer.is_dead.load(Ordering::Acquire) || peer.departure.get().is_some_and(is_final)
        };
        let mut ended_here = Vec::new();
        for (rank, link) in state.links.iter_mut().enumerate().filter(|it| it.0 != self.rank) {
            if link.peer.is_none() {
                link.peer = hub.home.member(self.cards[rank].id);
            }
            let has_left_team = |team: &Team| {
                has_ended(&team.peers[rank]) || team.departure(rank).is_some_and(is_final)
            };
            if hub.home.is_far(&self.cards[rank]) {
                let spread = team.and_then(|team| team.spread.as_ref());
                if spread.is_some_and(|spread| spread.board.lock().is_proven_dead(rank)) {
                    state.council.note_dead(rank);
                }
            } else if link.peer.as_deref().is_some_and(has_ended) || team.is_some_and(has_left_team)
            {
                ended_here.push(rank);
            }
            let is_news = !link.is_reported && team.is_some_and(|team| team.is_absent(rank));
            link.is_reported |= is_news;
            if is_news || link.peer.as_ref().is_some_and(|peer| peer.departure.get().is_some()) {
                state.council.doubt(rank);
            }
            link.peer
                .as_ref()
                .inspect(|peer| report_heartbeat(hub, &mut state.council, rank, peer));
        }
        ended_here
    }

    fn send_letters(&self, hub: &Hub, state: &mut State) {
        for (rank, letter) in state.council.take_letters() {
            let (card, link) = (&self.cards[rank], &mut state.links[rank]);
            if letter.is_request() && hub.home.is_far(card) {
                let peer = link.peer.insert(hub.home.far_member(card));
                // Each time, since a member that has gone on answers a knock only once.
                if peer.outbox.lock().lacks_line() {
                    hub.home.antenna.request(card.id, Purpose::Line);
                }
            }
            let Some(peer) = hub.home.member(card.id) else { continue };
            // Requests are repeated, and must leave room for the decree in a frozen rank's socket.
            if !letter.is_request() || peer.silence() < NOTABLE_SILENCE && peer.flush() {
                let cause = self.cause().filter(|_| letter.is_request()).cloned();
                peer.send(&Message::council(self.epoch, cause, letter), None);
            }
        }
    }

    /// For members that the caller has chosen. Only the others hear of it.
    pub(super) fn dictate(&self, hub: &Hub, members: &[usize]) {
        let state = &mut *self.state.lock();
        let decree =
            Decree { members: members.to_vec(), stance: Stance::default(), is_dictated: true };
        let outcasts = decree.outcasts(self.cards.len());
        let word = Message::council(self.epoch, None, Letter::last_word(Some(decree.clone())));
        for peer in outcasts.filter_map(|rank| hub.home.member(self.cards[rank].id)) {
            peer.send(&word, None);
        }
        self.end(hub, state, Some(decree));
    }

    fn conclude(&self, hub: &Hub, state: &mut State) {
        let Some(decree) = state.council.decree().cloned() else { return };
        match decree.new_rank_of(self.rank) {
            Some(_) if decree.is_dictated => {}
            Some(rank) => {
                let next = self.successor(hub, state, &decree, rank);
                hub.directory.lock().sessions.open.push(Arc::clone(&next));
                state.next = Some(next);
            }
            None => self.note_left_out(state),
        }
        self.end(hub, state, Some(decree));
    }

    fn note_left_out(&self, state: &mut State) {
        let (card, what) = (&self.cards[self.rank], "was left out when the group re-formed");
        let _ = self.cause.set((1, Verdict::on_rank(ErrorKind::Excluded, card, self.rank, what)));
        state.is_left_out = true;
    }

    fn successor(&self, hub: &Hub, state: &State, decree: &Decree, rank: usize) -> Arc<Self> {
        let growth = state.growth.as_ref().filter(|_| decree.stance.would_grow);
        let old = growth.map_or(&self.cards, |growth| &growth.cards);
        let newcomers = growth.iter().flat_map(|growth| &growth.newcomers);
        // No more than the members, who thus keep their quorum if the newcomers never come.
        let newcomers = newcomers.filter(|it| decree.members.contains(&it.0)).map(|it| &it.1);
        let newcomers = newcomers.take(decree.members.len());
        let cards: Vec<_> =
            decree.members.iter().map(|&rank| &old[rank]).chain(newcomers).cloned().collect();
        let ids: Vec<_> = cards.iter().map(|card| card.id).collect();
        let epoch = Epoch::from_facts(&(self.epoch, ids));
        let known = state.links.iter().flat_map(|link| &link.peer);
        let known = known.chain(growth.iter().flat_map(|growth| &growth.met));
        let limit = hub.home.settings.heartbeat_timeout;
        let next = Self::new((epoch, self.root), (rank, cards), limit, known);
        let dead = decree.members.iter().filter(|&&rank| state.council.is_dead(rank));
        next.inherit_deaths(&dead.map(|&rank| self.cards[rank].id).collect::<Vec<_>>());
        next
    }

    /// This member will take no part in this epoch, or in any that has been decided after it.
    pub(super) fn resign(&self, hub: &Hub, has_said_farewell: bool) {
        let state = &mut *self.state.lock();
        state.next.take().inspect(|next| next.resign(hub, false));
        if state.links.is_empty() {
            return;
        }
        if self.is_summoned() || !has_said_farewell {
            let word = Message::council(self.epoch, None, Letter::last_word(None));
            let peers = self.cards.iter().filter_map(|card| hub.home.member(card.id));
            peers.for_each(|peer| peer.send(&word, None));
        }
        self.end(hub, state, None);
    }

    /// Lets go of the peers, and leaves it to the directory to answer stragglers.
    fn end(&self, hub: &Hub, state: &mut State, decree: Option<Decree>) {
        for peer in self.cards.iter().filter_map(|card| hub.home.member(card.id)) {
            peer.offers.lock().remove(&self.epoch);
        }
        // One that was left out may still choose members, but that must not end the others' chain.
        let is_in_chain = slate::read(&hub.home.me, self.root) != Reading::LeftOut;
        let binding = decree.iter().filter(|decree| is_in_chain || !decree.is_dictated);
        for rank in binding.flat_map(|decree| decree.outcasts(self.cards.len())) {
            // One whose connection has closed is no member any more, but may be alive.
            let known = state.links.get_mut(rank).and_then(|link| link.peer.take());
            let outcast = known.or_else(|| hub.home.member(self.cards[rank].id));
            outcast.inspect(|outcast| slate::write(outcast, self.root));
        }
        if decree.as_ref().is_some_and(|decree| decree.members.contains(&self.rank)) {
            // This member has got over the verdict, so that is not why it may go later.
            hub.home.announce_cause(None);
        }
        (state.links, state.growth) = (Vec::new(), None);
        let mut directory = hub.directory.lock();
        let engine = directory.engines.iter().find(|engine| engine.team.epoch == self.epoch);
        if let Some(engine) = engine.filter(|_| decree.is_some()) {
            engine.team.note_decree(state.next.as_ref().map(|next| next.epoch));
        }
        directory.sessions.close(self, decree);
        self.changed.notify_all();
    }
}

/// Tells the council whether this member hears the peer, if it has a connection that would show.
fn report_heartbeat(hub: &Hub, council: &mut Council, rank: usize, peer: &Peer) {
    if peer.departure.get().is_some() {
        return council.note_disconnected(rank);
    }
    let is_connected = matches!(*peer.outbox.lock(), Outbox::Socket(..) | Outbox::Line(_));
    let silence = peer.silence();
    // A dial that has only just begun is no sign of life.
    if is_connected || silence >= hub.home.settings.heartbeat_timeout {
        council.note_silence(rank, silence);
    }
}
