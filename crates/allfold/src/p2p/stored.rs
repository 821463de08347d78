//! Holds the bytes of one peer's eager messages that have arrived before their receives.

use std::collections::VecDeque;
use std::ops::Range;

use crate::memory::{BadRange, Span};
use crate::transport::footprint;

/// The memory that is kept for later messages, once all have been taken.
const KEPT_BYTES: usize = 128 << 10;

pub(super) struct StoredMessages {
    /// Bounds both the bytes and the number of the messages.
    budget: usize,
    /// The key of each message, in the order of arrival, and its place in `bytes`.
    messages: VecDeque<(u64, Range<usize>)>,
    /// Messages that have been taken leave gaps, until the room is needed.
    bytes: Vec<u8>,
    next_key: u64,
}

impl StoredMessages {
    /// With `is_reserved`, it allocates all that it will need. Pages that are never used take no
    /// memory.
    pub fn new(budget: usize, is_reserved: bool) -> Self {
        let reserved = if is_reserved { budget } else { 0 };
        Self {
            budget,
            messages: VecDeque::with_capacity(reserved / footprint(0)),
            bytes: Vec::with_capacity(reserved),
            next_key: 0,
        }
    }

    /// Makes room for a message, and returns its key. Fails if the peer has exceeded its budget.
    pub fn add(&mut self, len: usize) -> Result<u64, BadRange> {
        if len > self.budget - self.bytes.len() {
            self.close_gaps();
        }
        let start = self.bytes.len();
        if len > self.budget - start || self.messages.len() >= self.budget / footprint(0) {
            return Err(BadRange);
        }
        self.bytes.resize(start + len, 0);
        self.messages.push_back((self.next_key, start..start + len));
        self.next_key += 1;
        Ok(self.next_key - 1)
    }

    /// The room of the message that was added last.
    pub fn newest(&mut self) -> Result<Span<'_>, BadRange> {
        let (_, place) = self.messages.back().ok_or(BadRange)?;
        Ok(Span::of_mut(&mut self.bytes[place.clone()]))
    }

    /// Moves a message to its receive.
    pub fn take(&mut self, key: u64, to: Span<'_>) -> Result<(), BadRange> {
        let index = self.messages.binary_search_by_key(&key, |it| it.0).map_err(|_| BadRange)?;
        let (_, place) = self.messages.remove(index).ok_or(BadRange)?;
        Span::of(&self.bytes[place]).copy_to(to)?;
        if self.messages.is_empty() {
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_BYTES);
        }
        Ok(())
    }

    fn close_gaps(&mut self) {
        let mut end = 0;
        for (_, place) in &mut self.messages {
            self.bytes.copy_within(place.clone(), end);
            *place = end..end + place.len();
            end = place.end;
        }
        self.bytes.truncate(end);
    }
}
