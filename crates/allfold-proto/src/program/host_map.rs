//! Maps ranks to hosts.

use std::collections::HashMap;
use std::hash::Hash;

/// Hosts are numbered in order of their lowest rank. A rank's *local rank* is its index among the
/// ranks of its host. The ranks with the same local rank on all hosts form a *rail*.
pub struct HostMap {
    hosts: Vec<Vec<usize>>,
    /// The host and the local rank of each rank.
    positions: Vec<(usize, usize)>,
    host_sizes: Vec<usize>,
    widest: usize,
}

impl HostMap {
    /// Takes the name of each rank's host.
    pub fn new<T: Eq + Hash>(names: impl IntoIterator<Item = T>) -> Self {
        let (mut numbers, mut hosts) = (HashMap::new(), Vec::<Vec<usize>>::new());
        let position = |(rank, name)| {
            let host = *numbers.entry(name).or_insert(hosts.len());
            hosts.resize_with(numbers.len(), Vec::new);
            hosts[host].push(rank);
            (host, hosts[host].len() - 1)
        };
        let positions = names.into_iter().enumerate().map(position).collect();
        let host_sizes: Vec<_> = hosts.iter().map(Vec::len).collect();
        Self { widest: host_sizes.iter().copied().max().unwrap_or(1), hosts, positions, host_sizes }
    }

    pub fn size(&self) -> usize {
        self.positions.len()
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
        self.positions[rank].0
    }

    pub fn local_rank_of(&self, rank: usize) -> usize {
        self.positions[rank].1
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
