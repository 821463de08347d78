//! The virtual clock, and the events that are yet to happen.

use std::collections::{BTreeMap, VecDeque};

/// Times are in a unit of the user's choice. Events with the same time keep their order.
pub(super) struct EventQueue<E> {
    now: u64,
    events: BTreeMap<u64, VecDeque<E>>,
}

impl<E> EventQueue<E> {
    pub fn new() -> Self {
        Self { now: 0, events: BTreeMap::new() }
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn add(&mut self, time: u64, event: E) {
        self.events.entry(time.max(self.now)).or_default().push_back(event);
    }

    /// Moves the clock to the next event.
    pub fn next(&mut self) -> Option<E> {
        let mut first = self.events.first_entry()?;
        self.now = *first.key();
        let event = first.get_mut().pop_front();
        if first.get().is_empty() {
            first.remove();
        }
        event
    }

    /// The same, but the clock stops at `end`.
    pub fn next_until(&mut self, end: u64) -> Option<E> {
        if self.events.first_key_value().is_some_and(|(&time, _)| time <= end) {
            return self.next();
        }
        self.now = end;
        None
    }
}
