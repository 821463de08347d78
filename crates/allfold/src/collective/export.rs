//! Allocates buffers in shared memory for `Group::alloc`, and exports them to the peers on this
//! host. Peers then read and write such a buffer directly, with no copy through slots.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use crate::element::Element;
use crate::error::{Error, OsContext, Result};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::{BadRange, Borrow, Buffer, Span};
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
    segment.prefer_node(group.context.me.info.cores.place.node);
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

/// A location in a buffer from `Group::alloc`, as its owner tells it to a peer.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Exposed {
    pub export: u64,
    pub offset: u64,
}

/// Where a call's buffer is, if all the ranks of this host have it mapped.
pub(crate) fn locate(group: &GroupState, borrow: &Borrow) -> Option<Exposed> {
    let (export, offset) = borrow.view().export::<Export>()?;
    let has_it =
        |peer| export.recipients.binary_search_by_key(&Arc::as_ptr(peer), Weak::as_ptr).is_ok();
    group.local_peers().all(has_it).then_some(Exposed { export: export.id, offset: offset as u64 })
}

impl Exposed {
    /// Stands for a buffer that is private.
    pub const NONE: Self = Self { export: u64::MAX, offset: 0 };

    /// This rank's mapping of the buffer. `None` while it is still on its way from `owner`.
    pub fn import(self, group: &GroupState, owner: usize) -> Result<Option<Import>, Failed> {
        let segment = group.peers[owner].imports.lock().get(&self.export).cloned();
        let segment = segment.transpose().map_err(|cause| {
            group.abort(&format!("could not map a shared buffer of rank {owner}: {cause}"));
            Failed
        })?;
        Ok(segment.map(|segment| Import(segment, self.offset as usize)))
    }
}

/// A peer's shared buffer, from the location that it has exposed.
#[derive(Clone)]
pub(crate) struct Import(Arc<Segment>, usize);

impl Import {
    #[inline]
    pub fn span(&self) -> Result<Span<'_>, BadRange> {
        Span::of_segment(&self.0).part(self.1, self.0.len().saturating_sub(self.1))
    }
}
