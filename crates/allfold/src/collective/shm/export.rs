//! Allocates buffers in shared memory for `Group::alloc`, and exports them to the peers on this
//! host. Peers then read and write such a buffer directly, with no copy through slots.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allfold_proto::call::{Checked, Collective};
use allfold_proto::shm::tuning::LEAST_SHARED_BYTES;

use super::route::Exposed;
use crate::element::Element;
use crate::error::{Error, OsContext, Result};
use crate::group::GroupState;
use crate::memory::task::Task;
use crate::memory::{Borrow, Buffer};
use crate::sys::fork::ForkGuard;
use crate::sys::memory::Segment;
use crate::transport::{Peer, PeerMessage};

/// A peer that has not read for this long is frozen or starved, and `alloc` does not wait for it.
const UNRESPONSIVE_AFTER: Duration = Duration::from_millis(250);

/// `alloc` waits while more exports than this are queued for one peer.
const MOST_UNSENT_EXPORTS: usize = 8;

/// The peers that were sent a buffer's memory. They are told to unmap it when the buffer is
/// dropped.
struct Export {
    id: u64,
    /// Sorted by address, for a binary search. It includes the endpoint that made the buffer.
    recipients: Vec<Weak<Peer>>,
    fork_guard: ForkGuard,
}

impl Drop for Export {
    fn drop(&mut self) {
        if !self.fork_guard.is_inherited() {
            for peer in self.recipients.iter().filter_map(Weak::upgrade) {
                peer.send(&PeerMessage::Withdraw(self.id), None);
            }
        }
    }
}

pub(crate) fn alloc<T: Element>(group: &GroupState, len: usize) -> Result<Buffer<T>> {
    static NEXT_ID: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    group.context.fork_guard.check()?;
    let bytes = len.checked_mul(size_of::<T>());
    let Some(bytes) = bytes.filter(|_| align_of::<T>() <= rustix::param::page_size()) else {
        return Err(Error::invalid(format_args!(
            "shared memory cannot hold {len} elements of this size and alignment"
        )));
    };
    let (segment, fd) = Segment::create("allfold-buffer", bytes)
        .trying_to(format_args!("allocate {bytes} bytes of shared memory"))?;
    let id = NEXT_ID.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    let fd = Arc::new(fd);
    for peer in group.local_peers() {
        peer.send(&PeerMessage::Export(id), Some(fd.clone()));
    }
    await_sending(group);
    let mut recipients: Vec<_> = group.local_peers().map(Arc::downgrade).collect();
    recipients.sort_unstable_by_key(Weak::as_ptr);
    let fork_guard = group.context.fork_guard;
    Ok(Buffer::shared(segment, len, Export { id, recipients, fork_guard }))
}

/// A buffer's descriptor stays open until all peers have been sent it, and they get only a few at a
/// time. So a burst of allocations has to wait for them, or it would run out of descriptors.
fn await_sending(group: &GroupState) {
    let pending = |peer: &Arc<Peer>| peer.outbox.lock().unsent_exports();
    if group.local_peers().all(|peer| pending(peer) == 0) {
        return;
    }
    // The watch thread sends what is left.
    group.context.watch_notifier.notify();
    let is_behind = |peer: &Arc<Peer>| {
        pending(peer) > MOST_UNSENT_EXPORTS && peer.silence() < UNRESPONSIVE_AFTER && !peer.flush()
    };
    let start = Instant::now();
    while group.local_peers().any(is_behind) && start.elapsed() < UNRESPONSIVE_AFTER {
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// Where the call's input and output are, if all members have them mapped and may use them there.
pub(crate) fn expose(group: &GroupState, call: &Checked, task: &Task) -> Option<[Exposed; 2]> {
    let locate = |borrow: &Borrow| {
        let (export, offset) = borrow.view().export::<Export>()?;
        let has_it =
            |peer| export.recipients.binary_search_by_key(&Arc::as_ptr(peer), Weak::as_ptr).is_ok();
        let is_mapped = group.peers.iter().all(has_it);
        is_mapped.then_some(Exposed { export: export.id, offset })
    };
    let input = task.input.as_ref().filter(|_| task.input().len() >= LEAST_SHARED_BYTES)?;
    let place = locate(input)?;
    match (call.collective, &task.output) {
        (Collective::AllReduce | Collective::Reduce, Some(output)) => {
            Some([place, locate(output)?])
        }
        // In place, this rank would overwrite blocks that others have yet to read.
        (Collective::AllToAll, Some(output)) if output.view().aliases(input.view()) => None,
        // No peer writes to the output.
        _ => Some([place, place]),
    }
}
