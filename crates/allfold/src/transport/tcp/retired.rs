//! Remembers the groups that have ended here, so that their late frames can be discarded.
//!
//! A frame for an unknown group has to be kept, since that group may be about to form. So ended
//! groups are remembered for as long as a frame can be on its way, and no longer.

use std::collections::HashSet;
use std::time::Duration;

use super::channel::ChannelId;

/// Long enough for an idle connection to be read, however short the heartbeat timeout is.
const SHORTEST_GENERATION: Duration = Duration::from_secs(2);

pub(super) struct RetiredGroups {
    /// The current generation, and the one before.
    generations: [HashSet<ChannelId>; 2],
    age: Duration,
    lifetime: Duration,
}

impl RetiredGroups {
    /// A connection that holds a frame up for longer than `silence_limit` has failed.
    pub fn new(silence_limit: Duration) -> Self {
        let lifetime = silence_limit.max(SHORTEST_GENERATION);
        Self { generations: Default::default(), age: Duration::ZERO, lifetime }
    }

    pub fn insert(&mut self, id: ChannelId) {
        self.generations[0].insert(id.group());
    }

    pub fn contains(&self, id: ChannelId) -> bool {
        self.generations.iter().any(|groups| groups.contains(&id.group()))
    }

    /// Call this only just after every connection has dropped the channels of these groups.
    pub fn age_by(&mut self, awake: Duration) {
        self.age += awake;
        if self.age >= self.lifetime {
            self.generations = [HashSet::new(), std::mem::take(&mut self.generations[0])];
            self.age = Duration::ZERO;
        }
    }
}
