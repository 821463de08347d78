//! The watch thread's TCP sockets: it makes the connections to other hosts, and reads the lines.
//!
//! Of two members, the one with the lower id dials, so that they never make two connections for
//! one purpose. The other *knocks*: it connects only to ask for that.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::news::handle;
use crate::engine::endpoint::directory::Hub;
use crate::link::{Note, Outbox, PROTOCOL, Peer, Purpose};
use crate::member::{Farewell, MemberId};
use crate::net::{Arrival, Conduit, Gate, Line};
use crate::sys::clock::AwakeClock;
use crate::sys::wake::Poller;

/// A dial that fails after this long got no answer, which a frozen member would not give either.
const UNANSWERED: Duration = Duration::from_secs(5);

/// The watch thread looks at every tick, so a longer gap means that it was not running.
const LONGEST_LOOK: Duration = Duration::from_millis(100);

struct Dial {
    peer: Arc<Peer>,
    purpose: Purpose,
    /// When the first attempt began, and this one.
    since: [Duration; 2],
}

pub(crate) struct Operator {
    hub: Arc<Hub>,
    gate: Option<Gate>,
    /// Has the lines, by their members' ids.
    lines: Poller,
    dials: HashMap<u64, Dial>,
    tokens: u64,
    /// Connections from members whose cards have not got here yet.
    early: Vec<(Conduit, Note, Duration)>,
    clock: AwakeClock,
}

impl Operator {
    pub fn new(hub: Arc<Hub>) -> io::Result<Self> {
        let (dials, early) = (HashMap::new(), Vec::new());
        let clock = AwakeClock::new(LONGEST_LOOK);
        Ok(Self { hub, gate: None, lines: Poller::new()?, dials, tokens: 0, early, clock })
    }

    pub fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let lines = self.gate.iter().map(|_| PollFd::new(&self.lines, PollFlags::IN));
        lines.chain(self.gate.iter().flat_map(Gate::poll_fds)).collect()
    }

    /// Handles all that has happened.
    pub fn serve(&mut self) {
        let hub = Arc::clone(&self.hub);
        if self.gate.is_none() {
            self.gate = hub.directory.lock().gate.take();
        }
        if self.gate.is_none() {
            return;
        }
        self.clock.look();
        let now = self.clock.now();
        for (id, purpose) in hub.home.antenna.take_requests() {
            hub.home.member(id).into_iter().for_each(|peer| self.connect(peer, purpose, now));
        }
        for (conduit, note, since) in std::mem::take(&mut self.early) {
            self.answer(conduit, note, since);
        }
        for arrival in self.gate.as_mut().map(Gate::advance).unwrap_or_default() {
            match arrival {
                Arrival::Accepted { conduit, note } => match postcard::from_bytes::<Note>(&note) {
                    Ok(note) if (note.protocol, note.to) == (PROTOCOL, hub.home.me.id()) => {
                        self.answer(conduit, note, now)
                    }
                    _ => {}
                },
                Arrival::Connected { token, conduit } => match self.dials.remove(&token) {
                    Some(dial) if self.is_dialler(&dial.peer) => {
                        self.install(&dial.peer, dial.purpose, conduit)
                    }
                    _ => {}
                },
                Arrival::Failed { token, reason } => {
                    self.dials
                        .remove(&token)
                        .into_iter()
                        .for_each(|dial| self.give_up(dial, &reason));
                }
            }
        }
        self.lines.for_each_ready(|id| {
            hub.home.member(MemberId(id)).iter().for_each(|peer| read_line(&hub, peer))
        });
    }

    fn is_dialler(&self, peer: &Peer) -> bool {
        self.hub.home.me.id() < peer.id()
    }

    fn connect(&mut self, peer: Arc<Peer>, purpose: Purpose, since: Duration) {
        let (Some(gate), Some(far), Some(contact)) =
            (&mut self.gate, peer.far(), &peer.card.contact)
        else {
            return;
        };
        let is_missing = match purpose {
            Purpose::Line => peer.outbox.lock().lacks_line(),
            Purpose::Strand(index) => far.wire.expect(index),
        };
        let is_under_way = |dial: &Dial| Arc::ptr_eq(&dial.peer, &peer) && dial.purpose == purpose;
        if is_missing && !self.dials.values().any(is_under_way) {
            let note =
                Note { protocol: PROTOCOL, from: self.hub.home.me.id(), to: peer.id(), purpose };
            self.tokens += 1;
            gate.dial(self.tokens, contact, postcard::to_stdvec(&note).unwrap_or_default());
            self.dials
                .insert(self.tokens, Dial { peer, purpose, since: [since, self.clock.now()] });
        }
    }

    fn answer(&mut self, conduit: Conduit, note: Note, since: Duration) {
        let now = self.clock.now();
        match self.hub.home.member(note.from).or_else(|| self.welcome_back(note)) {
            Some(peer) if self.is_dialler(&peer) => self.connect(peer, note.purpose, now),
            Some(peer) => self.install(&peer, note.purpose, conduit),
            None if now - since < self.hub.home.settings.heartbeat_timeout.max(UNANSWERED) => {
                // Knocks are repeated.
                self.early.retain(|(_, it, _)| (it.from, it.purpose) != (note.from, note.purpose));
                self.early.push((conduit, note, since));
            }
            None => {}
        }
    }

    /// A member that was lost asks for a line when it has joined a council.
    fn welcome_back(&self, note: Note) -> Option<Arc<Peer>> {
        let card = self.hub.directory.lock().card_of(note.from);
        let card =
            card.filter(|card| note.purpose == Purpose::Line && self.hub.home.is_far(card))?;
        Some(self.hub.home.far_member(&card))
    }

    fn install(&self, peer: &Arc<Peer>, purpose: Purpose, conduit: Conduit) {
        match (peer.far(), purpose) {
            (None, _) => {}
            (Some(far), Purpose::Strand(index)) => far.wire.install(index, conduit),
            (Some(_), Purpose::Line) => {
                self.lines.add(&conduit, peer.id().0);
                peer.outbox.lock().install(Line::new(conduit));
                // The handshake may have read ahead.
                read_line(&self.hub, peer);
            }
        }
    }

    fn give_up(&mut self, dial: Dial, reason: &str) {
        let (Dial { peer, purpose, since }, hub) = (dial, Arc::clone(&self.hub));
        let [in_all, this_time] = since.map(|since| self.clock.now() - since);
        if this_time >= UNANSWERED && in_all < hub.home.settings.heartbeat_timeout {
            return self.connect(peer, purpose, since[0]);
        }
        // It may have dialled us meanwhile; and a wire can do with one strand.
        let is_needed = match (purpose, peer.far()) {
            (Purpose::Line, _) => matches!(*peer.outbox.lock(), Outbox::Connecting(_)),
            (Purpose::Strand(0), Some(far)) => far.wire.give_up(),
            (Purpose::Strand(_), _) => false,
        };
        if is_needed {
            // Its last words count.
            read_line(&hub, &peer);
            hub.see_off(&peer, Farewell::Lost(format!("could not be reached ({reason})")));
        }
    }
}

fn read_line(hub: &Hub, peer: &Peer) {
    loop {
        let received = match &mut *peer.outbox.lock() {
            Outbox::Line(line) => line.receive(),
            _ => return,
        };
        match received.map(|bytes| bytes.map(|bytes| postcard::from_bytes(&bytes))) {
            Ok(Some(Ok(message))) => handle(hub, peer, message, Vec::new()),
            Ok(None) => return,
            Ok(Some(Err(_))) | Err(_) => return hub.see_off(peer, Farewell::hung_up()),
        }
    }
}
