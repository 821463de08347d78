//! [`MatchQueue`], in which messages and receives wait for each other.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::{FxBuildHasher, FxHashMap};

/// A first-in, first-out queue for each key. Every operation takes constant time, and allocates
/// only when the queues hold more values than ever before.
pub(crate) struct MatchQueue<K, V> {
    /// The oldest value, if it came when there was no other. A lone value thus needs no hashing.
    oldest: Option<(K, V)>,
    /// The first and the last node of each queue that is not empty.
    ends: FxHashMap<K, [usize; 2]>,
    /// A value, and the node that follows it, unless it is the last.
    nodes: Vec<(V, usize)>,
    free_nodes: Vec<usize>,
}

impl<K: Copy + Eq + Hash, V: Copy> MatchQueue<K, V> {
    pub fn with_capacity(values: usize) -> Self {
        Self {
            oldest: None,
            // A map that is more than half full may grow as keys come and go.
            ends: FxHashMap::with_capacity_and_hasher(2 * values, FxBuildHasher),
            nodes: Vec::with_capacity(values),
            free_nodes: Vec::with_capacity(values),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, key: K, value: V) {
        match self.oldest.is_none() && self.ends.is_empty() {
            true => self.oldest = Some((key, value)),
            false => self.push_node(key, value),
        }
    }

    fn push_node(&mut self, key: K, value: V) {
        let node = self.free_nodes.pop().unwrap_or(self.nodes.len());
        match self.nodes.get_mut(node) {
            Some(free) => free.0 = value,
            None => self.nodes.push((value, 0)),
        }
        let [_, last] = self.ends.entry(key).or_insert([node; 2]);
        self.nodes[std::mem::replace(last, node)].1 = node;
    }

    /// The oldest value with this key.
    #[inline(always)]
    pub fn first(&self, key: K) -> Option<V> {
        match self.oldest {
            Some((oldest, value)) if oldest == key => Some(value),
            _ if self.ends.is_empty() => None,
            _ => self.ends.get(&key).map(|&[first, _]| self.nodes[first].0),
        }
    }

    #[inline(always)]
    pub fn pop(&mut self, key: K) -> Option<V> {
        let oldest = self.oldest.take_if(|oldest| oldest.0 == key);
        oldest.map(|oldest| oldest.1).or_else(|| self.pop_node(key))
    }

    fn pop_node(&mut self, key: K) -> Option<V> {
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
