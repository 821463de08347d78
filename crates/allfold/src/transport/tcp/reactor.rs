//! What all wires of an endpoint share: the way to its progress thread and to its watch thread.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use allfold_proto::membership::{Epoch, MemberId};

use super::retired::RetiredGroups;
use super::{ChannelId, DataConnection};
use crate::net::AuthStream;
use crate::sync::{AtomicUsize, Mutex, Ordering};
use crate::sys::wake::{Doorbell, Poller};
use crate::transport::message::Purpose;

pub(crate) struct Reactor {
    /// Readable when a socket that a sleeping thread waits for is ready.
    poller: Poller,
    /// How many strands the wires have.
    connections: AtomicUsize,
    /// By their token in the poller.
    wires: Mutex<HashMap<u64, Weak<DataConnection>>>,
    /// The connections that the watch thread is to make.
    requests: Mutex<Vec<(MemberId, Purpose)>>,
    watch_notifier: Arc<Doorbell>,
    most_strands: usize,
    retired: Mutex<RetiredGroups>,
}

impl Reactor {
    pub fn new(
        watch_notifier: Arc<Doorbell>,
        most_strands: usize,
        silence_limit: Duration,
    ) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            poller: Poller::new()?,
            connections: AtomicUsize::new(0),
            wires: Mutex::default(),
            requests: Mutex::default(),
            watch_notifier,
            most_strands,
            retired: Mutex::new(RetiredGroups::new(silence_limit)),
        }))
    }

    pub(super) fn most_strands(&self) -> usize {
        self.most_strands
    }

    pub fn request(&self, peer: MemberId, purpose: Purpose) {
        self.requests.lock().push((peer, purpose));
        self.watch_notifier.ring();
    }

    pub fn take_requests(&self) -> Vec<(MemberId, Purpose)> {
        std::mem::take(&mut self.requests.lock())
    }

    pub(super) fn add_wire(&self, wire: &Arc<DataConnection>) {
        self.wires.lock().insert(token_of(wire), Arc::downgrade(wire));
    }

    /// Returns the token for `arm`.
    pub(super) fn enrol(
        &self,
        wire: &Arc<DataConnection>,
        auth_stream: &AuthStream,
    ) -> io::Result<u64> {
        self.poller.add_unarmed(auth_stream, token_of(wire))?;
        self.connections.fetch_add(1, Ordering::Relaxed);
        Ok(token_of(wire))
    }

    pub(super) fn note_closed(&self, connections: usize) {
        self.connections.fetch_sub(connections, Ordering::Relaxed);
    }

    /// How many data connections are open.
    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::Relaxed)
    }

    pub(super) fn arm(&self, auth_stream: &AuthStream, token: u64, [input, room]: [bool; 2]) {
        self.poller.arm(auth_stream, token, input, room);
    }

    /// Wakes the threads whose sockets are ready.
    pub fn sweep(&self) {
        if self.connections() > 0 {
            self.poller.for_each_ready(|token| {
                let wire = self.wires.lock().get(&token).and_then(Weak::upgrade);
                wire.inspect(|wire| wire.hear());
            });
        }
    }

    pub fn retire(&self, epoch: Epoch) {
        self.retired.lock().insert(ChannelId::new(epoch, 0));
    }

    fn wires(&self) -> Vec<Arc<DataConnection>> {
        let mut wires = self.wires.lock();
        wires.retain(|_, wire| wire.strong_count() > 0);
        wires.values().filter_map(Weak::upgrade).collect()
    }

    /// Looks after every wire, once a tick.
    pub fn tidy(&self, awake: Duration) {
        let (wires, mut retired) = (self.wires(), self.retired.lock());
        let missed = wires.iter().filter(|wire| !wire.tidy(&retired)).count();
        if missed == 0 {
            retired.age_by(awake);
        }
    }

    /// For an endpoint that is closing, since it discards all input.
    pub fn is_all_delivered(&self) -> bool {
        self.wires().iter().filter(|wire| !wire.is_delivered()).count() == 0
    }
}

fn token_of(wire: &Arc<DataConnection>) -> u64 {
    Arc::as_ptr(wire).addr() as u64
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
