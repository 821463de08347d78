//! The groups of one endpoint, and how news of a peer reaches them.

use std::sync::Arc;

use super::home::Home;
use crate::engine::forming::reports::Reports;
use crate::engine::forming::sessions::Sessions;
use crate::engine::group::Engine;
use crate::limits::SpareDescriptor;
use crate::link::{Notice, Peer};
use crate::member::{Departure, Epoch, Farewell, MemberId};
use crate::net::Gate;
use crate::sync::{AtomicBool, Condvar, Mutex, Ordering};
use crate::sys::socket::Socket;

/// What the endpoint's threads and its users share.
pub(crate) struct Hub {
    pub home: Arc<Home>,
    pub directory: Mutex<Directory>,
    /// Notified after the watch thread has changed the directory or a peer.
    pub changed: Condvar,
    pub spare_fd: SpareDescriptor,
    /// Peers answer a goodbye by hanging up, which this endpoint must not report as their loss.
    pub has_said_goodbye: AtomicBool,
    pub is_closing: AtomicBool,
}

impl Hub {
    /// Only the first farewell counts.
    pub fn see_off(&self, peer: &Peer, farewell: Farewell) {
        if peer.departure.get().is_none() {
            let mut directory = self.directory.lock();
            directory.see_off(&self.home, peer, farewell);
            if !self.has_said_goodbye.load(Ordering::Acquire) {
                directory.raise_alarms(peer.id());
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Directory {
    pub engines: Vec<Arc<Engine>>,
    pub sessions: Sessions,
    pub forming: Reports,
    /// Connections that we have opened, for the watch thread to take over and greet on.
    pub dialled: Vec<Arc<Socket>>,
    /// The TCP listener, likewise.
    pub gate: Option<Gate>,
}

impl Directory {
    pub fn hear(&mut self, peer: &Peer, epoch: Epoch, notice: Notice) {
        let engine = self.engines.iter().find(|engine| engine.team.epoch == epoch);
        if let Some((engine, rank)) = engine.and_then(|e| Some((e, e.rank_of(peer.id())?))) {
            engine.hear(rank, notice, peer.cause());
        } else if let Some(offer) = peer.offers.lock().get_mut(&epoch) {
            offer.notices.push(notice);
        } else if let Notice::Failed { from_seq: 1, verdict } = notice {
            self.forming.note_failure(epoch, verdict);
        }
    }

    fn see_off(&mut self, home: &Home, peer: &Peer, farewell: Farewell) {
        let _ = peer.departure.set(Departure { farewell, cause: peer.cause() });
        peer.hang_up();
        peer.waits.lock().clear();
        home.peers.lock().remove(&peer.id());
    }

    pub fn raise_alarms(&self, id: MemberId) {
        let concerned =
            self.engines.iter().filter_map(|engine| Some((engine, engine.rank_of(id)?)));
        concerned.for_each(|(engine, rank)| engine.team.note_absent(rank));
    }
}
