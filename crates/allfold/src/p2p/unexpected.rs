//! The messages that have arrived before their receives, by sender and tag, and by sender alone.

use std::collections::{BTreeMap, VecDeque};

use super::protocol::Announcement;
use crate::transport::MatchQueue;

pub(super) struct Unexpected {
    by_sender: Vec<Arrivals>,
    /// Each message's `arrival`.
    by_tag: MatchQueue<(usize, u64), u64>,
    /// The messages that a matched probe took and gave back after later ones had arrived. The two
    /// queues above grow only at their ends. Each is here twice: with its tag, and with none.
    returned: BTreeMap<(usize, Option<u64>, u64), Announcement>,
}

/// One sender's messages in their order. Those that have been taken leave gaps for a while.
struct Arrivals {
    entries: VecDeque<Entry>,
    gaps: usize,
}

struct Entry {
    message: Announcement,
    is_gap: bool,
}

impl Unexpected {
    /// It has room for so many messages from each sender before it allocates.
    pub fn new(reserved: impl Iterator<Item = usize> + Clone) -> Self {
        let arrivals = |most| Arrivals { entries: VecDeque::with_capacity(2 * most), gaps: 0 };
        Self {
            by_tag: MatchQueue::with_capacity(reserved.clone().sum()),
            by_sender: reserved.map(arrivals).collect(),
            returned: BTreeMap::new(),
        }
    }

    pub fn push(&mut self, from: usize, message: Announcement) {
        let entries = &mut self.by_sender[from].entries;
        if entries.back().is_none_or(|last| last.message.arrival < message.arrival) {
            entries.push_back(Entry { message, is_gap: false });
            return self.by_tag.push((from, message.tag), message.arrival);
        }
        self.returned.extend(keys(from, message).map(|key| (key, message)));
    }

    /// A sender's oldest message with this tag, or with any.
    #[inline(always)]
    pub fn first(&self, from: usize, tag: Option<u64>) -> Option<Announcement> {
        let is_empty = self.by_sender[from].entries.is_empty() && self.returned.is_empty();
        if is_empty { None } else { self.find_first(from, tag) }
    }

    fn find_first(&self, from: usize, tag: Option<u64>) -> Option<Announcement> {
        let arrivals = &self.by_sender[from];
        let index = match tag {
            Some(tag) => self.by_tag.first((from, tag)).and_then(|it| arrivals.index_of(it)),
            None => Some(0),
        };
        let queued = index.and_then(|index| arrivals.entries.get(index)).map(|it| it.message);
        let returned = self.returned.range((from, tag, 0)..=(from, tag, u64::MAX)).next();
        queued.into_iter().chain(returned.map(|it| *it.1)).min_by_key(|it| it.arrival)
    }

    /// Removes a message that `first` has found.
    pub fn remove(&mut self, from: usize, message: Announcement) {
        if let [None, None] = keys(from, message).map(|key| self.returned.remove(&key)) {
            self.by_tag.pop((from, message.tag));
            self.by_sender[from].remove(message.arrival);
        }
    }

    pub fn len(&self) -> usize {
        let queued = self.by_sender.iter().map(|it| it.entries.len() - it.gaps);
        queued.sum::<usize>() + self.returned.len() / 2
    }

    pub fn all_from(&self, from: usize) -> impl Iterator<Item = Announcement> {
        let returned = self.returned.range((from, None, 0)..=(from, None, u64::MAX));
        let queued = self.by_sender[from].entries.iter().filter(|entry| !entry.is_gap);
        returned.map(|it| *it.1).chain(queued.map(|entry| entry.message))
    }
}

fn keys(from: usize, message: Announcement) -> [(usize, Option<u64>, u64); 2] {
    [Some(message.tag), None].map(|tag| (from, tag, message.arrival))
}

impl Arrivals {
    fn index_of(&self, arrival: u64) -> Option<usize> {
        self.entries.binary_search_by_key(&arrival, |entry| entry.message.arrival).ok()
    }

    /// The first entry is never left as a gap, and at most half of them are gaps.
    fn remove(&mut self, arrival: u64) {
        let Some(index) = self.index_of(arrival) else { return };
        self.entries[index].is_gap = true;
        self.gaps += 1;
        while self.entries.front().is_some_and(|entry| entry.is_gap) {
            self.entries.pop_front();
            self.gaps -= 1;
        }
        if 2 * self.gaps > self.entries.len() {
            self.entries.retain(|entry| !entry.is_gap);
            self.gaps = 0;
        }
    }
}
