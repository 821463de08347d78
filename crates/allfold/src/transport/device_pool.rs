//! Staging memory on a GPU: an endpoint's own, and its peers' as it has mapped them.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::message::Message;
use super::peer::Peer;
use crate::device::{Device, Extent, GpuId, Provision, Ticket};
use crate::error::{Result, warn};
use crate::memory::pool::Pool;
use crate::sync::{AtomicUsize, Mutex, Ordering};
use crate::sys::fork::UnsharedFd;
use crate::worker::Worker;

/// The pool leaves out a depot's first page. Its first word is the marker, and each peer tests its
/// mapping on one of the others.
const TEST_WORDS: usize = 511;

/// An endpoint's staging memory on one GPU.
pub(crate) struct DevicePool {
    pub pool: Arc<Pool>,
    pub memory: Extent,
    gpu_id: GpuId,
    ticket: Ticket,
    marker: u64,
    peers_shown: AtomicUsize,
}

/// What a peer is told of a depot, besides its descriptor.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct DevicePoolInfo {
    gpu_id: [u64; 2],
    bytes: usize,
    marker: u64,
    /// The index of the word that this peer may write.
    test_word: usize,
}

/// A depot's descriptor, or why it did not arrive.
type Descriptor = Result<Arc<UnsharedFd>, String>;

/// What one peer and this endpoint know of each other's depots.
#[derive(Default)]
pub(crate) struct PeerDevicePools {
    /// The ordinals of ours that it has been sent.
    shown: Mutex<Vec<usize>>,
    /// Its own, by its ordinals.
    tickets: Mutex<HashMap<usize, (DevicePoolInfo, Descriptor)>>,
    /// By its ordinal and ours.
    mapped: Mutex<HashMap<[usize; 2], Provision<PeerDevicePool>>>,
}

/// A peer's depot, as one of this endpoint's GPUs sees it.
#[derive(Clone)]
pub(crate) enum PeerDevicePool {
    /// It is on its way, or being mapped.
    Pending,
    /// Calls have to go through pinned slots.
    Unusable,
    Mapped(Extent),
}

impl PeerDevicePool {
    pub fn mapped(self) -> Option<Extent> {
        match self {
            Self::Mapped(memory) => Some(memory),
            Self::Pending | Self::Unusable => None,
        }
    }
}

impl DevicePool {
    /// `None` if the device cannot share memory. It waits for the device.
    pub fn new(device: Device, budget: usize) -> Result<Option<Self>> {
        let bytes = Pool::segment_bytes(budget);
        let Some((memory, ticket)) = device.allocate_shared(bytes)? else { return Ok(None) };
        Ok(Some(Self {
            pool: Pool::new(bytes),
            marker: device.write_marker(&memory)?,
            memory,
            gpu_id: device.gpu_id(),
            ticket,
            peers_shown: AtomicUsize::new(0),
        }))
    }

    /// Of its GPU.
    pub fn ordinal(&self) -> usize {
        self.gpu_id.ordinal()
    }

    /// Before anything tells the peer of a place in it.
    pub fn show_to(&self, peer: &Peer) {
        let mut shown = peer.device_pools.shown.lock();
        if !shown.contains(&self.ordinal()) {
            shown.push(self.ordinal());
            let info = DevicePoolInfo {
                gpu_id: self.gpu_id.words(),
                bytes: self.ticket.bytes,
                marker: self.marker,
                test_word: 1 + self.peers_shown.fetch_add(1, Ordering::Relaxed) % TEST_WORDS,
            };
            peer.send(&Message::DevicePool(info), Some(self.ticket.fd.clone()));
        }
    }
}

impl PeerDevicePools {
    pub fn receive(&self, info: DevicePoolInfo, fd: Descriptor) {
        self.tickets.lock().insert(GpuId::from_words(info.gpu_id).ordinal(), (info, fd));
    }

    /// Until then, a call that needs this depot waits for the peer, and not for its own GPU.
    pub fn has_ticket(&self, ordinal: usize) -> bool {
        self.tickets.lock().contains_key(&ordinal)
    }

    /// The peer's depot on its GPU `ordinal`. The first call has it mapped and tested, and `chores`
    /// warn if it should have worked and does not.
    pub fn map(&self, ordinal: usize, device: Device, chores: &Worker) -> Result<PeerDevicePool> {
        let Some((info, fd)) = self.tickets.lock().get(&ordinal).cloned() else {
            return Ok(PeerDevicePool::Pending);
        };
        if !device.are_linked([device.gpu_id(), GpuId::from_words(info.gpu_id)].into_iter()) {
            return Ok(PeerDevicePool::Unusable);
        }
        let chores = chores.clone();
        let map = move || {
            let map = |fd| device.map_shared(&Ticket { fd, bytes: info.bytes });
            let obstacle = match fd.and_then(|fd| map(fd).map_err(|error| error.to_string())) {
                Ok(memory) if device.reaches(&memory, info.marker, info.test_word)? => {
                    return Ok(PeerDevicePool::Mapped(memory));
                }
                Ok(_) => "the driver reports peer access, but a test word did not arrive, as \
                          happens under an IOMMU"
                    .to_owned(),
                Err(cause) => format!("its staging could not be mapped: {cause}"),
            };
            let text = format!(
                "calls between {device} and a peer's cuda:{ordinal} will stage through the host, \
                 since {obstacle}"
            );
            chores.submit(Box::new(move || warn(&text)));
            Ok(PeerDevicePool::Unusable)
        };
        let mapped = self.mapped.lock().entry([ordinal, device.ordinal()]).or_default().get(map);
        Ok(mapped?.unwrap_or(PeerDevicePool::Pending))
    }
}
