//! [`MatchQueue`], in which messages and receives wait for each other.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// A first-in, first-out queue for each key. Every operation takes constant time.
pub(crate) struct MatchQueue<K, V> {
    /// None of these is empty.
    queues: FxHashMap<K, VecDeque<V>>,
    /// Empty queues, which are kept so that new keys need no allocation.
    spare: Vec<VecDeque<V>>,
}

impl<K, V> Default for MatchQueue<K, V> {
    fn default() -> Self {
        Self { queues: FxHashMap::default(), spare: Vec::new() }
    }
}

impl<K: Eq + Hash, V> MatchQueue<K, V> {
    pub fn push(&mut self, key: K, value: V) {
        let queue = self.queues.entry(key).or_insert_with(|| self.spare.pop().unwrap_or_default());
        queue.push_back(value);
    }

    /// The oldest value with this key.
    pub fn first(&self, key: K) -> Option<&V> {
        self.queues.get(&key)?.front()
    }

    pub fn pop(&mut self, key: K) -> Option<V> {
        let Entry::Occupied(mut queue) = self.queues.entry(key) else { return None };
        let value = queue.get_mut().pop_front();
        if queue.get().is_empty() {
            self.spare.push(queue.remove());
        }
        value
    }
}
