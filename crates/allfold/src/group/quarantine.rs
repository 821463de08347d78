//! Memory that a failed call had lent to the ranks of its host or to its GPU, and when they
//! are done with it.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_proto::membership::Departure;

use super::GroupState;
use crate::device;
use crate::device::Event;
use crate::sync::Ordering;
use crate::transport::Channel;

/// How long a failed call waits for its own GPU. What it has queued there needs no other rank, so
/// only a GPU that is stuck takes so long.
const DEVICE_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Quarantined {
    channel: Channel,
    not_before: Instant,
    _memory: Box<dyn Any + Send>,
}

impl GroupState {
    /// Promises the peers that this channel will never touch their memory again. Not while the
    /// GPU may: the watch thread then does it later.
    pub fn stop(&self, channel: Channel) {
        let flag = self.mailbox().stopped(channel);
        if flag.get() == 0 && !self.has_stragglers() {
            flag.raise(1);
            self.ring_all(channel);
        }
    }

    /// For a rank on this host.
    pub fn has_stopped(&self, rank: usize, channel: Channel) -> bool {
        self.mailboxes[self.map.local_rank_of(rank)].stopped(channel).get() != 0
            || self.departure(rank).is_some_and(Departure::has_left)
            || self.peers[rank].is_dead.load(Ordering::Acquire)
    }

    pub fn have_all_stopped(&self, channel: Channel) -> bool {
        let local_peers = self.map.local_peers_of(self.rank);
        local_peers.iter().all(|&rank| rank == self.rank || self.has_stopped(rank, channel))
    }

    /// For a call that has failed, with the events after its device work. `None` while it should
    /// wait for them. Then whether they were reached; if not, it has to detain its memory.
    pub fn outwait_device(
        &self,
        mut events: Vec<Event>,
        since: &mut Option<Instant>,
    ) -> Option<bool> {
        events.retain(Event::is_pending);
        if events.is_empty() {
            return Some(true);
        }
        if since.get_or_insert_with(Instant::now).elapsed() < DEVICE_PATIENCE {
            return None;
        }
        device::release_after(events, Arc::clone(&self.error_state.stragglers));
        Some(false)
    }

    pub fn has_stragglers(&self) -> bool {
        Arc::strong_count(&self.error_state.stragglers) > 1
    }

    /// Keeps `memory` until neither a peer nor the GPU can touch it.
    pub fn quarantine(&self, channel: Channel, memory: impl Any + Send) {
        self.quarantine_for(Duration::ZERO, channel, memory);
    }

    /// The same, and for at least this long.
    pub fn quarantine_for(&self, least: Duration, channel: Channel, memory: impl Any + Send) {
        let not_before = Instant::now() + least;
        self.error_state.quarantined.lock().push(Quarantined {
            channel,
            not_before,
            _memory: Box::new(memory),
        });
        self.release_quarantined();
    }

    /// Returns whether nothing is left.
    pub fn release_quarantined(&self) -> bool {
        let mut quarantined = self.error_state.quarantined.lock();
        quarantined.retain(|&Quarantined { channel, not_before, .. }| {
            Instant::now() < not_before || self.has_stragglers() || !self.have_all_stopped(channel)
        });
        quarantined.is_empty()
    }
}
