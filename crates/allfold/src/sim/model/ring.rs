//! The first baseline: a pipelined ring over hosts.
//!
//! Slices are dealt to a host's ranks, as NCCL deals them to channels. Each slice has a chunk for
//! each host, and takes 2(H−1) steps. All hosts do the same at the same time, so one stands for
//! all: what it sends comes back to it as what its predecessor sent.

use super::wire::{Route, Wire, time_inside_host};
use super::{RANKS_A_HOST, slice_counts};

pub(super) fn best_time(hosts: usize, bytes: usize) -> u64 {
    slice_counts(96).map(|slices| time(hosts, bytes, slices)).min().unwrap()
}

pub(super) fn time(hosts: usize, bytes: usize, slices: usize) -> u64 {
    let bytes = bytes.div_ceil(slices * hosts);
    let mut wire = Wire::new(1, RANKS_A_HOST);
    (0..slices).for_each(|slice| wire.deliver_at(time_inside_host(bytes), (slice, 0)));
    while let Some((slice, steps)) = wire.next() {
        if steps < 2 * (hosts - 1) {
            let route = Route { sender: slice % RANKS_A_HOST, from_host: 0, to_host: 0, bytes };
            wire.send(route, (slice, steps + 1));
        }
    }
    wire.now() + time_inside_host(bytes)
}
