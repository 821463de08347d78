//! Another member, as all of an endpoint's groups see it.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use allfold_proto::membership::{
    Cause, Departure, Epoch, GroupRequest, HeartbeatAge, MemberId, PeerInfo, Wait,
};

use super::device_pool::PeerDevicePools;
use super::message::{Message, Notice};
use super::outbox::{Outbox, SharedFd};
use super::shm::flag::Flag;
use super::shm::mailbox::Mailbox;
use super::tcp::DataConnection;
use crate::memory::Span;
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering};
use crate::sys::memory::Segment;
use crate::sys::wake::Doorbell;

/// An endpoint is also its own peer, with an outbox that is closed.
pub(crate) struct Peer {
    pub info: PeerInfo,
    pub whereabouts: Whereabouts,
    pub departure: OnceLock<Departure>,
    /// The latest verdict that it has announced, and when.
    cause: Mutex<Option<(Cause, Instant)>>,
    /// Its process has ended, which may be long after it was lost.
    pub is_dead: AtomicBool,
    pub heartbeat_age: Mutex<HeartbeatAge>,
    pub waits: Mutex<Vec<Wait>>,
    /// What it has said about groups that are still forming here.
    pub offers: Mutex<HashMap<Epoch, Offer>>,
    /// Its buffers from `Group::alloc`, or why one could not be mapped.
    pub imports: Mutex<HashMap<u64, Result<Arc<Segment>, String>>>,
    pub device_pools: PeerDevicePools,
    pub outbox: Mutex<Outbox>,
}

pub(crate) enum Whereabouts {
    /// On this host. The segment has its heartbeat, and then its pool.
    Near {
        segment: Segment,
        doorbell: Doorbell,
    },
    RemotePeer(RemotePeer),
}

pub(crate) struct RemotePeer {
    pub wire: Arc<DataConnection>,
    /// The latest of our beats that it has echoed.
    pub echo: AtomicU64,
}

pub(crate) struct Offer {
    pub request: GroupRequest,
    /// `None` from another host.
    pub mailbox: Option<io::Result<Mailbox>>,
    pub is_crowded: bool,
    /// What it has said about the group since.
    pub notices: Vec<Notice>,
}

impl Peer {
    pub fn new(info: PeerInfo, whereabouts: Whereabouts, outbox: Outbox) -> Arc<Self> {
        Arc::new(Self {
            info,
            whereabouts,
            departure: OnceLock::new(),
            cause: Mutex::default(),
            is_dead: AtomicBool::new(false),
            heartbeat_age: Mutex::default(),
            waits: Mutex::default(),
            offers: Mutex::default(),
            imports: Mutex::default(),
            device_pools: PeerDevicePools::default(),
            outbox: Mutex::new(outbox),
        })
    }

    /// One on another host, with no connection yet.
    pub fn far_away(info: PeerInfo, wire: Arc<DataConnection>) -> Arc<Self> {
        let far = RemotePeer { wire, echo: AtomicU64::new(0) };
        Self::new(info, Whereabouts::RemotePeer(far), Outbox::Unused)
    }

    pub fn id(&self) -> MemberId {
        self.info.id
    }

    pub fn far(&self) -> Option<&RemotePeer> {
        match &self.whereabouts {
            Whereabouts::Near { .. } => None,
            Whereabouts::RemotePeer(far) => Some(far),
        }
    }

    #[inline]
    pub fn segment(&self) -> Option<&Segment> {
        match &self.whereabouts {
            Whereabouts::Near { segment, .. } => Some(segment),
            Whereabouts::RemotePeer(_) => None,
        }
    }

    /// Its segment, which is empty from another host.
    #[inline]
    pub fn memory(&self) -> Span<'_> {
        self.segment().map_or(Span::EMPTY, Span::of_segment)
    }

    /// What wakes its progress thread.
    pub fn doorbell(&self) -> Option<&Doorbell> {
        match &self.whereabouts {
            Whereabouts::Near { doorbell, .. } => Some(doorbell),
            Whereabouts::RemotePeer(_) => None,
        }
    }

    pub fn ring(&self) {
        self.doorbell().inspect(|doorbell| doorbell.ring());
    }

    /// A count that grows while it is well. From another host that takes a round trip, so a
    /// connection that is cut one way falls silent at both ends.
    pub fn beats(&self) -> u64 {
        match &self.whereabouts {
            Whereabouts::Near { segment, .. } => segment.get::<Flag>(0).get(),
            Whereabouts::RemotePeer(far) => far.echo.load(Ordering::Relaxed),
        }
    }

    /// For the endpoint itself.
    pub fn beat(&self) {
        if let Whereabouts::Near { segment, .. } = &self.whereabouts {
            segment.get::<Flag>(0).raise(self.beats() + 1);
        }
    }

    pub fn silence(&self) -> Duration {
        self.heartbeat_age.lock().silence()
    }

    /// Why it would go, if it went now: the last verdict that it reached, and how long ago.
    pub fn cause(&self) -> Option<(Cause, Duration)> {
        self.cause.lock().as_ref().map(|(cause, announced)| (cause.clone(), announced.elapsed()))
    }

    pub fn set_cause(&self, cause: Option<Cause>) {
        *self.cause.lock() = cause.map(|cause| (cause, Instant::now()));
    }

    /// Goes nowhere unless the outbox is open. Another host gets no descriptor.
    pub fn send(&self, message: &Message, fd: Option<SharedFd>) {
        let mut outbox = self.outbox.lock();
        if outbox.is_open() {
            outbox.send(message, fd);
        }
    }

    /// Returns whether everything has been sent.
    pub fn flush(&self) -> bool {
        self.outbox.lock().flush()
    }

    pub fn hang_up(&self) {
        *self.outbox.lock() = Outbox::Closed;
    }
}
