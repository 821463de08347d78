//! Staging memory on a GPU: an endpoint's own, and its peers' as it has mapped them.

use std::collections::HashMap;
use std::sync::Arc;

use super::message::Message;
use super::peer::Peer;
use super::pool::Pool;
use crate::device::{Device, Extent, Provision, Ticket};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Mutex;

/// An endpoint's staging memory on one GPU.
pub(crate) struct Depot {
    pub pool: Arc<Pool>,
    pub memory: Extent,
    ordinal: usize,
    ticket: Ticket,
}

/// What one peer and this endpoint know of each other's depots.
#[derive(Default)]
pub(crate) struct Depots {
    /// The ordinals of ours that it has been sent.
    shown: Mutex<Vec<usize>>,
    /// Its own, by its ordinals, or why one did not arrive.
    tickets: Mutex<HashMap<usize, Result<Ticket, String>>>,
    /// By its ordinal and ours.
    mapped: Mutex<HashMap<[usize; 2], Provision<Extent>>>,
}

impl Depot {
    /// `None` if the device cannot share memory.
    pub fn new(device: Device, budget: usize) -> Result<Option<Self>> {
        let (bytes, ordinal) = (Pool::segment_bytes(budget), device.ordinal());
        let shared = device.allocate_shared(bytes)?;
        Ok(shared.map(|(memory, ticket)| Self { pool: Pool::new(bytes), memory, ordinal, ticket }))
    }

    /// Before anything tells the peer of a place in it.
    pub fn show_to(&self, peer: &Peer) {
        let mut shown = peer.depots.shown.lock();
        if !shown.contains(&self.ordinal) {
            shown.push(self.ordinal);
            let message = Message::Depot { ordinal: self.ordinal, bytes: self.ticket.bytes };
            peer.send(&message, Some(self.ticket.fd.clone()));
        }
    }
}

impl Depots {
    pub fn receive(&self, ordinal: usize, ticket: Result<Ticket, String>) {
        self.tickets.lock().insert(ordinal, ticket);
    }

    /// Until then, a call that needs this depot waits for the peer, and not for its own GPU.
    pub fn has_ticket(&self, ordinal: usize) -> bool {
        self.tickets.lock().contains_key(&ordinal)
    }

    /// The peer's depot on its GPU `ordinal`, as `device` sees it. `None` while it is on its way.
    pub fn map(&self, ordinal: usize, device: Device) -> Result<Option<Extent>> {
        let Some(ticket) = self.tickets.lock().get(&ordinal).cloned() else {
            return Ok(None);
        };
        let map = move || {
            device.map_shared(&ticket.map_err(|cause| Error::new(ErrorKind::System, cause))?)
        };
        let mapped = self.mapped.lock().entry([ordinal, device.ordinal()]).or_default().get(map);
        mapped.map_err(|error| {
            error.within("mapping a peer's staging failed (ALLFOLD_CUDA_STAGING=0 does without)")
        })
    }
}
