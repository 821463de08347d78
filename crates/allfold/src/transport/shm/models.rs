//! Loom models of the shared-memory protocols, which run the shipped code in every interleaving up
//! to a bound. A data race makes one of loom's cells panic, and a lost wake-up is a deadlock.

use std::sync::Arc;
use std::time::Duration;

use allfold_proto::shm::tuning::DEPTH;
use allfold_proto::shm::{Next, Peers, Pipeline, SliceStage};
use loom::cell::UnsafeCell;
use loom::thread;

use super::flag::{AnyArmed, Flag};
use super::ring::{Reader, Ring, Writer};
use crate::memory::{Span, StagingPool};
use crate::sync::{AtomicBool, Ordering};
use crate::sys::memory::Segment;
use crate::transport::framing::Frame;
use crate::transport::{Notifier, Sleeper};

#[derive(Default)]
struct Slot(UnsafeCell<usize>);

// SAFETY: loom checks every access.
unsafe impl Sync for Slot {}

impl Slot {
    fn get(&self) -> usize {
        // SAFETY: loom checks the access.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, to: usize) {
        // SAFETY: loom checks the access.
        self.0.with_mut(|value| unsafe { *value = to });
    }
}

/// Runs `body` on two threads, as rank 0 and rank 1.
fn on_two_ranks<S: Default + Send + Sync + 'static>(preemptions: usize, body: fn(&S, usize)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let shared = Arc::new(S::default());
        let theirs = Arc::clone(&shared);
        let other = thread::spawn(move || body(&theirs, 1));
        body(&shared, 0);
        other.join().unwrap();
    });
}

#[test]
fn a_raised_flag_shows_what_came_before_it() {
    on_two_ranks(8, |(flag, payload): &(Flag, Slot), rank| {
        if rank == 0 {
            payload.set(7);
            flag.raise(1);
        } else if flag.get() == 1 {
            assert_eq!(payload.get(), 7);
        }
    });
}

#[test]
fn a_sleeper_is_woken_though_another_rank_has_cleared_the_word_for_all() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let shared = Arc::new(<([Flag; 2], Notifier, AnyArmed)>::default());
        let raisers = [0, 1].map(|rank| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || {
                shared.0[rank].raise(1);
                if shared.2.take() {
                    Notifier::notify_all([(&shared.1, ())], |()| {
                        panic!("no progress thread listens")
                    });
                }
            })
        });
        let (flags, notifier, any_armed) = &*shared;
        loop {
            let ticket = any_armed.arm(notifier, Sleeper::Waiter);
            if flags.iter().all(|flag| flag.get() == 1) {
                break;
            }
            notifier.sleep(ticket, Duration::MAX);
        }
        raisers.into_iter().for_each(|raiser| raiser.join().unwrap());
    });
}

#[test]
fn a_sleeping_waiter_gets_every_notification() {
    on_two_ranks(8, |(flag, notifier): &(Flag, Notifier), rank| {
        for count in 1..=2 {
            if rank == 0 {
                flag.raise(count);
                Notifier::notify_all([(notifier, ())], |()| panic!("no progress thread listens"));
                continue;
            }
            while flag.get() < count {
                let ticket = notifier.arm(Sleeper::Waiter);
                if flag.get() < count {
                    notifier.sleep(ticket, Duration::MAX);
                }
            }
        }
    });
}

#[test]
fn the_progress_thread_sees_the_flag_or_is_woken() {
    loom::model(|| {
        let shared = Arc::new((Flag::default(), Notifier::default(), AtomicBool::new(false)));
        let theirs = Arc::clone(&shared);
        let notifying_thread = thread::spawn(move || {
            let (flag, notifier, is_woken) = &*theirs;
            flag.raise(1);
            Notifier::notify_all([(notifier, ())], |()| is_woken.store(true, Ordering::Relaxed));
        });
        let (flag, notifier, is_woken) = &*shared;
        notifier.arm(Sleeper::Progress);
        let has_seen = flag.get() == 1;
        notifying_thread.join().unwrap();
        assert!(has_seen || is_woken.load(Ordering::Relaxed));
    });
}

#[derive(Default)]
struct Rank {
    published: Flag,
    served: Flag,
    notifier: Notifier,
    slots: [Slot; DEPTH],
}

impl Peers for &Rank {
    fn have_published(&mut self, slices: usize) -> bool {
        self.published.get() >= slices as u64
    }

    fn have_served(&mut self, slices: usize) -> bool {
        self.served.get() >= slices as u64
    }
}

/// Sends one slice more than there are slots each way, so that a slot is used twice.
fn exchange(ranks: &[Rank; 2], rank: usize, writes_back: bool) {
    const SLICES: usize = DEPTH + 1;
    let piece = |rank: usize, slice: usize| 10 * slice + rank + 1;
    let (own, mut other) = (&ranks[rank], &ranks[1 - rank]);
    let mut pipeline = Pipeline::new(SLICES, true, writes_back, true);
    let (mut ticket, mut stages) = (None, 0);
    loop {
        let (stage, slice) = match pipeline.next(&mut other) {
            Next::Run(stage, slice) => (stage, slice),
            Next::Done => break,
            Next::Wait => {
                match ticket.take() {
                    Some(ticket) => own.notifier.sleep(ticket, Duration::MAX),
                    None => ticket = Some(own.notifier.arm(Sleeper::Waiter)),
                }
                continue;
            }
        };
        (ticket, stages) = (None, stages + 1);
        let (ours, theirs) = (&own.slots[slice % DEPTH], &other.slots[slice % DEPTH]);
        match stage {
            SliceStage::Publish => {
                ours.set(piece(rank, slice));
                own.published.raise(slice as u64 + 1);
            }
            SliceStage::Serve => {
                assert_eq!(theirs.get(), piece(1 - rank, slice));
                if writes_back {
                    theirs.set(100 * piece(1 - rank, slice));
                }
                own.served.raise(slice as u64 + 1);
            }
            SliceStage::Refill => {
                assert_eq!(ours.get(), 100 * piece(rank, slice));
                ours.set(piece(rank, slice + DEPTH));
                own.published.raise((slice + DEPTH) as u64 + 1);
                stages += 1;
            }
            SliceStage::Collect => {
                assert_eq!(ours.get(), 100 * piece(rank, slice));
                continue;
            }
        }
        Notifier::notify_all([(&other.notifier, ())], drop);
    }
    assert_eq!(stages, SLICES * if writes_back { 3 } else { 2 });
    // The slots go back to the pool, where another call may fill them.
    own.slots.iter().for_each(|slot| slot.set(0));
}

#[test]
fn a_slot_is_refilled_only_after_its_result_was_collected() {
    on_two_ranks(1, |ranks: &[Rank; 2], rank| exchange(ranks, rank, true));
}

#[test]
fn a_slot_is_refilled_only_after_it_was_read() {
    on_two_ranks(1, |ranks: &[Rank; 2], rank| exchange(ranks, rank, false));
}

/// A ring with room for two frames. Loom cannot see its bytes, so `lines` stand in for them.
struct SmallRing {
    bytes: Segment,
    lines: [Slot; 2],
    words: [Flag; 16],
    read: Flag,
}

impl Default for SmallRing {
    fn default() -> Self {
        let bytes = Segment::create("model", 128).unwrap().0;
        Self { bytes, lines: Default::default(), words: Default::default(), read: Flag::default() }
    }
}

#[test]
fn a_ring_never_overwrites_an_unread_frame() {
    on_two_ranks(3, |shared: &SmallRing, rank| {
        let SmallRing { bytes, lines, words, read } = shared;
        let ring = Ring { bytes: Span::of_segment(bytes), words, read };
        let (mut writer, mut reader) = (Writer::default(), Reader::default());
        let mut count = 0;
        while count < 3 {
            let frame = Frame { words: [count as u64; 3], ..Frame::default() };
            if rank == 0 && writer.has_room(ring, &frame) {
                lines[count % 2].set(count);
                assert!(writer.write(ring, frame, Span::EMPTY).unwrap());
            } else if rank == 1
                && let Some(got) = reader.peek(ring).unwrap()
            {
                assert_eq!((got.words, lines[count % 2].get()), (frame.words, count));
                reader.take(ring, &got, Span::EMPTY).unwrap();
            } else {
                thread::yield_now();
                continue;
            }
            count += 1;
        }
    });
}

/// Two leases fill the pool, and `halves` stand in for its bytes.
struct SmallPool {
    pool: Arc<StagingPool>,
    halves: [Slot; 2],
}

impl Default for SmallPool {
    fn default() -> Self {
        Self { pool: StagingPool::new(4096 + 8192), halves: Default::default() }
    }
}

#[test]
fn a_lease_has_its_memory_to_itself() {
    on_two_ranks(4, |shared: &SmallPool, rank| {
        for _ in 0..2 {
            let lease = shared.pool.lease(4096, 4096).unwrap();
            let half = &shared.halves[lease.offset() / 4096 - 1];
            half.set(rank);
            assert_eq!(half.get(), rank);
        }
    });
}
