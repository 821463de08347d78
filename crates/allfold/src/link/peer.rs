//! Another member on this host, as all of an endpoint's groups see it.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::flag::Flag;
use super::mailbox::Mailbox;
use super::message::{Hello, Message, Notice};
use crate::member::{Departure, Epoch, MemberId, Pulse, Wait};
use crate::sync::{AtomicBool, Mutex};
use crate::sys::memory::Segment;
use crate::sys::socket::Socket;
use crate::sys::wake::Doorbell;

/// An endpoint is also its own peer, without a socket.
pub(crate) struct Peer {
    pub hello: Hello,
    /// Its heartbeat, and then its pool.
    pub segment: Segment,
    pub doorbell: Doorbell,
    pub departure: OnceLock<Departure>,
    /// Its process has ended, which may be long after it was lost.
    pub is_dead: AtomicBool,
    pub pulse: Mutex<Pulse>,
    pub waits: Mutex<Vec<Wait>>,
    /// Its mailboxes for groups that are still forming here.
    pub offers: Mutex<HashMap<Epoch, Offer>>,
    /// Its buffers from `Group::alloc`, or why one could not be mapped.
    pub imports: Mutex<HashMap<u64, Result<Arc<Segment>, String>>>,
    outbox: Mutex<Outbox>,
}

pub(crate) struct Offer {
    pub mailbox: io::Result<Mailbox>,
    pub is_crowded: bool,
    /// What it has said about the group since.
    pub notices: Vec<Notice>,
}

/// Sending never blocks, so a frozen peer holds nobody up.
struct Outbox {
    socket: Option<Arc<Socket>>,
    waiting: VecDeque<(Vec<u8>, Option<Arc<OwnedFd>>)>,
}

impl Peer {
    pub fn new(
        hello: Hello,
        segment: Segment,
        doorbell: Doorbell,
        socket: Option<Arc<Socket>>,
    ) -> Self {
        let waiting = VecDeque::new();
        Self {
            hello,
            segment,
            doorbell,
            departure: OnceLock::new(),
            is_dead: AtomicBool::new(false),
            pulse: Mutex::default(),
            waits: Mutex::default(),
            offers: Mutex::default(),
            imports: Mutex::default(),
            outbox: Mutex::new(Outbox { socket, waiting }),
        }
    }

    pub fn id(&self) -> MemberId {
        self.hello.card.id
    }

    pub fn heartbeat(&self) -> &Flag {
        self.segment.get(0)
    }

    pub fn silence(&self) -> Duration {
        self.pulse.lock().silence()
    }

    pub fn send(&self, message: &Message, fd: Option<&Arc<OwnedFd>>) {
        let mut outbox = self.outbox.lock();
        if let (Some(_), Ok(bytes)) = (&outbox.socket, postcard::to_stdvec(message)) {
            outbox.waiting.push_back((bytes, fd.cloned()));
            outbox.flush();
        }
    }

    /// Returns whether everything has been sent.
    pub fn flush(&self) -> bool {
        let mut outbox = self.outbox.lock();
        outbox.flush();
        outbox.waiting.is_empty()
    }

    pub fn hang_up(&self) {
        let mut outbox = self.outbox.lock();
        outbox.socket = None;
        outbox.waiting.clear();
    }
}

impl Outbox {
    fn flush(&mut self) {
        while let (Some(socket), Some((bytes, fd))) = (&self.socket, self.waiting.front()) {
            let fd = fd.as_ref().map(|fd| fd.as_fd());
            // An error means that the peer has gone, which the watch thread finds out by itself.
            if let Ok(false) = socket.send(bytes, fd.as_slice()) {
                return;
            }
            self.waiting.pop_front();
        }
    }
}
