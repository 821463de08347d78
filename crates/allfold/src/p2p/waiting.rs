//! Looks at the messages that are waiting for a receive: for a probe that does not block, and for
//! the error of a call that is stuck.
//!
//! A blocking probe needs nothing here. It is a transfer in the table, which ends once it is matched.

use super::envelope::{Envelope, absent_for, has_finished};
use super::status::Status;
use super::table::TransferTable;
use crate::error::Result;
use crate::group::{Awaited, GroupState};

/// The most waiting messages that an error lists.
const MOST_LISTED: usize = 8;

/// For that list, a peer is read until it has no more messages, or this many times.
const MOST_READS: usize = 1024;

impl TransferTable {
    /// Reads what has arrived, and returns the message that a probe finds in it.
    ///
    /// A loop that polls must not outlive the sender, so this fails as a receive would if that has
    /// died. It is no fault if the sender has finished: the program may only be checking.
    pub fn try_probe(&mut self, group: &GroupState, probe: Envelope) -> Result<Option<Status>> {
        // Read first: what the rank delivered before its end is then still found.
        let absent =
            group.has_absent_member().then(|| absent_for(group, probe.peer, Awaited::Transfer));
        let lost = absent.flatten().filter(|&rank| !has_finished(group, rank));
        // A pass reads only from the peers that some receive waits for.
        *self.receives_from(probe.peer) += 1;
        let (found, is_held) = loop {
            let arrivals = self.arrivals;
            let has_moved = self.pass(group);
            let is_held = self.held.holds_back(probe, u64::MAX);
            let found = if is_held { None } else { self.matching.find_message(probe) };
            let may_have_more = self.arrivals > arrivals || has_moved && lost.is_some();
            if found.is_some() || !may_have_more {
                break (found, is_held);
            }
        };
        *self.receives_from(probe.peer) -= 1;
        if let Some((from, message)) = found {
            return Ok(Some(Status::of(from, message)));
        }
        lost.filter(|_| !is_held).inspect(|&rank| group.declare_absent(rank));
        if group.is_over() { Err(group.error(&probe.label(group))) } else { Ok(None) }
    }

    fn receives_from(&mut self, peer: Option<usize>) -> &mut usize {
        match peer {
            Some(rank) => &mut self.peers[rank].running,
            None => &mut self.matching.any_source_receives,
        }
    }

    /// Gives up the message that a matched probe has set aside, unless it has been received. It goes
    /// back to its place among the waiting ones, or to a receive that has been posted since.
    pub fn return_message(&mut self, group: &GroupState, status: Status) {
        if let Some(message) = self.matching.unclaim(status.source, status.arrival) {
            self.returned.push((status.source, message));
            self.pass(group);
        }
    }

    /// Lists the waiting messages for an error, as a line of its own. Empty if there are none.
    ///
    /// The watch thread calls this, so it moves no transfer, which could call the CUDA driver.
    pub fn describe_waiting(&mut self, group: &GroupState) -> String {
        for rank in 0..self.peers.len() {
            if !group.is_over() && !self.involves(rank) {
                (0..MOST_READS).all(|_| self.read_uninvolved(group, rank));
            }
        }
        let unexpected = &self.matching.unexpected;
        let all_from = |rank| unexpected.all_from(rank).map(move |it| Status::of(rank, it));
        let listed = (0..self.peers.len()).flat_map(all_from).take(MOST_LISTED);
        let mut lines: Vec<_> = listed.map(|status| format!("\n    {status}")).collect();
        match unexpected.len() {
            0 => return String::new(),
            1..=MOST_LISTED => {}
            count => lines.push(format!("\n    and {} more", count - MOST_LISTED)),
        }
        format!(
            "\n  these messages to rank {} are waiting for a receive:{}",
            group.rank,
            lines.concat()
        )
    }
}
