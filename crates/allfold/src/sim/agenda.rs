//! The virtual clock, and the events that are yet to happen.

use std::collections::{BTreeMap, VecDeque};

/// Times are in a unit of the user's choice. Events with the same time keep their order.
pub(super) struct Agenda<E> {
    now: u64,
    events: BTreeMap<u64, VecDeque<E>>,
}

impl<E> Agenda<E> {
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
        self.next_until(u64::MAX)
    }

    /// The same, unless that is after `end`.
    pub fn next_until(&mut self, end: u64) -> Option<E> {
        let mut first = self.events.first_entry().filter(|first| *first.key() <= end)?;
        self.now = *first.key();
        let event = first.get_mut().pop_front();
        if first.get().is_empty() {
            first.remove();
        }
        event
    }
}
