//! [`MatchQueue`], in which messages and receives wait for each other.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::{FxBuildHasher, FxHashMap};

/// A first-in, first-out queue for each key. Every operation takes constant time, and allocates
/// only when the queues hold more values than ever before.
pub(crate) struct MatchQueue<K, V> {
    /// The first and the last node of each queue that is not empty.
    ends: FxHashMap<K, [usize; 2]>,
    /// A value, and the node that follows it, unless it is the last.
    nodes: Vec<(V, usize)>,
    free_nodes: Vec<usize>,
}

impl<K: Eq + Hash, V: Copy> MatchQueue<K, V> {
    pub fn with_capacity(values: usize) -> Self {
        Self {
            // A map that is more than half full may grow as keys come and go.
            ends: FxHashMap::with_capacity_and_hasher(2 * values, FxBuildHasher),
            nodes: Vec::with_capacity(values),
            free_nodes: Vec::with_capacity(values),
        }
    }

    pub fn push(&mut self, key: K, value: V) {
        let node = self.free_nodes.pop().unwrap_or(self.nodes.len());
        match self.nodes.get_mut(node) {
            Some(free) => free.0 = value,
            None => self.nodes.push((value, 0)),
        }
        let [_, last] = self.ends.entry(key).or_insert([node; 2]);
        self.nodes[std::mem::replace(last, node)].1 = node;
    }

    /// The oldest value with this key.
    #[inline]
    pub fn first(&self, key: K) -> Option<V> {
        self.ends.get(&key).map(|&[first, _]| self.nodes[first].0)
    }

    pub fn pop(&mut self, key: K) -> Option<V> {
        let Entry::Occupied(mut ends) = self.ends.entry(key) else { return None };
        let [first, last] = *ends.get();
        let (value, next) = self.nodes[first];
        match first == last {
            true => _ = ends.remove(),
            false => ends.get_mut()[0] = next,
        }
        self.free_nodes.push(first);
        Some(value)
    }
}
