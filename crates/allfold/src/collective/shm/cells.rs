//! Reads the signatures and progress counters in the ranks' mailboxes, and presents them through
//! the traits that `allfold_proto` plans with.

use allfold_proto::call::{Posted, Side, Signature, Summarised, Summary};
use allfold_proto::shm::Peers;

use super::route::{Route, Window};
use crate::group::GroupState;
use crate::sync::Ordering;

/// The indices of the words among a cell's details that hold a [`Summary`].
const SUMMARY: [usize; 2] = [0, 1];

/// What the ranks of a group have posted for the collective with this number.
pub(crate) struct PostedCalls<'a>(pub &'a GroupState, pub u64);

impl Posted for PostedCalls<'_> {
    #[inline]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[inline]
    fn signature(&self, rank: usize) -> Option<Signature> {
        Route::signature_in(self.0.mailboxes[rank].cell(self.1))
    }

    fn table(&self, rank: usize, side: Side, peer: usize) -> u64 {
        let entry = side as usize * self.size() + peer;
        self.total_before(rank, entry + 1).wrapping_sub(self.total_before(rank, entry))
    }
}

impl Summarised for PostedCalls<'_> {
    fn summary(&self, rank: usize) -> Summary {
        let details = self.0.mailboxes[rank].cell(self.1).details();
        let [longest, balance] = SUMMARY.map(|index| details[index].load(Ordering::Relaxed));
        Summary { longest, balance }
    }

    fn input_before(&self, rank: usize, peer: usize) -> u64 {
        self.total_before(rank, peer)
    }
}

impl PostedCalls<'_> {
    /// Posts the lengths of this rank's blocks, for a call whose blocks are uneven. The table holds
    /// running totals, so that a reader finds its block's offset and length in one cache line.
    pub fn post_table(&self, call: Signature, lengths: impl Iterator<Item = u64>) {
        let (&Self(group, seq), mut total) = (self, 0u64);
        let cell = group.mailbox().cell(seq);
        for (entry, bytes) in lengths.enumerate() {
            total = total.wrapping_add(bytes);
            cell.table(entry).store(total, Ordering::Relaxed);
        }
        let block = |side, peer| self.table(group.rank, side, peer);
        let Summary { longest, balance } = Summary::of(call, group.rank, group.size(), block);
        for (index, word) in SUMMARY.into_iter().zip([longest, balance]) {
            cell.details()[index].store(word, Ordering::Relaxed);
        }
    }

    fn total_before(&self, rank: usize, entry: usize) -> u64 {
        let cell = self.0.mailboxes[rank].cell(self.1);
        entry.checked_sub(1).map_or(0, |last| cell.table(last).load(Ordering::Relaxed))
    }
}

/// How many slices the other ranks have published and served. The counts are cached in `seen`, and
/// the mailboxes are read again only when a cached count is too low.
pub(crate) struct PeerProgress<'a> {
    pub group: &'a GroupState,
    pub windows: &'a [Window],
    pub base: u64,
    pub seen: &'a mut [u64; 2],
}

impl Peers for PeerProgress<'_> {
    #[inline]
    fn have_published(&mut self, slices: usize) -> bool {
        let goal = self.base + slices as u64;
        if self.seen[0] < goal {
            let publishers =
                self.group.others().filter(|&rank| self.windows[rank].route.uses_slots());
            let counts = publishers.map(|rank| self.group.mailboxes[rank].published().get());
            self.seen[0] = counts.min().unwrap_or(u64::MAX);
        }
        self.seen[0] >= goal
    }

    #[inline]
    fn have_served(&mut self, slices: usize) -> bool {
        let goal = self.base + slices as u64;
        if self.seen[1] < goal {
            let counts = self.group.others().map(|rank| self.group.mailboxes[rank].served().get());
            self.seen[1] = counts.min().unwrap_or(u64::MAX);
        }
        self.seen[1] >= goal
    }
}
