//! The last calls of one channel. It takes no lock: a call has one writer at a time, and a reader
//! passes over a place that changes while it looks.

use allfold_proto::call::Signature;

use super::format::{Call, State, Timing};
use super::subject::Subject;
use crate::sync::{AtomicU64, Ordering, fence};
use crate::transport::Channel;

/// These share a word with the subject's first.
const STATE_SHIFT: u32 = Signature::KIND_BITS;
const IS_TIMED: u64 = 1 << 63;
const STATES: [State; 3] = [State::Running, State::Done, State::Failed];

/// One cache line.
#[derive(Default)]
#[repr(align(64))]
struct Place {
    /// Zero while it is empty, or being written.
    number: AtomicU64,
    words: [AtomicU64; 3],
    start_ns: AtomicU64,
    timing: [AtomicU64; 3],
}

pub(super) struct Ring(Box<[Place]>);

impl Ring {
    pub fn new(calls: usize) -> Self {
        Self((0..calls.next_power_of_two()).map(|_| Place::default()).collect())
    }

    /// Replaces what it had about this call, or about an older one.
    #[inline(always)]
    pub fn write(&self, subject: Subject, state: State, start_ns: u64, timing: Option<Timing>) {
        let place = &self.0[subject.number as usize & (self.0.len() - 1)];
        let store = |places: &[AtomicU64; 3], words: [u64; 3]| {
            for (place, word) in places.iter().zip(words) {
                place.store(word, Ordering::Relaxed);
            }
        };
        let [kind, second, third] = subject.words;
        let flags = (state as u64) << STATE_SHIFT | timing.map_or(0, |_| IS_TIMED);
        place.number.store(0, Ordering::Relaxed);
        fence(Ordering::Release);
        store(&place.words, [kind | flags, second, third]);
        place.start_ns.store(start_ns, Ordering::Relaxed);
        if let Some(Timing { end_ns, waited_ns, waited_for }) = timing {
            store(&place.timing, [end_ns, waited_ns, waited_for.map_or(0, |it| it as u64 + 1)]);
        }
        place.number.store(subject.number, Ordering::Release);
    }

    /// When the latest call that succeeded began.
    pub fn last_success_ns(&self) -> Option<u64> {
        let is_done = |(_, words, ..): &Contents| state_in(words[0]) == State::Done;
        self.0
            .iter()
            .filter_map(Place::copy)
            .filter(is_done)
            .map(|(_, _, start_ns, _)| start_ns)
            .max()
    }

    /// Oldest first.
    pub fn read(&self, channel: Channel, now_ns: u64) -> Vec<Call> {
        // Copied first and spelt out later, since a busy group goes round in microseconds.
        let mut copies: Vec<_> = self.0.iter().filter_map(Place::copy).collect();
        copies.sort_unstable();
        let spell_out = |(number, mut words, start_ns, [end_ns, waited_ns, peer]): Contents| {
            let flags = words[0];
            words[0] &= (1 << STATE_SHIFT) - 1;
            let state = state_in(flags);
            let timing = (flags & IS_TIMED != 0).then(|| Timing {
                end_ns: if state == State::Running { now_ns } else { end_ns }.max(start_ns),
                waited_ns,
                waited_for: (peer as usize).checked_sub(1),
            });
            Subject { channel, number, words }.spell_out(state, start_ns, timing)
        };
        copies.into_iter().map(spell_out).collect()
    }
}

fn state_in(first_word: u64) -> State {
    STATES[usize::from((first_word >> STATE_SHIFT) as u8)]
}

type Contents = (u64, [u64; 3], u64, [u64; 3]);

impl Place {
    /// A call is written again as it goes on, under the same number. So two looks have to agree.
    fn copy(&self) -> Option<Contents> {
        let load = |word: &AtomicU64| word.load(Ordering::Relaxed);
        let look = || {
            let number = self.number.load(Ordering::Acquire);
            let (words, timing) =
                (self.words.each_ref().map(load), self.timing.each_ref().map(load));
            let contents = (number, words, load(&self.start_ns), timing);
            fence(Ordering::Acquire);
            (number != 0 && load(&self.number) == number).then_some(contents)
        };
        look().filter(|&first| look() == Some(first))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use allfold_kernels::DType;

    #[test]
    fn a_reader_never_sees_parts_of_two_calls() {
        let ring = Ring::new(4);
        let write = |number: u64| {
            let subject = Subject::transfer(number, true, (None, 0), (DType::U8, number as usize));
            ring.write(subject, State::Done, number, None);
        };
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (1..=2_000_000).for_each(write));
            while !writer.is_finished() {
                for call in ring.read(Channel::Transfers, 0) {
                    assert_eq!((call.bytes, call.start_ns), (Some(call.number), call.number));
                }
            }
        });
        let kept = ring.read(Channel::Transfers, 0).into_iter().map(|call| call.number);
        assert!(kept.eq(1_999_997..=2_000_000));
    }
}
