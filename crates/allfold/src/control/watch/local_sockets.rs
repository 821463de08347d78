//! The watch thread's Unix sockets: it greets new members of its host, and passes on what they say.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_proto::membership::{Departure, DepartureKind, PeerInfo};
use rustix::event::{PollFd, PollFlags};

use super::greeting;
use super::greeting::Greeting;
use super::messages::handle;
use super::status_server::StatusServer;
use crate::control::registry::Registry;
use crate::record::report::QUESTION;
use crate::sync::Ordering;
use crate::sys::socket::{Listener, MAX_MESSAGE_BYTES, Received, Socket};
use crate::sys::wake::poll;
use crate::transport::{FirstMessage, Outbox, PROTOCOL, Peer};

/// A dying process closes its sockets just before its exit notifier says so. This long after a connection
/// closed, the process is taken to have outlived it.
const DYING: Duration = Duration::from_millis(500);

/// While a greeting waits because the user has too many descriptors in flight.
const RETRY_GREETING: Duration = Duration::from_millis(10);

/// The end that has dialled greets first, and the other answers.
struct Line {
    socket: Arc<Socket>,
    /// `None` until both ends have greeted.
    peer: Option<Arc<Peer>>,
    /// The other end's greeting, until ours has been sent too.
    received: Option<(Box<PeerInfo>, Vec<OwnedFd>)>,
    is_dialled: bool,
    has_greeted: bool,
    opened: Instant,
}

impl Line {
    fn owes_greeting(&self) -> bool {
        !self.has_greeted && (self.is_dialled || self.received.is_some())
    }
}

struct Watched {
    peer: Arc<Peer>,
    exit_fd: OwnedFd,
    closed: Option<Instant>,
}

pub(crate) struct LocalSockets {
    registry: Arc<Registry>,
    greeting: Greeting,
    listener: Listener,
    /// Accepting fails while there are no descriptors left. Polling the listener would then spin.
    can_accept: bool,
    lines: Vec<Line>,
    watched: Vec<Watched>,
    buffer: Vec<u8>,
    status_server: StatusServer,
}

impl LocalSockets {
    pub fn new(registry: Arc<Registry>, greeting: Greeting, listener: Listener) -> Self {
        Self {
            registry,
            greeting,
            listener,
            can_accept: true,
            lines: Vec::new(),
            watched: Vec::new(),
            buffer: vec![0; MAX_MESSAGE_BYTES],
            status_server: StatusServer::default(),
        }
    }

    /// Waits up to `limit` for something to happen, also at one of the `others`, and handles all
    /// that has here. Returns whether anything has.
    pub fn serve(&mut self, limit: Duration, others: Vec<PollFd<'_>>) -> bool {
        let listening = if self.can_accept { PollFlags::IN } else { PollFlags::empty() };
        let exit_fds = self.watched.iter().map(|watched| watched.exit_fd.as_fd());
        let sockets = self.lines.iter().map(|line| line.socket.as_fd());
        let fds = exit_fds.chain(sockets).chain([self.registry.context.watch_notifier.as_fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        fds.push(PollFd::new(&self.listener, listening));
        fds.extend(others);
        let is_greeting = self.lines.iter().any(Line::owes_greeting);
        poll(&mut fds, Some(if is_greeting { limit.min(RETRY_GREETING) } else { limit }));
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let (died, rest) = ready.split_at(self.watched.len());

        if rest[self.lines.len()] {
            self.registry.context.watch_notifier.silence();
        }
        // A member's last words count, so every line is read before any death is.
        let has_deaths = died.contains(&true);
        let mut is_readable = rest[..self.lines.len()].iter().copied();
        self.take_new_lines(rest[self.lines.len() + 1] || !self.can_accept);
        let (mut lines, known) = (std::mem::take(&mut self.lines), self.watched.len());
        let mut can_send = true;
        lines.retain_mut(|line| {
            let is_open = match is_readable.next().unwrap_or(true) || has_deaths {
                true => self.read(line),
                false => !self.is_abandoned(line),
            };
            is_open && self.greet(line, &mut can_send)
        });
        self.lines = lines;
        let has_new_peers = self.watched.len() > known;
        self.see_off(died);
        has_new_peers || ready.contains(&true)
    }

    /// Whether something has connected, and then said nothing. A member would dial again.
    fn is_abandoned(&self, line: &Line) -> bool {
        !(line.is_dialled || line.has_greeted || line.received.is_some())
            && line.opened.elapsed() >= self.registry.context.settings.heartbeat_timeout
    }

    fn take_new_lines(&mut self, should_accept: bool) {
        let line = |socket, is_dialled| Line {
            socket,
            peer: None,
            received: None,
            is_dialled,
            has_greeted: false,
            opened: Instant::now(),
        };
        let mut table = self.registry.table.lock();
        table.forming.polls += 1;
        let dialled = std::mem::take(&mut table.dialled);
        drop(table);
        self.lines.extend(dialled.into_iter().map(|socket| line(socket, true)));
        if !should_accept {
            return;
        }
        loop {
            let accepted = self.listener.accept();
            self.can_accept = accepted.is_ok();
            match accepted {
                Ok(Some(socket)) => self.lines.push(line(Arc::new(socket), false)),
                _ => break,
            }
        }
    }

    /// Returns whether to keep the line.
    fn read(&mut self, line: &mut Line) -> bool {
        loop {
            let (bytes, fds) = match line.socket.receive(&mut self.buffer) {
                Received::Message(bytes, fds) => (bytes, fds),
                Received::Nothing => return true,
                Received::Closed => break,
            };
            let is_understood = match &line.peer {
                Some(peer) => postcard::from_bytes(bytes)
                    .map(|message| handle(&self.registry, peer, message, fds))
                    .is_ok(),
                None if bytes == QUESTION => {
                    self.status_server.take(&self.registry, &line.socket);
                    return false;
                }
                None => match postcard::from_bytes(bytes) {
                    Ok(FirstMessage::Hello { protocol: PROTOCOL, info }) => {
                        line.received = Some((info, fds));
                        // A member that has both greetings may go on to send more.
                        !line.has_greeted || self.meet(line)
                    }
                    Ok(FirstMessage::FormingFailed(epoch, verdict)) => {
                        self.registry.table.lock().forming.note_failure(epoch, verdict);
                        false
                    }
                    _ => false,
                },
            };
            if !is_understood {
                break;
            }
        }
        let is_its_peer = |watched: &&mut Watched| {
            line.peer.as_ref().is_some_and(|peer| Arc::ptr_eq(peer, &watched.peer))
        };
        if let Some(watched) = self.watched.iter_mut().find(is_its_peer) {
            watched.closed.get_or_insert_with(Instant::now);
        }
        false
    }

    /// Sends our greeting if it is due, unless another has just had to wait. Returns whether to keep
    /// the line.
    fn greet(&mut self, line: &mut Line, can_send: &mut bool) -> bool {
        if !(line.owes_greeting() && *can_send) {
            return true;
        }
        // An error means that the other end has gone, which the next dial finds out.
        let Ok(is_sent) = self.greeting.send(&line.socket) else { return false };
        (line.has_greeted, *can_send) = (is_sent, is_sent);
        !is_sent || line.received.is_none() || self.meet(line)
    }

    /// Makes the other end a peer, once both have greeted. Returns whether it could.
    ///
    /// Two members that dial each other at once get two lines. Each sends on its first.
    fn meet(&mut self, line: &mut Line) -> bool {
        let Some((info, fds)) = line.received.take() else { return false };
        let (id, context) = (info.id, &self.registry.context);
        line.peer = context.member(id);
        if line.peer.is_some() {
            return true;
        }
        let opened = greeting::open(&info, fds);
        let mut table = self.registry.table.lock();
        match opened {
            Ok((whereabouts, exit_fd)) => {
                let peer =
                    Peer::new(*info, whereabouts, Outbox::to_socket(Arc::clone(&line.socket)));
                context.peers.lock().insert(id, Arc::clone(&peer));
                self.watched.push(Watched { peer: Arc::clone(&peer), exit_fd, closed: None });
                table.forming.greeting_errors.remove(&id);
                line.peer = Some(peer);
            }
            Err(error) => drop(table.forming.greeting_errors.insert(id, error)),
        }
        line.peer.is_some()
    }

    fn see_off(&mut self, died: &[bool]) {
        let mut died = died.iter().copied();
        self.watched.retain(|watched| {
            let (peer, has_died) = (&watched.peer, died.next() == Some(true));
            let is_lost = watched.closed.is_some_and(|closed| closed.elapsed() >= DYING);
            peer.is_dead.store(has_died, Ordering::Release);
            if has_died || is_lost {
                let departure_kind =
                    if has_died { DepartureKind::Died } else { DepartureKind::hung_up() };
                self.registry.see_off(peer, departure_kind);
            }
            // One that is only lost may still write to our memory, so its death matters too.
            !has_died && !peer.departure.get().is_some_and(Departure::has_left)
        });
        self.lines
            .retain(|line| line.peer.as_ref().is_none_or(|peer| peer.departure.get().is_none()));
    }
}
