//! Where the members of a host write down the groups that they have left an endpoint out of.
//!
//! A frozen rank's socket may be too full for the decree, and the others may have ended by the
//! time that it wakes. So each writes here before it goes on, and the rank looks here after it has
//! seen their deaths. The slate is in the first page of the endpoint's segment, after the heartbeat.
//!
//! A group goes by its *root*, the first epoch in its chain. An endpoint that was left out never
//! returns to that chain, so nothing is ever wiped.

use allfold_proto::membership::Epoch;

use crate::sync::{AtomicU64, Ordering};
use crate::transport::Peer;

const PLACES_AT: usize = 128;
type Places = [AtomicU64; 496];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    /// None of the members that had ended before this look went on without the endpoint.
    Clean,
    LeftOut,
    /// It has been left out of so many other groups that this one would not show.
    Full,
}

fn places(peer: &Peer) -> &[AtomicU64] {
    let segment = peer.segment().filter(|it| it.len() >= PLACES_AT + size_of::<Places>());
    segment.map_or(&[], |segment| segment.get::<Places>(PLACES_AT))
}

/// Never zero, which is a free place.
fn mark_of(root: Epoch) -> u64 {
    root.0 as u64 | 1
}

/// Does nothing to a member on another host.
pub(crate) fn write(outcast: &Peer, root: Epoch) {
    let mark = mark_of(root);
    for place in places(outcast) {
        let taken = place.compare_exchange(0, mark, Ordering::SeqCst, Ordering::SeqCst);
        if taken.is_ok() || taken == Err(mark) {
            return;
        }
    }
}

pub(crate) fn read(me: &Peer, root: Epoch) -> Reading {
    let mut marks = places(me).iter().map(|place| place.load(Ordering::SeqCst));
    match marks.find(|&mark| mark == 0 || mark == mark_of(root)) {
        Some(0) => Reading::Clean,
        Some(_) => Reading::LeftOut,
        None => Reading::Full,
    }
}
