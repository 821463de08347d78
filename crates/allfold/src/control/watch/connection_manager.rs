//! The watch thread's TCP side: it makes all connections to other hosts, and reads the control
//! connections.
//!
//! Each end dials its own data sockets. A control connection is dialled by the member with the
//! lower id, so that a pair never makes two. The other member connects only to ask to be dialled.
//!
//! A refused dial shows that the member is gone. Any other failure may be temporary, so the dial is
//! repeated until the heartbeat time-out.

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
use crate::net::{AuthStream, ConnectionEvent, ControlConnection, DialFailure, PeerListener};
use crate::sys::clock::AwakeClock;
use crate::sys::wake::Poller;
use crate::transport::{DataConnection, DialNote, Outbox, PROTOCOL, Peer, Purpose};

/// An accepted connection is kept at least this long, for its member's peer info to arrive.
const INFO_TIMEOUT: Duration = Duration::from_secs(5);

/// Between a dial that has failed and the next.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

/// Bounds on the keep-alive interval, which is otherwise a quarter of the heartbeat time-out.
/// Firewalls forget a connection after some idle minutes.
const KEEPALIVE_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(15)];

/// The watch thread reads the clock at every tick, so a longer gap means that it was not running.
const LONGEST_CLOCK_GAP: Duration = Duration::from_millis(100);

/// The most connections to keep from members that are not known yet: a control connection and a
/// data socket from each rank of a group that has formed elsewhere first. Anyone who has read the
/// store can open such connections, so they are also limited to a quarter of the descriptors.
const MAX_EARLY_CONNECTIONS: usize = 2 * MAX_RANKS;

/// Who a connection says that it is from, and the key that has signed that.
#[derive(Clone, Copy)]
struct ClaimedIdentity {
    note: DialNote,
    key: PublicKey,
}

impl ClaimedIdentity {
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

    /// A data connection works with one socket. The others only add speed.
    fn is_optional(&self) -> bool {
        matches!(self.purpose, Purpose::Data(1..))
    }

    /// False if the member has gone meanwhile, or has dialled the control connection itself.
    fn is_wanted(&self) -> bool {
        match self.purpose {
            Purpose::Control => self.peer.outbox.lock().lacks_connection(),
            Purpose::Data(_) => self.peer.departure.get().is_none(),
        }
    }
}

pub(crate) struct ConnectionManager {
    registry: Arc<Registry>,
    /// The heartbeat time-out.
    silence_limit: Duration,
    peer_listener: Option<PeerListener>,
    /// Polls the control connections. Each one's token is its member's id.
    control_connections: Poller,
    dials: HashMap<u64, Dial>,
    redials: Vec<Redial>,
    tokens: u64,
    /// Connections from members whose peer info has not arrived yet, and when each was accepted.
    early: Vec<(AuthStream, ClaimedIdentity, Duration)>,
    clock: AwakeClock,
}

impl ConnectionManager {
    pub fn new(registry: Arc<Registry>) -> io::Result<Self> {
        Ok(Self {
            silence_limit: registry.context.settings.heartbeat_timeout,
            registry,
            peer_listener: None,
            control_connections: Poller::new()?,
            dials: HashMap::new(),
            redials: Vec::new(),
            tokens: 0,
            early: Vec::new(),
            clock: AwakeClock::new(LONGEST_CLOCK_GAP),
        })
    }

    pub fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let Some(peer_listener) = &self.peer_listener else { return Vec::new() };
        let mut fds = peer_listener.poll_fds();
        fds.push(PollFd::new(&self.control_connections, PollFlags::IN));
        fds
    }

    /// Why the first data socket to a member has not been connected yet.
    pub(super) fn describe_data_dial(&self, peer: &Peer) -> String {
        let is_it = |dial: &Dial| dial.is_for(peer, Purpose::Data(0));
        let running = self.dials.iter().find(|(_, dial)| is_it(dial));
        let running =
            running.and_then(|(&token, _)| self.peer_listener.as_ref()?.describe_dial(token));
        let paused = || Some(self.redials.iter().find(|it| is_it(&it.dial))?.reason.clone());
        running.or_else(paused).unwrap_or_else(|| "no answer".to_owned())
    }

    /// Starts the dials that are due, takes in new connections, and reads the control connections.
    pub fn serve(&mut self) {
        let registry = Arc::clone(&self.registry);
        if self.peer_listener.is_none() {
            self.peer_listener = registry.table.lock().peer_listener.take();
        }
        if self.peer_listener.is_none() {
            return;
        }
        self.clock.update();
        let now = self.clock.now();
        self.manage_spare_descriptor();
        for (id, purpose) in registry.context.reactor.take_requests() {
            if let Some(peer) = registry.context.member(id) {
                self.connect(Dial { peer, purpose, since: now });
            }
        }
        let due: Vec<_> = self.redials.extract_if(.., |redial| redial.due <= now).collect();
        due.into_iter().for_each(|redial| self.connect(redial.dial));
        for (auth_stream, identity, since) in std::mem::take(&mut self.early) {
            self.answer(auth_stream, identity, since);
        }
        for arrival in self.peer_listener.as_mut().map(PeerListener::advance).unwrap_or_default() {
            match arrival {
                ConnectionEvent::Accepted { auth_stream, note, key } => {
                    if let Ok(note) = postcard::from_bytes::<DialNote>(&note)
                        && (note.protocol, note.to) == (PROTOCOL, registry.context.me.id())
                    {
                        self.answer(auth_stream, ClaimedIdentity { note, key }, now);
                    }
                }
                ConnectionEvent::Connected { token, auth_stream } => {
                    let Some(Dial { peer, purpose, .. }) = self.dials.remove(&token) else {
                        continue;
                    };
                    self.abort_if_out_of_descriptors(&peer, purpose);
                    if purpose != Purpose::Control || self.dials_control_connection_to(&peer) {
                        self.install(&peer, purpose, auth_stream, DataConnection::install);
                    }
                }
                ConnectionEvent::Failed { token, failure, reason } => {
                    if let Some(dial) = self.dials.remove(&token) {
                        self.handle_failure(dial, failure, reason);
                    }
                }
            }
        }
        self.control_connections.for_each_ready(|id| {
            if let Some(peer) = registry.context.member(MemberId(id)) {
                read_control_connection(&registry, &peer);
            }
        });
    }

    /// Frees the spare descriptor when a connection has long been waiting for one. The connection
    /// may be from outside the job, which must not fail the job, and only accepting it can tell.
    fn manage_spare_descriptor(&self) {
        let spare = &self.registry.spare_fd;
        match self.peer_listener.as_ref().and_then(PeerListener::starved_for) {
            Some(waited) if waited >= self.silence_limit / 2 => spare.release(),
            Some(_) => {}
            None => drop(spare.regain()),
        }
    }

    /// Fails the peer's groups if its connection has used up the spare descriptor. The next
    /// connection would find none, and the member that dialled it would blame the network.
    fn abort_if_out_of_descriptors(&self, peer: &Peer, purpose: Purpose) {
        if !matches!(purpose, Purpose::Data(1..))
            && let Err(error) = self.registry.spare_fd.regain()
        {
            abort_groups_with(&self.registry, peer, &error.to_string());
        }
    }

    fn dials_control_connection_to(&self, peer: &Peer) -> bool {
        self.registry.context.me.id() < peer.id()
    }

    /// Returns whether there are descriptors for this dial. Optional sockets leave three quarters
    /// of them to the program and to the connections that are needed.
    fn make_room_for(&self, dial: &Dial) -> bool {
        let open = self.registry.context.reactor.open_sockets() + self.dials.len();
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
        let (Some(peer_listener), Some(_), Some(contact)) =
            (&mut self.peer_listener, peer.remote(), &peer.info.contact)
        else {
            return;
        };
        let (from, to) = (self.registry.context.me.id(), peer.id());
        let note = DialNote { protocol: PROTOCOL, from, to, purpose: *purpose };
        self.tokens += 1;
        let note = postcard::to_stdvec(&note).unwrap_or_default();
        match peer.info.site.network == self.registry.context.me.info.site.network {
            true => peer_listener.dial(self.tokens, contact, note),
            false => peer_listener.dial_elsewhere(self.tokens, contact, note),
        }
        self.dials.insert(self.tokens, dial);
    }

    fn answer(&mut self, auth_stream: AuthStream, identity: ClaimedIdentity, since: Duration) {
        let DialNote { from, purpose, .. } = identity.note;
        let member =
            self.registry.context.member(from).or_else(|| self.restore_lost_peer(identity));
        let Some(peer) = member else { return self.keep_early(auth_stream, identity, since) };
        if !identity.owns(&peer.info) {
            return;
        }
        self.abort_if_out_of_descriptors(&peer, purpose);
        if purpose == Purpose::Control && self.dials_control_connection_to(&peer) {
            self.connect(Dial { peer, purpose, since: self.clock.now() });
        } else {
            self.install(&peer, purpose, auth_stream, DataConnection::add_accepted);
        }
    }

    /// Keeps a connection until its member's peer info arrives, if there is time and room.
    fn keep_early(&mut self, auth_stream: AuthStream, identity: ClaimedIdentity, since: Duration) {
        if self.clock.now() - since >= self.silence_limit.max(INFO_TIMEOUT) {
            return;
        }
        // A request to be dialled is repeated, so keep only the latest.
        let subject = |it: &ClaimedIdentity| (it.note.from, it.note.purpose, it.key);
        self.early.retain(|(_, it, _)| subject(it) != subject(&identity));
        let waiting = self.early.len();
        limits::make_room_for_descriptors(2 * (waiting + 1));
        if waiting < MAX_EARLY_CONNECTIONS && (waiting as u64) < limits::descriptors() / 4 {
            self.early.push((auth_stream, identity, since));
        }
    }

    /// Makes a lost member a peer again. It asks for a control connection when it joins a
    /// consensus.
    fn restore_lost_peer(&self, identity: ClaimedIdentity) -> Option<Arc<Peer>> {
        let (note, context) = (identity.note, &self.registry.context);
        let info = self.registry.table.lock().info_of(note.from)?;
        (note.purpose == Purpose::Control && identity.owns(&info) && context.is_remote(&info))
            .then(|| context.remote_member(&info))
    }

    fn install(
        &self,
        peer: &Peer,
        purpose: Purpose,
        auth_stream: AuthStream,
        add_socket: fn(&Arc<DataConnection>, usize, AuthStream) -> io::Result<()>,
    ) {
        let Some(remote) = peer.remote() else { return };
        // A control connection falls idle too, while the job is suspended.
        let [shortest, longest] = KEEPALIVE_INTERVALS;
        auth_stream.keep_alive((self.silence_limit / 4).clamp(shortest, longest));
        let outcome = match purpose {
            Purpose::Data(index) => add_socket(&remote.data_connection, index, auth_stream),
            Purpose::Control => self.control_connections.add(&auth_stream, peer.id().0).map(|()| {
                peer.outbox.lock().install(ControlConnection::new(auth_stream));
                // The handshake may have read ahead.
                read_control_connection(&self.registry, peer);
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
        // Report a local failure well before the time-out, at which the others would blame the peer
        // or the network.
        if failure == DialFailure::Local && now - dial.since >= self.silence_limit / 4 {
            abort_groups_with(registry, peer, &reason);
        }
        let should_retry = match failure {
            DialFailure::Refused => false,
            // While the peer answers, only the connection monitor gives up on a data socket.
            DialFailure::Network => peer.silence() < self.silence_limit,
            // It says nothing about the peer.
            DialFailure::Local => true,
        };
        if should_retry {
            return self.redials.push(Redial { dial, due: now + REDIAL_PAUSE, reason });
        }
        let lost = DepartureKind::Lost(format!("could not be reached ({reason})"));
        match (dial.purpose, peer.remote()) {
            (Purpose::Data(_), Some(remote)) => remote.data_connection.fail_to_connect(&reason),
            _ => registry.note_departure(peer, lost),
        }
    }
}

/// Fails the groups that have `peer`, because this host lacks a resource to connect to it.
fn abort_groups_with(registry: &Registry, peer: &Peer, reason: &str) {
    for (rank, runtime) in registry.groups_with(peer.id()).filter(|it| !it.1.group.is_over()) {
        runtime.group.abort(&format!("could not open a connection to rank {rank} ({reason})"));
    }
}

fn read_control_connection(registry: &Registry, peer: &Peer) {
    loop {
        let received = match &mut *peer.outbox.lock() {
            Outbox::Control(connection) => connection.receive(),
            _ => return,
        };
        let decode = |bytes: Vec<u8>| postcard::from_bytes(&bytes).map_err(io::Error::other);
        match received.and_then(|bytes| bytes.map(decode).transpose()) {
            Ok(Some(message)) => handle(registry, peer, message, Vec::new()),
            Ok(None) => return,
            Err(cause) => return registry.note_departure(peer, departure_kind_for(&cause)),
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
