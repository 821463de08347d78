//! Which ranks share a host.

use std::collections::HashMap;
use std::hash::Hash;

/// Hosts are in order of their lowest rank. A rank's *seat* is its place among its host's ranks.
pub struct HostMap {
    hosts: Vec<Vec<usize>>,
    /// The host and the seat of each rank.
    places: Vec<(usize, usize)>,
    host_sizes: Vec<usize>,
    widest: usize,
}

impl HostMap {
    /// Takes the name of each rank's host.
    pub fn new<T: Eq + Hash>(names: impl IntoIterator<Item = T>) -> Self {
        let (mut numbers, mut hosts) = (HashMap::new(), Vec::<Vec<usize>>::new());
        let place = |(rank, name)| {
            let host = *numbers.entry(name).or_insert(hosts.len());
            hosts.resize_with(numbers.len(), Vec::new);
            hosts[host].push(rank);
            (host, hosts[host].len() - 1)
        };
        let places = names.into_iter().enumerate().map(place).collect();
        let host_sizes: Vec<_> = hosts.iter().map(Vec::len).collect();
        Self { widest: host_sizes.iter().copied().max().unwrap_or(1), hosts, places, host_sizes }
    }

    pub fn size(&self) -> usize {
        self.places.len()
    }

    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    /// How many ranks each host has.
    pub fn host_sizes(&self) -> &[usize] {
        &self.host_sizes
    }

    /// The most ranks that any host has.
    pub fn widest(&self) -> usize {
        self.widest
    }

    pub fn ranks_on(&self, host: usize) -> &[usize] {
        &self.hosts[host]
    }

    pub fn host_of(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    pub fn local_rank_of(&self, rank: usize) -> usize {
        self.places[rank].1
    }

    /// The ranks on the host of `rank`, itself included.
    pub fn local_peers_of(&self, rank: usize) -> &[usize] {
        self.ranks_on(self.host_of(rank))
    }

    /// The rank of `host` that is on the rail of `rank`.
    pub fn on_rail_of(&self, rank: usize, host: usize) -> usize {
        let ranks = self.ranks_on(host);
        ranks[self.local_rank_of(rank) % ranks.len()]
    }
}
