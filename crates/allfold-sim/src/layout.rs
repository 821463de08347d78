//! Ways to put ranks on hosts.

use std::sync::Arc;

use allfold_proto::program::HostMap;
use fastrand::Rng;

use super::seeds::pick;

/// Equal hosts, with the ranks in order.
pub(super) fn regular(hosts: usize, ranks_each: usize) -> Arc<HostMap> {
    Arc::new(HostMap::new((0..hosts * ranks_each).map(|rank| rank / ranks_each)))
}

/// Mostly a few hosts, and now and then enough for a tree of two or three levels.
pub(super) fn random(rng: &mut Rng) -> Arc<HostMap> {
    let (hosts, widest) = match rng.u8(..18) {
        16.. => (1, 12),
        0..3 => (2, 9),
        3..8 => (rng.usize(3..=8), 9),
        8..10 => (rng.usize(9..=16), 5),
        10..13 => (rng.usize(17..=41), 4),
        13 => (rng.usize(42..=128), 2),
        14 => (pick(rng, &[129, 130, 136, 137, 192, 193]), 2),
        15 => (rng.usize(129..=400), 2),
    };
    let widest = rng.usize(1..=widest);
    let narrowest = pick(rng, &[1, widest]);
    let mut places = Vec::new();
    for host in 0..hosts {
        places.extend((0..rng.usize(narrowest..=widest)).map(|local_rank| (local_rank, host)));
    }
    match rng.u8(..3) {
        0 => rng.shuffle(&mut places),
        // Round-robin over the hosts.
        1 => places.sort_unstable(),
        _ => {}
    }
    Arc::new(HostMap::new(places.into_iter().map(|(_, host)| host)))
}
