//! The watch thread's Unix sockets: it greets new members of its host, and passes on what they say.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::desk::Desk;
use super::news::handle;
use crate::engine::endpoint::directory::Hub;
use crate::link::{Hello, Outbox, PROTOCOL, Peer, Whereabouts};
use crate::member::{Departure, Farewell};
use crate::record::report::QUESTION;
use crate::sync::Ordering;
use crate::sys::memory::Segment;
use crate::sys::socket::{Listener, MAX_MESSAGE_BYTES, Received, Socket};
use crate::sys::wake::poll;

/// A dying process closes its sockets just before its pidfd says so. This long after a connection
/// closed, the process is taken to have outlived it.
const DYING: Duration = Duration::from_millis(500);

/// What this endpoint sends first on every connection.
pub(crate) struct Greeting {
    pub hello: Vec<u8>,
    /// Its segment, doorbell and pidfd.
    pub fds: [OwnedFd; 3],
}

impl Greeting {
    /// If it fails the other end sees no greeting, and the connection is made again.
    pub fn send(&self, socket: &Socket) -> bool {
        let fds = self.fds.each_ref().map(AsFd::as_fd);
        socket.send(&self.hello, &fds).unwrap_or(false)
    }
}

struct Line {
    socket: Arc<Socket>,
    /// `None` until the other end has greeted us.
    peer: Option<Arc<Peer>>,
    is_greeted: bool,
    opened: Instant,
}

struct Watched {
    peer: Arc<Peer>,
    pidfd: OwnedFd,
    closed: Option<Instant>,
}

pub(crate) struct Switchboard {
    hub: Arc<Hub>,
    greeting: Arc<Greeting>,
    listener: Listener,
    /// Accepting fails while there are no descriptors left. Polling the listener would then spin.
    can_accept: bool,
    lines: Vec<Line>,
    watched: Vec<Watched>,
    buffer: Vec<u8>,
    desk: Desk,
}

impl Switchboard {
    pub fn new(hub: Arc<Hub>, greeting: Arc<Greeting>, listener: Listener) -> Self {
        Self {
            hub,
            greeting,
            listener,
            can_accept: true,
            lines: Vec::new(),
            watched: Vec::new(),
            buffer: vec![0; MAX_MESSAGE_BYTES],
            desk: Desk::default(),
        }
    }

    /// Waits up to `limit` for something to happen, also at one of the `others`, and handles all
    /// that has here. Returns whether anything has.
    pub fn serve(&mut self, limit: Duration, others: Vec<PollFd<'_>>) -> bool {
        let listening = if self.can_accept { PollFlags::IN } else { PollFlags::empty() };
        let pidfds = self.watched.iter().map(|watched| watched.pidfd.as_fd());
        let sockets = self.lines.iter().map(|line| line.socket.as_fd());
        let fds = pidfds.chain(sockets).chain([self.hub.home.watch_bell.as_fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        fds.push(PollFd::new(&self.listener, listening));
        fds.extend(others);
        poll(&mut fds, Some(limit));
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let (died, rest) = ready.split_at(self.watched.len());

        if rest[self.lines.len()] {
            self.hub.home.watch_bell.silence();
        }
        // A member's last words count, so every line is read before any death is.
        let has_deaths = died.contains(&true);
        let mut is_readable = rest[..self.lines.len()].iter().copied();
        self.take_new_lines(rest[self.lines.len() + 1] || !self.can_accept);
        let mut lines = std::mem::take(&mut self.lines);
        lines.retain_mut(|line| match is_readable.next().unwrap_or(true) || has_deaths {
            true => self.read(line),
            false => {
                line.peer.is_some()
                    || line.opened.elapsed() < self.hub.home.settings.heartbeat_timeout
            }
        });
        self.lines = lines;
        self.see_off(died);
        ready.contains(&true)
    }

    fn take_new_lines(&mut self, should_accept: bool) {
        let line =
            |socket, is_greeted| Line { socket, peer: None, is_greeted, opened: Instant::now() };
        let dialled = std::mem::take(&mut self.hub.directory.lock().dialled);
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
                    .map(|message| handle(&self.hub, peer, message, fds))
                    .is_ok(),
                None if bytes == QUESTION => {
                    self.desk.take(&self.hub, &line.socket);
                    return false;
                }
                None => {
                    let hello = postcard::from_bytes(bytes).ok();
                    line.peer = hello.and_then(|hello| self.meet(line, hello, fds));
                    line.peer.is_some()
                }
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

    /// Two members that dial each other at once get two lines. Each sends on its first.
    fn meet(&mut self, line: &Line, hello: Hello, fds: Vec<OwnedFd>) -> Option<Arc<Peer>> {
        let [segment, doorbell, pidfd] = <[OwnedFd; 3]>::try_from(fds).ok()?;
        let segment = Segment::open(segment).ok().filter(|segment| segment.len() >= 8)?;
        if hello.protocol != PROTOCOL || !(line.is_greeted || self.greeting.send(&line.socket)) {
            return None;
        }
        let _directory = self.hub.directory.lock();
        let mut peers = self.hub.home.peers.lock();
        let peer = peers.entry(hello.card.id).or_insert_with(|| {
            let outbox = Outbox::Socket(Arc::clone(&line.socket), Default::default());
            let near = Whereabouts::Near { segment, doorbell: doorbell.into() };
            let peer = Peer::new(hello.card, near, outbox);
            self.watched.push(Watched { peer: Arc::clone(&peer), pidfd, closed: None });
            peer
        });
        Some(Arc::clone(peer))
    }

    fn see_off(&mut self, died: &[bool]) {
        let mut died = died.iter().copied();
        self.watched.retain(|watched| {
            let (peer, has_died) = (&watched.peer, died.next() == Some(true));
            let is_lost = watched.closed.is_some_and(|closed| closed.elapsed() >= DYING);
            peer.is_dead.store(has_died, Ordering::Release);
            if has_died || is_lost {
                let farewell = if has_died { Farewell::Died } else { Farewell::hung_up() };
                self.hub.see_off(peer, farewell);
            }
            // One that is only lost may still write to our memory, so its death matters too.
            !has_died && !peer.departure.get().is_some_and(Departure::has_left)
        });
        self.lines
            .retain(|line| line.peer.as_ref().is_none_or(|peer| peer.departure.get().is_none()));
    }
}
