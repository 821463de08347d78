//! The groups of one endpoint, and how news of a peer reaches them.

use std::sync::Arc;

use allfold_proto::membership::{Departure, DepartureKind, Epoch, MemberId};

use super::forming::reports::Reports;
use super::forming::sessions::Sessions;
use crate::group::context::Context;
use crate::limits::SpareDescriptor;
use crate::net::Gate;
use crate::runtime::group::GroupRuntime;
use crate::sync::{AtomicBool, Condvar, Mutex, Ordering};
use crate::sys::socket::Socket;
use crate::transport::{Notice, Peer};

/// What the endpoint's threads and its users share.
pub(crate) struct Registry {
    pub context: Arc<Context>,
    pub table: Mutex<GroupTable>,
    /// Notified after the watch thread has changed the directory or a peer.
    pub changed: Condvar,
    pub spare_fd: SpareDescriptor,
    /// Peers answer a goodbye by hanging up, which this endpoint must not report as their loss.
    pub has_said_goodbye: AtomicBool,
    pub is_closing: AtomicBool,
}

impl Registry {
    /// Only the first farewell counts.
    pub fn see_off(&self, peer: &Peer, departure_kind: DepartureKind) {
        if peer.departure.get().is_none() {
            let mut table = self.table.lock();
            table.see_off(&self.context, peer, departure_kind);
            if !self.has_said_goodbye.load(Ordering::Acquire) {
                table.raise_alarms(peer.id());
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct GroupTable {
    pub runtimes: Vec<Arc<GroupRuntime>>,
    pub sessions: Sessions,
    pub forming: Reports,
    /// Connections that we have opened, for the watch thread to take over and greet on.
    pub dialled: Vec<Arc<Socket>>,
    /// The TCP listener, likewise.
    pub gate: Option<Gate>,
}

impl GroupTable {
    pub fn hear(&mut self, peer: &Peer, epoch: Epoch, notice: Notice) {
        let runtime = self.runtimes.iter().find(|runtime| runtime.group.epoch == epoch);
        if let Some((runtime, rank)) = runtime.and_then(|e| Some((e, e.rank_of(peer.id())?))) {
            runtime.hear(rank, notice, peer.cause());
        } else if let Some(offer) = peer.offers.lock().get_mut(&epoch) {
            offer.notices.push(notice);
        } else if let Notice::Failed { from_seq: 1, verdict } = notice {
            self.forming.note_failure(epoch, verdict);
        }
    }

    fn see_off(&mut self, context: &Context, peer: &Peer, departure_kind: DepartureKind) {
        let _ = peer.departure.set(Departure { departure_kind, cause: peer.cause() });
        peer.hang_up();
        peer.waits.lock().clear();
        context.peers.lock().remove(&peer.id());
    }

    pub fn raise_alarms(&self, id: MemberId) {
        let concerned =
            self.runtimes.iter().filter_map(|runtime| Some((runtime, runtime.rank_of(id)?)));
        concerned.for_each(|(runtime, rank)| runtime.group.note_absent(rank));
    }
}
