//! Decides which end may write on which socket of a data connection.
//!
//! When a process ends, Linux goes on sending what it had written. But if the socket has unread
//! input, or gets more, Linux resets it and drops all that has not been acknowledged. So the
//! sockets are half-duplex: only one end may write on a socket, at first the end that dialled it.
//!
//! TCP acknowledges one-way traffic in packets of their own, which costs a small call a system
//! call's worth of time. So a frame can *hand over* its socket, and the other end's next write on
//! it carries the acknowledgement. That end has by then read all that came on the socket, so a
//! reset loses nothing. An end never hands over its last socket, and so never waits for one.

use super::state::State;

/// Each end numbers the sockets that it has dialled 0, 2, 4 and so on, and the others 1, 3, 5.
pub(super) const FIRST_OUT: usize = 0;
pub(super) const FIRST_IN: usize = 1;

/// TCP acknowledges longer frames at once, whichever way the next one goes.
pub(super) const HANDOVER_BYTES: usize = 128 << 10;

/// After this many frames each way, an end asks for the second socket that a handover needs.
const BUSY_FRAMES: u64 = 32;

/// Converts the other end's index for a socket to this end's.
pub(super) fn renumber(index: usize) -> usize {
    index ^ 1
}

pub(super) fn is_dialled_here(index: usize) -> bool {
    index % 2 == FIRST_OUT
}

impl State {
    /// The sockets on which this end may write, except the current one.
    fn spare_sockets(&self) -> impl Iterator<Item = usize> + Clone {
        let is_spare = |&index: &usize| {
            index != self.writing && self.sockets[index].as_ref().is_some_and(|it| it.may_write)
        };
        (0..self.sockets.len()).filter(is_spare)
    }

    /// For the frame that is about to be written, returns the socket of the next frame, and whether
    /// this frame hands its own socket over. Long frames use all sockets in turn.
    pub(super) fn choose_next(&self, is_long: bool, invites_reply: bool) -> (usize, bool) {
        let mut spare = self.spare_sockets();
        let Some(lowest) = spare.clone().next() else { return (self.writing, false) };
        // Traffic that goes one way must not leave its sender with a single socket.
        let hands_over = self.traffic.handovers < i64::from(invites_reply);
        let next = match (is_long, hands_over) {
            (true, _) => spare.find(|&index| index > self.writing).unwrap_or(lowest),
            (false, true) => lowest,
            (false, false) => self.writing,
        };
        (next, hands_over)
    }

    pub(super) fn note_written(&mut self, next: usize, hands_over: bool) {
        if let Some(socket) = self.sockets[self.writing].as_mut().filter(|_| hands_over) {
            socket.may_write = false;
            self.traffic.handovers += 1;
        }
        self.writing = next;
        self.traffic.frames[0] += 1;
        if self.traffic.frames.iter().all(|&frames| frames >= BUSY_FRAMES) {
            self.wanted = self.wanted.max(2);
        }
    }

    /// Call this once the last byte of a frame has been read from the socket.
    pub(super) fn note_read(&mut self, next: usize, is_handed_over: bool) {
        if let Some(socket) = self.socket_in().filter(|_| is_handed_over) {
            socket.may_write = true;
            self.traffic.handovers -= 1;
        }
        self.reading = next;
        self.traffic.frames[1] += 1;
    }
}
