//! What all groups of one endpoint share.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::warn;
use crate::link::{Antenna, Peer, Pool};
use crate::member::MemberId;
use crate::record::Recorder;
use crate::settings::Settings;
use crate::stream::Worker;
use crate::sync::{AtomicBool, Mutex, Ordering, fence};
use crate::sys::fork::Birth;
use crate::sys::wake::Doorbell;

pub(crate) struct Home {
    pub me: Arc<Peer>,
    /// Everyone else that is connected on this host, or in one of its groups on another.
    pub peers: Mutex<HashMap<MemberId, Arc<Peer>>>,
    pub pool: Arc<Pool>,
    pub antenna: Arc<Antenna>,
    pub watch_bell: Arc<Doorbell>,
    pub settings: Settings,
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
