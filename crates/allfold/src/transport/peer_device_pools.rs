//! Receives and maps the GPU staging pools of a peer on this host.

use std::collections::HashMap;
use std::sync::Arc;

use super::message::DevicePoolInfo;
use crate::device::{CachedAllocation, Device, Extent, GpuId, SharingHandle};
use crate::error::Result;
use crate::sync::Mutex;
use crate::sys::fork::UnsharedFd;
use crate::worker::Worker;

/// A pool's file descriptor, or why it did not arrive.
type Descriptor = Result<Arc<UnsharedFd>, String>;

/// What one peer and this endpoint know of each other's device pools.
#[derive(Default)]
pub(crate) struct PeerDevicePools {
    /// The GPU ordinals of our pools that the peer has been sent.
    pub(super) exported: Mutex<Vec<usize>>,
    /// The peer's pools, keyed by its GPU ordinals.
    received: Mutex<HashMap<usize, (DevicePoolInfo, Descriptor)>>,
    /// Our mappings of those, keyed by the peer's GPU ordinal and then ours.
    mapped: Mutex<HashMap<[usize; 2], CachedAllocation<PeerDevicePool>>>,
}

/// A peer's device pool, as one of this endpoint's GPUs sees it.
#[derive(Clone)]
pub(crate) enum PeerDevicePool {
    /// It is being mapped.
    Pending,
    /// The GPU cannot reach it, so calls stage through pinned host memory.
    Unusable,
    Mapped(Extent),
}

impl PeerDevicePools {
    pub fn receive(&self, info: DevicePoolInfo, fd: Descriptor) {
        self.received.lock().insert(GpuId::from_words(info.gpu_id).ordinal(), (info, fd));
    }

    /// The peer's pool on its GPU `ordinal`, as `device` sees it. The first call starts to map and
    /// test it in the background. If that should have worked and does not, `worker` prints a
    /// warning. `None` until the pool's descriptor has arrived.
    pub fn map(
        &self,
        ordinal: usize,
        device: Device,
        background_worker: &Worker,
    ) -> Result<Option<PeerDevicePool>> {
        let Some((info, fd)) = self.received.lock().get(&ordinal).cloned() else {
            return Ok(None);
        };
        if !device.is_linked_to(GpuId::from_words(info.gpu_id)) {
            return Ok(Some(PeerDevicePool::Unusable));
        }
        let background_worker = background_worker.clone();
        let map = move || {
            let map = |fd| device.map_shared(&SharingHandle { fd, bytes: info.bytes });
            let reason = match fd.and_then(|fd| map(fd).map_err(|error| error.to_string())) {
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
                 since {reason}"
            );
            background_worker.warn(text);
            Ok(PeerDevicePool::Unusable)
        };
        let mapped = self.mapped.lock().entry([ordinal, device.ordinal()]).or_default().get(map);
        Ok(Some(mapped?.unwrap_or(PeerDevicePool::Pending)))
    }
}
