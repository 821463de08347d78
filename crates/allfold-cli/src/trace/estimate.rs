//! Estimates the start of the calls that were not timed.
//!
//! A call that never waits does not read the clock, so its record has only the previous reading,
//! which may be up to a tick older. But if a collective did not wait, this rank was the last to
//! enter it. So it ran just when the same collective ended on the other ranks.

use std::collections::HashMap;

use allfold::observe::{Call, Group, Record, State};

/// For each group and collective, the earliest end that any rank has timed, in Unix nanoseconds.
#[derive(Default)]
pub struct EarliestEnds<'a>(HashMap<(&'a str, u64), u64>);

impl<'a> EarliestEnds<'a> {
    pub fn add(&mut self, record: &Record, group: &'a Group) {
        for call in group.collectives.iter().filter(|call| call.state == State::Done) {
            if let Some(timing) = call.timing {
                let end = record.unix_ns(timing.end_ns);
                let known = self.0.entry((&group.id, call.number)).or_insert(end);
                *known = end.min(*known);
            }
        }
    }

    /// The start of each of the group's collectives, in Unix nanoseconds.
    pub fn starts(&self, record: &Record, group: &Group) -> Vec<u64> {
        let mut previous = 0;
        let estimate = |call: &Call| {
            let start = record.unix_ns(call.start_ns);
            let Some(timing) = call.timing else {
                let elsewhere = self.0.get(&(group.id.as_str(), call.number));
                previous = previous.max(start).max(elsewhere.copied().unwrap_or(0));
                return previous;
            };
            previous = record.unix_ns(timing.end_ns);
            start
        };
        let mut starts: Vec<_> = group.collectives.iter().map(estimate).collect();
        // The others may have been slow to wake up, and this rank in its next call by then.
        let mut next = record.unix_ns(record.taken_ns);
        for (call, start) in group.collectives.iter().zip(&mut starts).rev() {
            if call.timing.is_none() {
                *start = next.min(*start);
            }
            next = *start;
        }
        starts
    }
}
