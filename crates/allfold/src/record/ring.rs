//! A ring buffer of the latest calls of one traffic class. It takes no lock: a call has one writer
//! at a time, and a reader skips an entry that changes while it is being read.

use allfold_proto::call::Signature;

use super::format::{Call, State, Timing};
use super::subject::Subject;
use crate::sync::{AtomicU64, Ordering, fence};
use crate::transport::TrafficClass;

/// The state and the `IS_TIMED` flag are stored in the high bits of the subject's first word.
const STATE_SHIFT: u32 = Signature::KIND_BITS;
const IS_TIMED: u64 = 1 << 63;
const STATES: [State; 3] = [State::Running, State::Done, State::Failed];

/// One call, in one cache line.
#[derive(Default)]
#[repr(align(64))]
struct Entry {
    /// Zero while it is empty, or being written.
    number: AtomicU64,
    words: [AtomicU64; 3],
    start_ns: AtomicU64,
    timing: [AtomicU64; 3],
}

pub(super) struct CallRing(Box<[Entry]>);

impl CallRing {
    pub fn new(calls: usize) -> Self {
        Self((0..calls.next_power_of_two()).map(|_| Entry::default()).collect())
    }

    /// Overwrites the entry of this call, or of an older one.
    #[inline(always)]
    pub fn write(&self, subject: Subject, state: State, start_ns: u64, timing: Option<Timing>) {
        let entry = &self.0[subject.number as usize & (self.0.len() - 1)];
        let store = |fields: &[AtomicU64; 3], words: [u64; 3]| {
            for (entry, word) in fields.iter().zip(words) {
                entry.store(word, Ordering::Relaxed);
            }
        };
        let [kind, second, third] = subject.words;
        let flags = (state as u64) << STATE_SHIFT | timing.map_or(0, |_| IS_TIMED);
        entry.number.store(0, Ordering::Relaxed);
        fence(Ordering::Release);
        store(&entry.words, [kind | flags, second, third]);
        entry.start_ns.store(start_ns, Ordering::Relaxed);
        if let Some(Timing { end_ns, waited_ns, waited_for }) = timing {
            store(&entry.timing, [end_ns, waited_ns, waited_for.map_or(0, |it| it as u64 + 1)]);
        }
        entry.number.store(subject.number, Ordering::Release);
    }

    /// When a call began, how long it has waited, and for whom. `None` once it has been overwritten.
    pub fn times_of(&self, number: u64) -> Option<(u64, u64, Option<usize>)> {
        let contents = self.0[number as usize & (self.0.len() - 1)].copy();
        let (_, words, start_ns, [_, waited_ns, peer]) = contents.filter(|it| it.0 == number)?;
        Some(match words[0] & IS_TIMED {
            0 => (start_ns, 0, None),
            _ => (start_ns, waited_ns, (peer as usize).checked_sub(1)),
        })
    }

    /// When the latest call that succeeded began.
    pub fn last_success_ns(&self) -> Option<u64> {
        let calls = self.0.iter().filter_map(Entry::copy);
        calls.filter(|(_, words, ..)| state_in(words[0]) == State::Done).map(|call| call.2).max()
    }

    /// Oldest first.
    pub fn read(&self, class: TrafficClass, now_ns: u64) -> Vec<Call> {
        // Copy first and decode later, since a busy group overwrites the ring in microseconds.
        let mut copies: Vec<_> = self.0.iter().filter_map(Entry::copy).collect();
        copies.sort_unstable();
        let decode = |(number, mut words, start_ns, [end_ns, waited_ns, peer]): Contents| {
            let flags = words[0];
            words[0] &= (1 << STATE_SHIFT) - 1;
            let state = state_in(flags);
            let timing = (flags & IS_TIMED != 0).then(|| Timing {
                end_ns: if state == State::Running { now_ns } else { end_ns }.max(start_ns),
                waited_ns,
                waited_for: (peer as usize).checked_sub(1),
            });
            Subject { class, number, words }.decode(state, start_ns, timing)
        };
        copies.into_iter().map(decode).collect()
    }
}

fn state_in(first_word: u64) -> State {
    STATES[usize::from((first_word >> STATE_SHIFT) as u8)]
}

type Contents = (u64, [u64; 3], u64, [u64; 3]);

impl Entry {
    /// A call's entry is rewritten under the same number as the call goes on. So the number cannot
    /// show every change, and two reads have to agree.
    fn copy(&self) -> Option<Contents> {
        let load = |word: &AtomicU64| word.load(Ordering::Relaxed);
        let read_once = || {
            let number = self.number.load(Ordering::Acquire);
            let (words, timing) =
                (self.words.each_ref().map(load), self.timing.each_ref().map(load));
            let contents = (number, words, load(&self.start_ns), timing);
            fence(Ordering::Acquire);
            (number != 0 && load(&self.number) == number).then_some(contents)
        };
        read_once().filter(|&first| read_once() == Some(first))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use allfold_kernels::DType;

    #[test]
    fn a_reader_never_sees_parts_of_two_calls() {
        let ring = CallRing::new(4);
        let write = |number: u64| {
            let subject =
                Subject::transfer(number, true, (None, None), Some((DType::U8, number as usize)));
            ring.write(subject, State::Done, number, None);
        };
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (1..=2_000_000).for_each(write));
            while !writer.is_finished() {
                for call in ring.read(TrafficClass::Transfers, 0) {
                    assert_eq!((call.bytes, call.start_ns), (Some(call.number), call.number));
                }
            }
        });
        let kept = ring.read(TrafficClass::Transfers, 0).into_iter().map(|call| call.number);
        assert!(kept.eq(1_999_997..=2_000_000));
    }
}
