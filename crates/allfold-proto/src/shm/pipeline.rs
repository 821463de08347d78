//! Decides which stage of which slice a rank can run next. The stages of a slice are:
//!
//! - *Publish*: copy the pieces that others need into a slot.
//! - *Serve*: read the pieces that are meant for this rank, and copy or fold them. The result of a
//!   sharded fold goes straight back over the pieces that it was read from.
//! - *Collect*: copy those results out of the slot. While slices remain, the same pass publishes
//!   the slot's next slice, which is a *refill*.
//!
//! Each rank counts the slices that it has published and served. Nothing else is signalled.

use super::tuning::DEPTH;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SliceStage {
    Publish,
    Serve,
    Collect,
    Refill,
}

impl SliceStage {
    pub fn name(self) -> &'static str {
        ["publish", "serve", "collect", "refill"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Run(SliceStage, usize),
    Wait,
    Done,
}

/// The other ranks' counts of slices that they have published and served.
pub trait Peers {
    /// Whether all peers that use slots have published this many slices.
    fn have_published(&mut self, slices: usize) -> bool;
    fn have_served(&mut self, slices: usize) -> bool;
}

/// One rank's progress through the slices of a call.
#[derive(Clone, Copy, Default)]
pub struct Pipeline {
    slices: usize,
    published: usize,
    served: usize,
    collected: usize,
    collects: bool,
    awaits_peers: bool,
}

impl Pipeline {
    /// Set `awaits_peers` if peers read this rank's own buffer: the call then ends only once they
    /// have served all slices.
    pub fn new(slices: usize, publishes: bool, collects: bool, awaits_peers: bool) -> Self {
        Self {
            slices,
            published: if publishes { 0 } else { slices },
            served: 0,
            collected: if collects { 0 } else { slices },
            collects,
            awaits_peers,
        }
    }

    /// What to do next. The caller runs the returned stage, and then raises its shared count.
    #[inline]
    pub fn next(&mut self, peers: &mut impl Peers) -> Next {
        let take = |stage, count: &mut usize| {
            *count += 1;
            Next::Run(stage, *count - 1)
        };
        // Serving waits for our own publishing too, since in place it overwrites the input.
        if self.served < self.published && peers.have_published(self.served + 1) {
            return take(SliceStage::Serve, &mut self.served);
        }
        if self.published < self.slices && self.has_free_slot(peers) {
            return take(SliceStage::Publish, &mut self.published);
        }
        if self.collected < self.served && peers.have_served(self.collected + 1) {
            if self.published == self.slices {
                return take(SliceStage::Collect, &mut self.collected);
            }
            self.published += 1;
            return take(SliceStage::Refill, &mut self.collected);
        }
        let is_through = self.served == self.slices && self.collected == self.slices;
        match is_through && (!self.awaits_peers || peers.have_served(self.slices)) {
            true => Next::Done,
            false => Next::Wait,
        }
    }

    fn has_free_slot(&self, peers: &mut impl Peers) -> bool {
        match self.published.checked_sub(DEPTH) {
            None => true,
            Some(_) if self.collects => false,
            Some(occupant) => peers.have_served(occupant + 1),
        }
    }
}
