//! Which end may write on which strand.
//!
//! When a process ends, Linux goes on sending what it had written. But if the socket has unread
//! input, or gets more, Linux resets the connection and drops all that has not been acknowledged.
//! So strands are half-duplex: only one end may write on a strand, at first the end that dialled it.
//!
//! TCP acknowledges one-way traffic in packets of their own, which costs a small call a system
//! call's worth of time. So a frame can *hand over* its strand, and the other end's next use of it
//! carries the acknowledgement. That end has by then read all that came on the strand, so a reset
//! loses nothing. An end never hands over its last strand, and so never waits for one.

use super::State;

/// Each end numbers the strands that it has dialled 0, 2, 4 and so on, and the others 1, 3, 5.
pub(super) const FIRST_OUT: usize = 0;
pub(super) const FIRST_IN: usize = 1;

/// TCP acknowledges longer frames at once, whichever way the next one goes.
pub(super) const HANDOVER_BYTES: usize = 128 << 10;

/// After this many frames each way, a wire asks for the second strand that a handover needs.
const BUSY_FRAMES: u64 = 32;

/// This end's number for a strand that the other end has named.
pub(super) fn renumber(index: usize) -> usize {
    index ^ 1
}

pub(super) fn is_dialled_here(index: usize) -> bool {
    index % 2 == FIRST_OUT
}

/// What the choice of the next strand depends on.
#[derive(Default)]
pub(super) struct Traffic {
    /// Written, and read.
    frames: [u64; 2],
    /// How many more strands this end has handed over than it has been handed.
    handovers: i64,
}

impl State {
    /// The strands on which this end may write, but for the current one.
    fn spare_strands(&self) -> impl Iterator<Item = usize> + Clone {
        let is_spare = |&index: &usize| {
            index != self.writing && self.strands[index].as_ref().is_some_and(|it| it.may_write)
        };
        (0..self.strands.len()).filter(is_spare)
    }

    /// For the frame that is about to be written: the strand of the next one, and whether this one
    /// hands its strand over. Long frames take all strands in turn.
    pub(super) fn choose_next(&self, is_long: bool, invites_reply: bool) -> (usize, bool) {
        let mut spare = self.spare_strands();
        let Some(lowest) = spare.clone().next() else { return (self.writing, false) };
        // Traffic that goes one way must not leave its sender with a single strand.
        let hands_over = self.traffic.handovers < i64::from(invites_reply);
        let next = match (is_long, hands_over) {
            (true, _) => spare.find(|&index| index > self.writing).unwrap_or(lowest),
            (false, true) => lowest,
            (false, false) => self.writing,
        };
        (next, hands_over)
    }

    pub(super) fn note_written(&mut self, next: usize, hands_over: bool) {
        if let Some(strand) = self.strands[self.writing].as_mut().filter(|_| hands_over) {
            strand.may_write = false;
            self.traffic.handovers += 1;
        }
        self.writing = next;
        self.traffic.frames[0] += 1;
        if self.traffic.frames.iter().all(|&frames| frames >= BUSY_FRAMES) {
            self.wanted = self.wanted.max(2);
        }
    }

    /// Once the last byte of a frame has left the socket.
    pub(super) fn note_read(&mut self, next: usize, is_handed_over: bool) {
        if let Some(strand) = self.strand_in().filter(|_| is_handed_over) {
            strand.may_write = true;
            self.traffic.handovers -= 1;
        }
        self.reading = next;
        self.traffic.frames[1] += 1;
    }
}
