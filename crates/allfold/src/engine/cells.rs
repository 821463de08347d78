//! What the ranks have posted about one collective, as the plan wants to see it.

use super::route::{Route, Window};
use super::team::Team;
use crate::plan::{Peers, Posted, Side, Signature};
use crate::sync::Ordering;

/// The cells of one call.
pub(crate) struct Cells<'a>(pub &'a Team, pub u64);

impl Posted for Cells<'_> {
    #[inline]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[inline]
    fn signature(&self, rank: usize) -> Option<Signature> {
        Route::signature_in(self.0.mailboxes[rank].cell(self.1))
    }

    fn table(&self, rank: usize, side: Side, peer: usize) -> u64 {
        let cell = self.0.mailboxes[rank].cell(self.1);
        cell.table(side as usize * self.size() + peer).load(Ordering::Relaxed)
    }
}

/// The other ranks' counts, read from their mailboxes only when the last look is not enough.
pub(crate) struct Counts<'a> {
    pub team: &'a Team,
    pub windows: &'a [Window],
    pub base: u64,
    pub seen: &'a mut [u64; 2],
}

impl Peers for Counts<'_> {
    #[inline]
    fn have_published(&mut self, slices: usize) -> bool {
        let goal = self.base + slices as u64;
        if self.seen[0] < goal {
            let publishers =
                self.team.others().filter(|&rank| self.windows[rank].route.uses_slots());
            let counts = publishers.map(|rank| self.team.mailboxes[rank].published().get());
            self.seen[0] = counts.min().unwrap_or(u64::MAX);
        }
        self.seen[0] >= goal
    }

    #[inline]
    fn have_served(&mut self, slices: usize) -> bool {
        let goal = self.base + slices as u64;
        if self.seen[1] < goal {
            let counts = self.team.others().map(|rank| self.team.mailboxes[rank].served().get());
            self.seen[1] = counts.min().unwrap_or(u64::MAX);
        }
        self.seen[1] >= goal
    }
}
