//! The eviction table, where the members of a host record the groups from which they have evicted
//! an endpoint.
//!
//! A frozen rank's socket may be too full for the consensus decision that evicts it, and the other
//! members may have exited by the time it wakes. So each member writes to that rank's table before
//! it continues, and the rank reads its table after it has seen them die. The table is in the first
//! page of the endpoint's segment, after the heartbeat.
//!
//! A group is identified by its *root*, the first epoch in its chain of re-formings. An evicted
//! endpoint never returns to that chain, so no entry is ever cleared.

use allfold_proto::membership::Epoch;

use crate::sync::{AtomicU64, Ordering};
use crate::transport::Peer;

const ENTRIES_AT: usize = 128;
type Entries = [AtomicU64; 496];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EvictionStatus {
    /// No member that had ended before the table was read continued without this endpoint.
    NotEvicted,
    Evicted,
    /// The table is full of other groups, so an eviction from this one would not show.
    Full,
}

fn entries(peer: &Peer) -> &[AtomicU64] {
    let segment = peer.segment().filter(|it| it.len() >= ENTRIES_AT + size_of::<Entries>());
    segment.map_or(&[], |segment| segment.get::<Entries>(ENTRIES_AT))
}

/// The entry for a group. It is never zero, which marks a free entry.
fn mark_of(root: Epoch) -> u64 {
    root.0 as u64 | 1
}

/// Records an eviction in the evicted member's table. Does nothing if it is on another host.
pub(crate) fn write(evicted: &Peer, root: Epoch) {
    let mark = mark_of(root);
    for entry in entries(evicted) {
        let taken = entry.compare_exchange(0, mark, Ordering::SeqCst, Ordering::SeqCst);
        if taken.is_ok() || taken == Err(mark) {
            return;
        }
    }
}

pub(crate) fn read(me: &Peer, root: Epoch) -> EvictionStatus {
    let mut marks = entries(me).iter().map(|entry| entry.load(Ordering::SeqCst));
    match marks.find(|&mark| mark == 0 || mark == mark_of(root)) {
        Some(0) => EvictionStatus::NotEvicted,
        Some(_) => EvictionStatus::Evicted,
        None => EvictionStatus::Full,
    }
}
