//! What all groups of one endpoint share.

use std::collections::HashMap;
use std::sync::Arc;

use allfold_proto::membership::{Cause, MemberId, PeerInfo};

use crate::device::{Device, Provision};
use crate::error::warn;
use crate::memory::Pool;
use crate::record::RecordWriter;
use crate::settings::Settings;
use crate::sync::{AtomicBool, Mutex, Ordering, fence};
use crate::sys::fork::Birth;
use crate::sys::wake::Doorbell;
use crate::transport::{DataConnection, DevicePool, Message, Peer, Purpose, Reactor};
use crate::worker::Worker;

pub(crate) struct Context {
    pub me: Arc<Peer>,
    /// Everyone else that is connected on this host, or in one of its groups on another.
    pub peers: Mutex<HashMap<MemberId, Arc<Peer>>>,
    pub pool: Arc<Pool>,
    /// By the GPU's ordinal. `None` for one that has to do without.
    pub device_pools: Mutex<HashMap<usize, Provision<Option<Arc<DevicePool>>>>>,
    pub reactor: Arc<Reactor>,
    pub watch_notifier: Arc<Doorbell>,
    pub settings: Settings,
    /// The size of a core's own cache.
    pub cache_bytes: usize,
    pub record_writer: RecordWriter,
    pub birth: Birth,
    /// Set with each piece of work for the progress thread, and cleared when it looks.
    pub has_news: AtomicBool,
    /// The progress thread sleeps with no time limit.
    pub is_asleep: AtomicBool,
    /// Does what could hold the watch thread up.
    pub chores: Worker,
}

impl Context {
    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
    }

    /// This member, or one that is connected.
    pub fn member(&self, id: MemberId) -> Option<Arc<Peer>> {
        match id == self.me.id() {
            true => Some(Arc::clone(&self.me)),
            false => self.peers.lock().get(&id).cloned(),
        }
    }

    /// The staging memory on a GPU, if it has any and that is there yet.
    pub fn device_pool_on(&self, device: Device) -> Option<Arc<DevicePool>> {
        self.order_device_pool(device).flatten()
    }

    /// Whether a call that wants the depot should wait for it. The first has it allocated.
    pub fn awaits_device_pool(&self, device: Device) -> bool {
        self.order_device_pool(device).is_none()
    }

    fn order_device_pool(&self, device: Device) -> Option<Option<Arc<DevicePool>>> {
        let (budget, chores) = (self.settings.cuda_staging_bytes, self.chores.clone());
        if budget == 0 {
            return Some(None);
        }
        let allocate = move || {
            let device_pool = DevicePool::new(device, budget).unwrap_or_else(|error| {
                let text = format!("calls on {device} will stage through the host, since {error}");
                chores.submit(Box::new(move || warn(&text)));
                None
            });
            Ok(device_pool.map(Arc::new))
        };
        self.device_pools
            .lock()
            .entry(device.ordinal())
            .or_default()
            .get(allocate)
            .unwrap_or(Some(None))
    }

    pub fn is_far(&self, info: &PeerInfo) -> bool {
        info.site.host != self.me.info.site.host
    }

    /// A member on another host. One that was lost starts afresh, with no connection.
    pub fn far_member(&self, info: &PeerInfo) -> Arc<Peer> {
        let far = || {
            Peer::far_away(info.clone(), DataConnection::new(info.id, Arc::clone(&self.reactor)))
        };
        Arc::clone(self.peers.lock().entry(info.id).or_insert_with(far))
    }

    /// Has the watch thread make a line to a member on another host, unless it was asked before.
    pub fn ask_for_line(&self, peer: &Peer) {
        if peer.outbox.lock().expect_line() {
            self.reactor.request(peer.id(), Purpose::Line);
        }
    }

    /// Tells the peers whom to blame should this member go now. `None` takes that back.
    pub fn announce_cause(&self, cause: Option<Cause>) {
        if cause.is_some() || self.me.cause().is_some() {
            self.me.set_cause(cause.clone());
            let message = Message::Cause(cause);
            self.peers().iter().for_each(|peer| peer.send(&message, None));
        }
    }

    /// Has the progress thread look at the lanes: at once, or else within one of its dozes, which
    /// takes no system call.
    pub fn call_progress(&self, at_once: bool) {
        self.has_news.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if at_once || self.is_asleep.load(Ordering::Relaxed) {
            self.me.ring();
        }
    }

    /// On another thread, since a full pipe must not stop the heartbeat.
    pub fn warn(&self, text: String) {
        self.chores.submit(Box::new(move || warn(&text)));
    }
}
