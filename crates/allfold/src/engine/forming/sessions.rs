//! An endpoint's sessions, what it remembers of those that have ended, and how letters reach either.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::session::Session;
use crate::engine::endpoint::directory::{Directory, Hub};
use crate::engine::group::Engine;
use crate::link::{Dispatch, Message, Peer};
use crate::member::{Card, Decree, Epoch, Letter, MemberId};
use crate::sync::Ordering;

/// A rank that has been cut off for more epochs than this gets no answer, and so no quorum.
const REMEMBERED_EPOCHS: usize = 64;

#[derive(Default)]
pub(crate) struct Sessions {
    pub open: Vec<Arc<Session>>,
    past: VecDeque<Past>,
}

struct Past {
    epoch: Epoch,
    last_word: Letter,
    /// The members that were left out, who may come back and ask.
    outcasts: Vec<Card>,
}

impl Sessions {
    /// Without a decree, this member has resigned.
    pub fn close(&mut self, session: &Session, decree: Option<Decree>) {
        let epoch = session.epoch;
        self.open.retain(|open| open.epoch != epoch);
        self.past.retain(|past| past.epoch != epoch);
        let outcasts = decree.iter().flat_map(|decree| decree.outcasts(session.cards.len()));
        let outcasts = outcasts.map(|rank| session.cards[rank].clone()).collect();
        self.past.truncate(REMEMBERED_EPOCHS - 1);
        self.past.push_front(Past { epoch, last_word: Letter::last_word(decree), outcasts });
    }

    /// Tells a member how an epoch has ended, if it has. Returns whether it has.
    fn tell_end(&self, peer: &Peer, epoch: Epoch) -> bool {
        let past = self.past.iter().find(|past| past.epoch == epoch);
        past.inspect(|past| peer.send(&Message::council(epoch, None, past.last_word.clone()), None))
            .is_some()
    }

    /// Whether the peer's offer comes too late for the group to form.
    pub fn turn_down_offer(&self, peer: &Peer, epoch: Epoch) -> bool {
        self.tell_end(peer, epoch)
            || self.open.iter().any(|open| open.epoch == epoch && open.is_summoned())
    }
}

impl Directory {
    /// A group that was formed from scratch gets its session when that is first needed.
    pub fn session_of(&mut self, engine: &Engine) -> Arc<Session> {
        let team = &*engine.team;
        Arc::clone(engine.session.get_or_init(|| {
            let cards = team.peers.iter().map(|peer| peer.card.clone()).collect();
            let limit = team.home.settings.heartbeat_timeout;
            let (epochs, known) = ((team.epoch, team.root), team.peers.iter());
            let session = Session::new(epochs, (team.rank, cards), limit, known);
            self.sessions.open.push(Arc::clone(&session));
            session
        }))
    }

    /// The card of a member, past or present, whose connection has been lost.
    pub fn card_of(&self, id: MemberId) -> Option<Card> {
        let Sessions { open, past } = &self.sessions;
        let cards = self.engines.iter().flat_map(|it| &it.team.peers).map(|peer| &peer.card);
        let cards = cards.chain(open.iter().flat_map(|session| &session.cards));
        cards.chain(past.iter().flat_map(|past| &past.outcasts)).find(|card| card.id == id).cloned()
    }
}

impl Hub {
    pub fn hear_council(&self, peer: &Peer, dispatch: Dispatch) {
        let (mut directory, epoch) = (self.directory.lock(), dispatch.epoch);
        if dispatch.letter.is_request() && directory.sessions.tell_end(peer, epoch) {
            return;
        }
        let open = directory.sessions.open.iter().find(|open| open.epoch == epoch).cloned();
        let engine = directory.engines.iter().find(|engine| engine.team.epoch == epoch).cloned();
        let session = open.or_else(|| engine.map(|engine| directory.session_of(&engine)));
        drop(directory);
        session.inspect(|session| session.hear(self, peer, dispatch));
    }

    /// For the watch thread, after anything has happened.
    pub fn tend_sessions(&self, engines: &[Arc<Engine>], awake: Duration) {
        engines.iter().for_each(|engine| engine.heed_session(self));
        let mut sessions = self.directory.lock().sessions.open.clone();
        sessions.retain(|session| session.is_summoned());
        for session in sessions {
            let engine = engines.iter().find(|engine| engine.team.epoch == session.epoch);
            session.tend(self, engine.map(|engine| &*engine.team), awake);
        }
    }
}

impl Engine {
    /// A group fails once a council sits on it, and a rank that has left takes no part in that.
    pub(crate) fn heed_session(&self, hub: &Hub) {
        let Some(session) = self.session.get() else { return };
        if self.has_left.load(Ordering::Acquire) {
            session.resign(hub, true);
        } else if let Some((from_seq, verdict)) = session.cause()
            && (self.team.verdict().is_none() || !self.team.dooms(*from_seq))
        {
            self.adopt(verdict.clone(), *from_seq);
        }
    }
}
