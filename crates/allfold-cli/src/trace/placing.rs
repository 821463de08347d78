//! Gives a time to the calls that read no clock.
//!
//! Their record has only the last time that the clock was read, up to a tick before. But a
//! collective that did not wait was the last to be entered, so it ran just as the others' ended.

use std::collections::HashMap;

use allfold::observe::{Call, Group, Record, State};

/// For each group and collective, the earliest end that any rank has timed, in Unix nanoseconds.
#[derive(Default)]
pub struct Ends<'a>(HashMap<(&'a str, u64), u64>);

impl<'a> Ends<'a> {
    pub fn learn(&mut self, record: &Record, group: &'a Group) {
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
        let guess = |call: &Call| {
            let start = record.unix_ns(call.start_ns);
            let Some(timing) = call.timing else {
                let elsewhere = self.0.get(&(group.id.as_str(), call.number));
                previous = previous.max(start).max(elsewhere.copied().unwrap_or(0));
                return previous;
            };
            previous = record.unix_ns(timing.end_ns);
            start
        };
        let mut starts: Vec<_> = group.collectives.iter().map(guess).collect();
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
