//! What all groups of one endpoint share.

use std::collections::HashMap;
use std::sync::Arc;

use crate::device::{Device, Provision};
use crate::error::warn;
use crate::link::{Antenna, Depot, Message, Peer, Pool, Purpose, Wire};
use crate::member::{Card, Cause, MemberId};
use crate::record::Recorder;
use crate::settings::Settings;
use crate::sync::{AtomicBool, Mutex, Ordering, fence};
use crate::sys::fork::Birth;
use crate::sys::wake::Doorbell;
use crate::worker::Worker;

pub(crate) struct Home {
    pub me: Arc<Peer>,
    /// Everyone else that is connected on this host, or in one of its groups on another.
    pub peers: Mutex<HashMap<MemberId, Arc<Peer>>>,
    pub pool: Arc<Pool>,
    /// By the GPU's ordinal. `None` for one that has to do without.
    pub depots: Mutex<HashMap<usize, Provision<Option<Arc<Depot>>>>>,
    pub antenna: Arc<Antenna>,
    pub watch_bell: Arc<Doorbell>,
    pub settings: Settings,
    /// The size of a core's own cache.
    pub cache_bytes: usize,
    pub recorder: Recorder,
    pub birth: Birth,
    /// Set with each piece of work for the progress thread, and cleared when it looks.
    pub has_news: AtomicBool,
    /// The progress thread sleeps with no time limit.
    pub is_asleep: AtomicBool,
    /// Does what could hold the watch thread up.
    pub chores: Worker,
}

impl Home {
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
    pub fn depot_on(&self, device: Device) -> Option<Arc<Depot>> {
        self.order_depot(device).flatten()
    }

    /// Whether a call that wants the depot should wait for it. The first has it allocated.
    pub fn awaits_depot(&self, device: Device) -> bool {
        self.order_depot(device).is_none()
    }

    fn order_depot(&self, device: Device) -> Option<Option<Arc<Depot>>> {
        let (budget, chores) = (self.settings.cuda_staging_bytes, self.chores.clone());
        if budget == 0 {
            return Some(None);
        }
        let allocate = move || {
            let depot = Depot::new(device, budget).unwrap_or_else(|error| {
                let text = format!("calls on {device} will stage through the host, since {error}");
                chores.submit(Box::new(move || warn(&text)));
                None
            });
            Ok(depot.map(Arc::new))
        };
        self.depots.lock().entry(device.ordinal()).or_default().get(allocate).unwrap_or(Some(None))
    }

    pub fn is_far(&self, card: &Card) -> bool {
        card.site.host != self.me.card.site.host
    }

    /// A member on another host. One that was lost starts afresh, with no connection.
    pub fn far_member(&self, card: &Card) -> Arc<Peer> {
        let far = || Peer::far_away(card.clone(), Wire::new(card.id, Arc::clone(&self.antenna)));
        Arc::clone(self.peers.lock().entry(card.id).or_insert_with(far))
    }

    /// Has the watch thread make a line to a member on another host, unless it was asked before.
    pub fn ask_for_line(&self, peer: &Peer) {
        if peer.outbox.lock().expect_line() {
            self.antenna.request(peer.id(), Purpose::Line);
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
