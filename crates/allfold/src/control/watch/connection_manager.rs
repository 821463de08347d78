//! The watch thread's TCP sockets: it makes the connections to other hosts, and reads the lines.
//!
//! Each end dials its own strands. A line is dialled by the member with the lower id, so that two
//! never make two lines. The other *knocks*: it connects only to ask for that.
//!
//! A dial that is refused shows that the member is gone. Any other failure may pass, so the dial is
//! made again until the heartbeat's limit.

use std::collections::HashMap;
use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::sync::Arc;
use std::time::Duration;

use allfold_proto::membership::{DepartureKind, MemberId, PeerInfo, PublicKey};
use allfold_proto::shm::tuning::MAX_RANKS;
use rustix::event::{PollFd, PollFlags};

use super::messages::handle;
use crate::control::registry::Registry;
use crate::limits;
use crate::net::{Arrival, AuthStream, DialFailure, Gate, Line};
use crate::sys::clock::AwakeClock;
use crate::sys::wake::Poller;
use crate::transport::{DataConnection, Note, Outbox, PROTOCOL, Peer, Purpose};

/// The least that a connection waits for its member's card to get here.
const INFO_PATIENCE: Duration = Duration::from_secs(5);

/// Between a dial that has failed and the next.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

/// Firewalls forget a connection after some idle minutes. The interval is a quarter of the
/// heartbeat's limit, within these bounds.
const KEEPALIVE_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(15)];

/// The watch thread looks at every tick, so a longer gap means that it was not running.
const LONGEST_LOOK: Duration = Duration::from_millis(100);

/// A line and a strand from each rank of a group that has formed elsewhere first. Whoever has read
/// the store can add to these, so they also get no more than a quarter of the descriptors.
const MOST_EARLY_CALLERS: usize = 2 * MAX_RANKS;

/// Who a connection says that it is from, and the key that has signed that.
#[derive(Clone, Copy)]
struct Caller {
    note: Note,
    key: PublicKey,
}

impl Caller {
    fn owns(&self, info: &PeerInfo) -> bool {
        info.contact.as_ref().is_some_and(|contact| contact.accepts_signer(self.key))
    }
}

struct Dial {
    peer: Arc<Peer>,
    purpose: Purpose,
    /// When the first attempt began.
    since: Duration,
}

/// A dial between two attempts.
struct Redial {
    dial: Dial,
    due: Duration,
    reason: String,
}

impl Dial {
    fn is_for(&self, peer: &Peer, purpose: Purpose) -> bool {
        std::ptr::eq(&*self.peer, peer) && self.purpose == purpose
    }

    /// A wire can do with one strand.
    fn is_optional(&self) -> bool {
        matches!(self.purpose, Purpose::Strand(1..))
    }

    /// The member may have gone meanwhile, or have dialled the line itself.
    fn is_wanted(&self) -> bool {
        match self.purpose {
            Purpose::Line => self.peer.outbox.lock().lacks_line(),
            Purpose::Strand(_) => self.peer.departure.get().is_none(),
        }
    }
}

pub(crate) struct ConnectionManager {
    registry: Arc<Registry>,
    gate: Option<Gate>,
    /// Has the lines, by their members' ids.
    lines: Poller,
    dials: HashMap<u64, Dial>,
    redials: Vec<Redial>,
    tokens: u64,
    /// Connections from members whose cards have not got here yet.
    early: Vec<(AuthStream, Caller, Duration)>,
    clock: AwakeClock,
}

impl ConnectionManager {
    pub fn new(registry: Arc<Registry>) -> io::Result<Self> {
        let (dials, redials, early) = (HashMap::new(), Vec::new(), Vec::new());
        let clock = AwakeClock::new(LONGEST_LOOK);
        Ok(Self {
            registry,
            gate: None,
            lines: Poller::new()?,
            dials,
            redials,
            tokens: 0,
            early,
            clock,
        })
    }

    pub fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let lines = self.gate.iter().map(|_| PollFd::new(&self.lines, PollFlags::IN));
        lines.chain(self.gate.iter().flat_map(Gate::poll_fds)).collect()
    }

    /// Why the first strand to a member has not been connected yet.
    pub(super) fn describe_data_dial(&self, peer: &Peer) -> String {
        let is_it = |dial: &Dial| dial.is_for(peer, Purpose::Strand(0));
        let running = self.dials.iter().find(|(_, dial)| is_it(dial));
        let running = running.and_then(|(&token, _)| self.gate.as_ref()?.account(token));
        let paused = || Some(self.redials.iter().find(|it| is_it(&it.dial))?.reason.clone());
        running.or_else(paused).unwrap_or_else(|| "no answer".to_owned())
    }

    /// Handles all that has happened.
    pub fn serve(&mut self) {
        let registry = Arc::clone(&self.registry);
        if self.gate.is_none() {
            self.gate = registry.table.lock().gate.take();
        }
        if self.gate.is_none() {
            return;
        }
        self.clock.look();
        let now = self.clock.now();
        self.manage_spare_descriptor();
        for (id, purpose) in registry.context.reactor.take_requests() {
            registry
                .context
                .member(id)
                .into_iter()
                .for_each(|peer| self.connect(Dial { peer, purpose, since: now }));
        }
        let due: Vec<_> = self.redials.extract_if(.., |redial| redial.due <= now).collect();
        due.into_iter().for_each(|redial| self.connect(redial.dial));
        for (auth_stream, caller, since) in std::mem::take(&mut self.early) {
            self.answer(auth_stream, caller, since);
        }
        for arrival in self.gate.as_mut().map(Gate::advance).unwrap_or_default() {
            match arrival {
                Arrival::Accepted { auth_stream, note, key } => {
                    match postcard::from_bytes::<Note>(&note) {
                        Ok(note)
                            if (note.protocol, note.to) == (PROTOCOL, registry.context.me.id()) =>
                        {
                            self.answer(auth_stream, Caller { note, key }, now)
                        }
                        _ => {}
                    }
                }
                Arrival::Connected { token, auth_stream } => {
                    if let Some(dial) = self.dials.remove(&token) {
                        self.abort_if_out_of_descriptors(&dial.peer, dial.purpose);
                        self.complete(&dial, auth_stream);
                    }
                }
                Arrival::Failed { token, failure, reason } => {
                    if let Some(dial) = self.dials.remove(&token) {
                        self.handle_failure(dial, failure, reason);
                    }
                }
            }
        }
        self.lines.for_each_ready(|id| {
            registry.context.member(MemberId(id)).iter().for_each(|peer| read_line(&registry, peer))
        });
    }

    /// A caller that cannot be accepted may be a stranger, which must not end the job. The spare
    /// descriptor lets it in, to find out.
    fn manage_spare_descriptor(&self) {
        let (spare, limit) =
            (&self.registry.spare_fd, self.registry.context.settings.heartbeat_timeout);
        match self.gate.as_ref().and_then(Gate::starved_for) {
            Some(waited) if waited >= limit / 2 => spare.release(),
            Some(_) => {}
            None => drop(spare.regain()),
        }
    }

    /// If a connection to a member has taken the spare descriptor, the next one would find none, and
    /// its caller would blame the network.
    fn abort_if_out_of_descriptors(&self, peer: &Peer, purpose: Purpose) {
        if !matches!(purpose, Purpose::Strand(1..))
            && let Err(error) = self.registry.spare_fd.regain()
        {
            abort_groups_with(&self.registry, peer, &error.to_string());
        }
    }

    fn dials_line_to(&self, peer: &Peer) -> bool {
        self.registry.context.me.id() < peer.id()
    }

    /// Strands that only add speed leave three quarters of the descriptors to the program and to
    /// the connections that are needed.
    fn make_room_for(&self, dial: &Dial) -> bool {
        let open = self.registry.context.reactor.connections() + self.dials.len();
        if dial.is_optional() {
            return (open as u64) < limits::descriptors() / 4;
        }
        limits::make_room_for_descriptors(open);
        true
    }

    fn connect(&mut self, dial: Dial) {
        let mut others = self.dials.values().chain(self.redials.iter().map(|it| &it.dial));
        if !dial.is_wanted()
            || others.any(|other| other.is_for(&dial.peer, dial.purpose))
            || !self.make_room_for(&dial)
        {
            return;
        }
        let Dial { peer, purpose, .. } = &dial;
        let (Some(gate), Some(_), Some(contact)) = (&mut self.gate, peer.far(), &peer.info.contact)
        else {
            return;
        };
        let (from, to) = (self.registry.context.me.id(), peer.id());
        let note = Note { protocol: PROTOCOL, from, to, purpose: *purpose };
        self.tokens += 1;
        gate.dial(self.tokens, contact, postcard::to_stdvec(&note).unwrap_or_default());
        self.dials.insert(self.tokens, dial);
    }

    fn complete(&self, Dial { peer, purpose, .. }: &Dial, auth_stream: AuthStream) {
        if *purpose != Purpose::Line || self.dials_line_to(peer) {
            self.install(peer, *purpose, auth_stream, DataConnection::install);
        }
    }

    fn answer(&mut self, auth_stream: AuthStream, caller: Caller, since: Duration) {
        let (now, Note { from, purpose, .. }) = (self.clock.now(), caller.note);
        let member = self.registry.context.member(from).or_else(|| self.welcome_back(caller));
        if let Some(peer) = member.as_ref().filter(|peer| caller.owns(&peer.info)) {
            self.abort_if_out_of_descriptors(peer, purpose);
        }
        match member {
            Some(peer) if !caller.owns(&peer.info) => {}
            Some(peer) if purpose == Purpose::Line && self.dials_line_to(&peer) => {
                self.connect(Dial { peer, purpose, since: now })
            }
            Some(peer) => self.install(&peer, purpose, auth_stream, DataConnection::add_accepted),
            None if now - since
                < self.registry.context.settings.heartbeat_timeout.max(INFO_PATIENCE) =>
            {
                // Knocks are repeated.
                let subject = |it: &Caller| (it.note.from, it.note.purpose, it.key);
                self.early.retain(|(_, it, _)| subject(it) != subject(&caller));
                let waiting = self.early.len();
                limits::make_room_for_descriptors(2 * (waiting + 1));
                if waiting < MOST_EARLY_CALLERS && (waiting as u64) < limits::descriptors() / 4 {
                    self.early.push((auth_stream, caller, since));
                }
            }
            None => {}
        }
    }

    /// A member that was lost asks for a line when it has joined a council.
    fn welcome_back(&self, caller: Caller) -> Option<Arc<Peer>> {
        let note = caller.note;
        let info = self.registry.table.lock().info_of(note.from).filter(|info| caller.owns(info));
        let info = info
            .filter(|info| note.purpose == Purpose::Line && self.registry.context.is_far(info))?;
        Some(self.registry.context.far_member(&info))
    }

    fn install(
        &self,
        peer: &Peer,
        purpose: Purpose,
        auth_stream: AuthStream,
        add_strand: fn(&Arc<DataConnection>, usize, AuthStream) -> io::Result<()>,
    ) {
        let Some(far) = peer.far() else { return };
        // A line falls idle too, while the job is suspended.
        let [shortest, longest] = KEEPALIVE_INTERVALS;
        auth_stream.keep_alive(
            (self.registry.context.settings.heartbeat_timeout / 4).clamp(shortest, longest),
        );
        let outcome = match purpose {
            Purpose::Strand(index) => add_strand(&far.wire, index, auth_stream),
            Purpose::Line => self.lines.add(&auth_stream, peer.id().0).map(|()| {
                peer.outbox.lock().install(Line::new(auth_stream));
                // The handshake may have read ahead.
                read_line(&self.registry, peer);
            }),
        };
        if let Err(cause) = outcome {
            let reason = format!(
                "epoll: {cause}; free some memory, or raise the sysctl fs.epoll.max_user_watches"
            );
            abort_groups_with(&self.registry, peer, &reason);
        }
    }

    fn handle_failure(&mut self, dial: Dial, failure: DialFailure, reason: String) {
        if dial.is_optional() || !dial.is_wanted() {
            return;
        }
        let (registry, peer, now) = (&*self.registry, &*dial.peer, self.clock.now());
        let limit = registry.context.settings.heartbeat_timeout;
        // Before the limit, at which the others would blame the peer or the network.
        if failure == DialFailure::Local && now - dial.since >= limit / 4 {
            abort_groups_with(registry, peer, &reason);
        }
        let should_retry = match failure {
            DialFailure::Refused => false,
            // While the peer answers, it is for the connection monitor to give up on a strand.
            DialFailure::Network => peer.silence() < limit,
            // It says nothing about the peer.
            DialFailure::Local => true,
        };
        if should_retry {
            return self.redials.push(Redial { dial, due: now + REDIAL_PAUSE, reason });
        }
        match (dial.purpose, peer.far()) {
            (Purpose::Strand(_), Some(far)) => far.wire.give_up(&reason),
            _ => registry
                .see_off(peer, DepartureKind::Lost(format!("could not be reached ({reason})"))),
        }
    }
}

/// For want of something on this host, there is no connection to `peer`.
fn abort_groups_with(registry: &Registry, peer: &Peer, reason: &str) {
    let runtimes = registry.table.lock().runtimes.clone();
    for runtime in runtimes.iter().filter(|runtime| !runtime.group.is_over()) {
        if let Some(rank) = runtime.rank_of(peer.id()) {
            runtime.group.abort(&format!("could not open a connection to rank {rank} ({reason})"));
        }
    }
}

fn read_line(registry: &Registry, peer: &Peer) {
    loop {
        let received = match &mut *peer.outbox.lock() {
            Outbox::Line(line) => line.receive(),
            _ => return,
        };
        let decode = |bytes: Vec<u8>| postcard::from_bytes(&bytes).map_err(io::Error::other);
        match received.and_then(|bytes| bytes.map(decode).transpose()) {
            Ok(Some(message)) => handle(registry, peer, message, Vec::new()),
            Ok(None) => return,
            Err(cause) => return registry.see_off(peer, departure_kind_for(&cause)),
        }
    }
}

/// A process that ends closes or resets its connections. Anything else is not its doing.
fn departure_kind_for(cause: &io::Error) -> DepartureKind {
    match cause.kind() {
        UnexpectedEof | ConnectionReset | BrokenPipe => DepartureKind::hung_up(),
        _ => DepartureKind::Lost(format!(
            "could not be reached: the connection has failed ({cause})"
        )),
    }
}
