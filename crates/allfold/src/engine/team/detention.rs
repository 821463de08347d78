//! Memory that a failed call had lent to the ranks of its host, and when they are done with it.

use std::any::Any;

use super::Team;
use crate::link::Channel;
use crate::member::Departure;
use crate::sync::Ordering;

impl Team {
    /// Promises the peers that this channel will never touch their memory again.
    pub fn stop(&self, channel: Channel) {
        let flag = self.mailbox().stopped(channel);
        if flag.get() == 0 {
            flag.raise(1);
            self.ring_all(channel);
        }
    }

    /// For a rank on this host.
    pub fn has_stopped(&self, rank: usize, channel: Channel) -> bool {
        self.mailboxes[self.map.seat_of(rank)].stopped(channel).get() != 0
            || self.departure(rank).is_some_and(Departure::has_left)
            || self.peers[rank].is_dead.load(Ordering::Acquire)
    }

    pub fn have_all_stopped(&self, channel: Channel) -> bool {
        let mates = self.map.mates_of(self.rank);
        mates.iter().all(|&rank| rank == self.rank || self.has_stopped(rank, channel))
    }

    /// Keeps `memory` until no peer can touch it.
    pub fn detain(&self, channel: Channel, memory: impl Any + Send) {
        self.fate.detained.lock().push((channel, Box::new(memory)));
        self.release_detained();
    }

    /// Returns whether nothing is left.
    pub fn release_detained(&self) -> bool {
        let mut detained = self.fate.detained.lock();
        detained.retain(|&(channel, _)| !self.have_all_stopped(channel));
        detained.is_empty()
    }
}
