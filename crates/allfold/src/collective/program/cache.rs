//! Keeps the programs of recent short calls. Writing one is a large part of such a call's own work,
//! and a job tends to repeat a few calls in a cycle.

use allfold_proto::program::{Program, ReuseKey, Schedule};

const ENTRIES: usize = 8;

/// A call's key, and the number of one of its slices. `None` for a program that is used only once.
pub(super) type Key = Option<(ReuseKey, usize)>;

#[derive(Default)]
pub(super) struct ProgramCache {
    entries: [(Key, Program); ENTRIES],
    /// The entry to replace next. They are replaced in turn.
    victim: usize,
}

impl ProgramCache {
    /// Replaces `program`, whose key is `held`, with that of a slice. The old one stays in the cache.
    pub fn load(
        &mut self,
        (held, program): (&mut Key, &mut Program),
        schedule: &mut Schedule,
        slice: usize,
    ) {
        let key = schedule.reuse_key().map(|key| (key, slice));
        let is_wanted = |other: Key| key.is_some() && other == key;
        if !is_wanted(*held) {
            let found = self.entries.iter().position(|entry| is_wanted(entry.0));
            if let Some(index) = found.or_else(|| held.map(|_| self.next_victim())) {
                let entry = &mut self.entries[index];
                std::mem::swap(held, &mut entry.0);
                std::mem::swap(program, &mut entry.1);
            }
        }
        if is_wanted(*held) {
            program.messages.iter_mut().flatten().for_each(|it| it.is_complete = false);
        } else {
            schedule.write(slice, program);
            *held = key;
        }
    }

    fn next_victim(&mut self) -> usize {
        self.victim = (self.victim + 1) % ENTRIES;
        self.victim
    }
}
