//! What all wires of an endpoint share: the way to its progress thread and to its watch thread.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{ChannelId, Wire};
use crate::link::message::Purpose;
use crate::member::{Epoch, MemberId};
use crate::net::Conduit;
use crate::sync::{AtomicBool, Mutex, Ordering};
use crate::sys::wake::{Doorbell, Poller};

/// Frames of a group that ended longer ago than this many stay in their stash until the wire closes.
const MOST_RETIRED: usize = 256;

pub(crate) struct Antenna {
    /// Readable when a socket that a sleeping thread waits for is ready.
    poller: Poller,
    is_used: AtomicBool,
    /// The wires that are connected, by their token in the poller.
    wires: Mutex<HashMap<u64, Weak<Wire>>>,
    /// The connections that the watch thread is to make.
    requests: Mutex<Vec<(MemberId, Purpose)>>,
    watch_bell: Arc<Doorbell>,
    most_strands: usize,
    /// Groups that are gone, whose frames may still come.
    retired: Mutex<VecDeque<ChannelId>>,
}

impl Antenna {
    pub fn new(watch_bell: Arc<Doorbell>, most_strands: usize) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            poller: Poller::new()?,
            is_used: AtomicBool::new(false),
            wires: Mutex::default(),
            requests: Mutex::default(),
            watch_bell,
            most_strands,
            retired: Mutex::new(VecDeque::with_capacity(MOST_RETIRED)),
        }))
    }

    pub(super) fn most_strands(&self) -> usize {
        self.most_strands
    }

    pub fn request(&self, peer: MemberId, purpose: Purpose) {
        self.requests.lock().push((peer, purpose));
        self.watch_bell.ring();
    }

    pub fn take_requests(&self) -> Vec<(MemberId, Purpose)> {
        std::mem::take(&mut self.requests.lock())
    }

    /// Returns the token for `arm`.
    pub(super) fn enrol(&self, wire: &Arc<Wire>, conduit: &Conduit) -> u64 {
        let token = Arc::as_ptr(wire).addr() as u64;
        self.wires.lock().insert(token, Arc::downgrade(wire));
        self.is_used.store(true, Ordering::Relaxed);
        self.poller.add_unarmed(conduit, token);
        token
    }

    pub(super) fn arm(&self, conduit: &Conduit, token: u64, [input, room]: [bool; 2]) {
        self.poller.arm(conduit, token, input, room);
    }

    /// Wakes the threads whose sockets are ready.
    pub fn sweep(&self) {
        if self.is_used.load(Ordering::Relaxed) {
            self.poller.for_each_ready(|token| {
                let wire = self.wires.lock().get(&token).and_then(Weak::upgrade);
                wire.inspect(|wire| wire.hear());
            });
        }
    }

    pub fn retire(&self, epoch: Epoch) {
        let mut retired = self.retired.lock();
        retired.truncate(MOST_RETIRED - 1);
        retired.push_front(ChannelId::new(epoch, 0));
    }

    fn wires(&self) -> Vec<Arc<Wire>> {
        let mut wires = self.wires.lock();
        wires.retain(|_, wire| wire.strong_count() > 0);
        wires.values().filter_map(Weak::upgrade).collect()
    }

    /// Looks after every wire. Returns those that have been broken for `least`, with their peers.
    pub fn tidy(&self, least: Duration) -> Vec<(MemberId, Arc<Wire>)> {
        let is_retired = |id: ChannelId| self.retired.lock().contains(&id.group());
        let is_broken = |wire: &Arc<Wire>| wire.tidy(is_retired).is_some_and(|time| time >= least);
        self.wires().into_iter().filter(is_broken).map(|wire| (wire.peer, wire)).collect()
    }

    /// For an endpoint that is closing, since it discards all input.
    pub fn is_all_delivered(&self) -> bool {
        self.wires().iter().filter(|wire| !wire.is_delivered()).count() == 0
    }
}

impl AsFd for Antenna {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
