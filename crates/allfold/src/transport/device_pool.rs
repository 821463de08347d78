//! An endpoint's staging memory on a GPU, which peers on its host map to read and write directly.

use std::sync::Arc;

use super::message::{DevicePoolInfo, PeerMessage};
use super::peer::Peer;
use crate::device::{Device, Extent, GpuId, SharingHandle};
use crate::error::Result;
use crate::memory::pool::StagingPool;
use crate::sync::{AtomicUsize, Ordering};

/// The pool never leases the first page of its memory. That page's first word holds the marker, and
/// each peer tests its mapping by writing one of this many other words.
const TEST_WORDS: usize = 511;

/// An endpoint's staging memory on one GPU.
pub(crate) struct DevicePool {
    pub pool: Arc<StagingPool>,
    pub memory: Extent,
    gpu_id: GpuId,
    sharing_handle: SharingHandle,
    /// The value of the memory's first word, which a peer reads back to test its mapping.
    marker: u64,
    /// How many peers the pool has been exported to.
    exports: AtomicUsize,
}

impl DevicePool {
    /// Returns `None` if the device cannot share memory. Blocks until the device has allocated it.
    pub fn new(device: Device, budget: usize) -> Result<Option<Self>> {
        let bytes = StagingPool::segment_bytes(budget);
        let Some((memory, sharing_handle)) = device.allocate_shared(bytes)? else {
            return Ok(None);
        };
        Ok(Some(Self {
            pool: StagingPool::new(bytes),
            marker: device.write_marker(&memory)?,
            memory,
            gpu_id: device.gpu_id(),
            sharing_handle,
            exports: AtomicUsize::new(0),
        }))
    }

    /// The ordinal of the pool's GPU.
    pub fn ordinal(&self) -> usize {
        self.gpu_id.ordinal()
    }

    /// Sends the pool's descriptor to `peer`, unless it has been sent already. Call this before
    /// telling the peer of any offset in the pool.
    pub fn export_to(&self, peer: &Peer) {
        let mut exported = peer.device_pools.exported.lock();
        if !exported.contains(&self.ordinal()) {
            exported.push(self.ordinal());
            let info = DevicePoolInfo {
                gpu_id: self.gpu_id.words(),
                bytes: self.sharing_handle.bytes,
                marker: self.marker,
                test_word: 1 + self.exports.fetch_add(1, Ordering::Relaxed) % TEST_WORDS,
            };
            peer.send(&PeerMessage::DevicePool(info), Some(self.sharing_handle.fd.clone()));
        }
    }
}
