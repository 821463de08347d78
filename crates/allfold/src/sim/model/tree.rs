//! The second baseline: a pipelined double binary tree over hosts.
//!
//! Slices alternate between two trees, and the leaves of one are the inner nodes of the other.
//! Each slice is folded on the way up, and copied on the way down. Slices are dealt to a host's
//! ranks, as NCCL deals them to channels.

use std::cell::LazyCell;

use super::wire::{Route, Wire, time_inside_host, time_on_link};
use super::{RANKS_A_HOST, slice_counts};

/// The rest of a longer call is taken to run at the full speed of the busiest link.
const MOST_SIMULATED_BYTES: usize = 16 << 20;

#[derive(Clone, Default)]
struct Node {
    parent: Option<usize>,
    children: Vec<usize>,
}

pub(super) struct DoubleTree([Vec<Node>; 2]);

enum Way {
    Up,
    Down,
}

impl DoubleTree {
    pub fn new(hosts: usize) -> Self {
        // The odd places are leaves. A mirror, or else a shift, gives them to the even hosts.
        let second =
            |place| if hosts.is_multiple_of(2) { hosts - 1 - place } else { (place + 1) % hosts };
        Self([binary_tree(hosts, |place| place), binary_tree(hosts, second)])
    }

    /// How long the busiest uplink is in use.
    pub fn time_on_links(&self, bytes: usize) -> u64 {
        let edges = |node: &Node| node.children.len() + usize::from(node.parent.is_some());
        let hosts = self.0[0].iter().zip(&self.0[1]);
        time_on_link(bytes / 2 * hosts.map(|(one, other)| edges(one) + edges(other)).max().unwrap())
    }

    /// One for each of `sizes`.
    pub fn best_times(&self, sizes: &[usize]) -> Vec<u64> {
        let longest = LazyCell::new(|| self.best_time(MOST_SIMULATED_BYTES));
        let time = |&bytes: &usize| match bytes.checked_sub(MOST_SIMULATED_BYTES) {
            Some(rest) => *longest + self.time_on_links(rest),
            None => self.best_time(bytes),
        };
        sizes.iter().map(time).collect()
    }

    /// Tries each number of slices, started all at once or paced at up to the links' speed.
    fn best_time(&self, bytes: usize) -> u64 {
        let times = slice_counts((bytes / 2048).clamp(2, 512)).flat_map(|slices| {
            let period = self.time_on_links(bytes) / slices as u64;
            [0, period / 2, period * 3 / 4, period].map(|pace| self.time(bytes, slices, pace))
        });
        times.min().unwrap()
    }

    pub fn time(&self, bytes: usize, slices: usize, pace: u64) -> u64 {
        let (hosts, bytes) = (self.0[0].len(), bytes.div_ceil(slices));
        let mut wire = Wire::new(hosts, hosts * RANKS_A_HOST);
        for slice in 0..slices {
            let ready = slice as u64 * pace + time_inside_host(bytes);
            (0..hosts).for_each(|host| wire.deliver_at(ready, (host, slice, Way::Up)));
        }
        let mut collected = vec![vec![0; slices]; hosts];
        while let Some((host, slice, way)) = wire.next() {
            let Node { parent, children } = &self.0[slice % 2][host];
            let sender = host * RANKS_A_HOST + slice % RANKS_A_HOST;
            let mut send = |to_host, way| {
                wire.send(Route { sender, from_host: host, to_host, bytes }, (to_host, slice, way));
            };
            collected[host][slice] += 1;
            match (way, parent) {
                // The host's own sum counts too.
                (Way::Up, _) if collected[host][slice] <= children.len() => {}
                (Way::Up, Some(parent)) => send(*parent, Way::Up),
                _ => children.iter().for_each(|&child| send(child, Way::Down)),
            }
        }
        wire.now() + time_inside_host(bytes)
    }
}

/// Place 0 is the root, and a place with k trailing zeros is k levels above the leaves.
fn binary_tree(hosts: usize, host_at: impl Fn(usize) -> usize) -> Vec<Node> {
    let mut nodes = vec![Node::default(); hosts];
    for place in 1..hosts {
        let bit = 1 << place.trailing_zeros();
        let parent = Some((place ^ bit) | bit << 1).filter(|&it| it < hosts).unwrap_or(place ^ bit);
        nodes[host_at(place)].parent = Some(host_at(parent));
        nodes[host_at(parent)].children.push(host_at(place));
    }
    nodes
}
