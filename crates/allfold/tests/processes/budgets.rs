//! What a rank may use: memory, allocations, CPU time, threads and descriptors.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use allfold::{Buffer, Group, Op, Result, Source, Split, Tag};
use rustix::time::ClockId;

use crate::harness::{Job, cases, eventually, sleep_ms};
use crate::system::{self, clock, descriptors, monotonic, shared_mappings};
use crate::traffic::{self, LENGTHS, Mix};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What all threads have allocated and not yet freed.
pub fn heap_bytes() -> usize {
    HEAP_BYTES.load(Ordering::Relaxed)
}

// SAFETY: `System` does the work, and the counters allocate nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's contract is the same as `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: `alloc` had this pointer from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

type Call = fn(&Group, &mut [u32], &mut [u32], Split<'_>) -> Result<()>;

/// One rank's block of `all`.
fn block<'a>(group: &Group, all: &'a mut [u32]) -> &'a mut [u32] {
    let len = all.len() / group.size();
    &mut all[..len]
}

/// All of it on rank 0, and a block elsewhere.
fn rooted<'a>(group: &Group, all: &'a mut [u32]) -> &'a mut [u32] {
    if group.rank() == 0 { all } else { block(group, all) }
}

fn pass_on(group: &Group, data: &mut [u32], from: Source) -> Result<()> {
    match group.rank() {
        0 => group.send(data, 1, 0),
        1 => group.recv(data, from, 0).map(drop),
        _ => Ok(()),
    }
}

fn receive_out_of_order(group: &Group, data: &mut [u32]) -> Result<()> {
    match group.rank() {
        0 => group.send(&[1u8], 1, 1).and_then(|()| group.send(data, 1, 2)),
        1 => group.recv(data, 0, 2).and_then(|_| group.recv(&mut [0u8], 0, 1)).map(drop),
        _ => Ok(()),
    }
}

fn pass_round(group: &Group, data: &[u32], out: &mut [u32]) -> Result<()> {
    let [to, from] = [1, group.size() - 1].map(|step| Some((group.rank() + step) % group.size()));
    group.sendrecv(data, to, out, from, 0, 0)
}

fn probe_and_receive(group: &Group, data: &mut [u32]) -> Result<()> {
    match group.rank() {
        0 => group.send(data, 1, 0),
        1 => group.probe(0, 0).and_then(|_| group.matched_probe(0, Tag::Any)?.recv(data)),
        _ => Ok(()),
    }
}

/// Every blocking call, on two slices of one length that the ranks divide.
const CALLS: [(&str, Call); 22] = [
    ("all_reduce", |g, a, _, _| g.all_reduce(a, Op::Sum)),
    ("all_reduce_into", |g, a, b, _| g.all_reduce_into(a, b, Op::Avg)),
    ("reduce", |g, a, _, _| g.reduce(a, Op::Max, 1)),
    ("reduce_into", |g, a, b, _| g.reduce_into(a, b, Op::Xor, 0)),
    ("reduce_scatter", |g, a, _, s| g.reduce_scatter(a, Op::Sum, s)),
    ("reduce_scatter_into", |g, a, b, s| g.reduce_scatter_into(a, block(g, b), Op::Min, s)),
    ("all_gather", |g, a, _, s| g.all_gather(a, s)),
    ("all_gather_into", |g, a, b, s| g.all_gather_into(block(g, a), b, s)),
    ("broadcast", |g, a, _, _| g.broadcast(a, 1)),
    ("broadcast_into", |g, a, b, _| g.broadcast_into(a, b, 0)),
    ("gather", |g, a, _, s| g.gather(rooted(g, a), s, 0)),
    ("gather_into", |g, a, b, s| g.gather_into(block(g, a), b, s, 1)),
    ("scatter", |g, a, _, s| g.scatter(rooted(g, a), s, 0)),
    ("scatter_into", |g, a, b, s| g.scatter_into(a, block(g, b), s, 1)),
    ("all_to_all", |g, a, _, s| g.all_to_all(a, s)),
    ("all_to_all_into", |g, a, b, s| g.all_to_all_into(a, s, b, s)),
    ("barrier", |g, _, _, _| g.barrier()),
    ("send and recv", |g, a, _, _| pass_on(g, a, Source::Rank(0))),
    ("recv from any", |g, a, _, _| pass_on(g, a, Source::Any)),
    ("recv out of order", |g, a, _, _| receive_out_of_order(g, a)),
    ("sendrecv", |g, a, b, _| pass_round(g, a, b)),
    ("probes", |g, a, _, _| probe_and_receive(g, a)),
];

#[test]
fn no_blocking_call_allocates_not_even_the_first() {
    for (size, pool) in cases([(2, "8M"), (3, "8M"), (3, "0")]) {
        Job::of(size).env("ALLFOLD_STAGING", pool).run(|me| {
            let (world, everyone) = (me.join(), Vec::from_iter(0..size));
            for each in [0, 1, 1_000, 100_000] {
                let before = ALLOCATIONS.get();
                let (mut a, mut b) = (vec![1; each * size], vec![1; each * size]);
                let counts = std::hint::black_box(vec![each; size]);
                assert!(ALLOCATIONS.get() > before, "the allocator does not count");
                for (name, call) in CALLS {
                    let group = world.subgroup("fresh", &everyone).unwrap();
                    for split in [Split::Even, Split::Counts(&counts)] {
                        let before = ALLOCATIONS.get();
                        call(&group, &mut a, &mut b, split).unwrap();
                        let made = ALLOCATIONS.get() - before;
                        assert_eq!(made, 0, "{name}, {each} a rank, {split:?}");
                    }
                }
            }
        });
    }
}

#[test]
fn staging_stays_within_8_mib_and_a_little_for_each_group() {
    const SIZE: usize = 2;
    const POOL_KIB: usize = 8 << 10;
    const GROUP_KIB: usize = 400;
    // Stacks and bookkeeping.
    const SLACK_KIB: usize = 4 << 10;

    let mut ranks = Job::of(SIZE).moving_gigabytes().start(|me| {
        let (mut a, mut b) = (vec![1; 64 << 20], vec![1; 64 << 20]);
        // Without the pages of code, of which the kernel may map many more than have run.
        let peak = || system::status("VmHWM:") - system::status("RssFile:");
        let peak_before = peak();
        // Every rank maps every rank's segments.
        let mapped = || {
            let mappings = shared_mappings(std::process::id());
            let size: usize = mappings.iter().map(|mapping| mapping.size_kib).sum();
            let resident: usize = mappings.iter().map(|mapping| mapping.resident_kib).sum();
            (size / SIZE, resident / SIZE)
        };
        let world = me.join();
        for (_, call) in CALLS {
            call(&world, &mut a, &mut b, Split::Even).unwrap();
        }
        let (with_one, resident) = mapped();
        let growth = peak().saturating_sub(peak_before);
        assert!(growth <= SIZE * resident + SLACK_KIB, "the peak grew by {growth} KiB");
        // Or else the peer could send its part of the second group before we have measured.
        world.barrier().unwrap();
        let _second = world.subgroup("second", &[0, 1]).unwrap();
        me.tell((with_one, resident, mapped().0 - with_one));
        world.barrier().unwrap();
    });
    for rank in ranks.all() {
        let (total, resident, each): (usize, usize, usize) = ranks.hear(rank);
        println!("rank {rank}: {total} KiB shared, {resident} KiB touched; {each} KiB a group");
        assert!((1..=GROUP_KIB).contains(&each) && total <= POOL_KIB + each);
    }
    ranks.finish();
}

#[test]
fn one_all_to_all_split_has_over_2_gib() {
    const HUGE: usize = (1 << 31) + 4096;
    // Rank 1 has the huge block for rank 0. On both, another block lies beyond it.
    let bytes = |from: usize, to: usize| if (from, to) == (1, 0) { HUGE } else { 64 };
    let block = move |from: usize, to: usize| {
        (0..bytes(from, to) / 8).map(move |index| (index << 4 | from << 2 | to) as u64)
    };
    let mut ranks = Job::of(3).moving_gigabytes().start(|me| {
        let world = me.join();
        let gives = [0, 1, 2].map(|to| bytes(me.rank, to));
        let takes = [0, 1, 2].map(|from| bytes(from, me.rank));
        let mut input = Vec::with_capacity(gives.iter().sum::<usize>() / 8);
        (0..3).for_each(|to| input.extend(block(me.rank, to)));
        let mut output = vec![u64::MAX; takes.iter().sum::<usize>() / 8];
        let (from, to) = (bytemuck::cast_slice(&input), bytemuck::cast_slice_mut(&mut output));
        world
            .all_to_all_into::<u8>(from, Split::Counts(&gives), to, Split::Counts(&takes))
            .unwrap();
        assert!((0..3).flat_map(|from| block(from, me.rank)).eq(output), "the output is wrong");
        me.tell(());
    });
    ranks.meet();
    ranks.finish();
}

#[test]
fn an_idle_group_uses_under_1_percent_of_a_core() {
    for state in cases(["new", "after async calls", "with a receive pending"]) {
        let mut ranks = Job::of(2).start(|me| {
            let (world, inbox) = (me.join(), Buffer::from(vec![0u8]));
            if state != "new" {
                Mix::new(&world, 11).run(40).unwrap();
                world.queue().barrier().unwrap().wait().unwrap();
            }
            let _pending = state
                .ends_with("pending")
                .then(|| world.queue().recv(&inbox, 1 - me.rank, 99).unwrap());
            let (start, before) = (monotonic(), clock(ClockId::ProcessCPUTime));
            sleep_ms(1500);
            me.tell((clock(ClockId::ProcessCPUTime) - before, monotonic() - start));
            me.hold();
        });
        for rank in ranks.all() {
            let (used, passed): (Duration, Duration) = ranks.hear(rank);
            let percent = 100.0 * used.div_duration_f64(passed);
            println!("rank {rank}, {state}: {percent:.2}% of a core");
            assert!(percent < 1.0);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Holdings {
    threads: usize,
    descriptors: usize,
    mappings: usize,
}

impl Holdings {
    fn now() -> Self {
        let pid = std::process::id();
        Self {
            threads: system::status("Threads:"),
            descriptors: descriptors(pid).len(),
            mappings: shared_mappings(pid).len(),
        }
    }

    /// Descriptors in transit, and memory that peers have yet to withdraw, go in the background.
    #[track_caller]
    fn await_again(self) {
        eventually(&format!("{:?} is {self:?} again", Self::now()), || Self::now() == self);
    }
}

#[test]
fn subgroups_add_no_thread_or_descriptor_and_everything_is_given_back() {
    let mut ranks = Job::of(3).start(|me| {
        let bare = Holdings::now();
        let world = me.join();
        me.pause();
        let joined = Holdings::now();
        me.pause();

        let groups: Vec<_> = (0..100).map(|_| world.subgroup("g", &[2, 0, 1]).unwrap()).collect();
        for group in &groups {
            traffic::all_reduce(group, 0, LENGTHS[1]).unwrap();
            group.queue().barrier().unwrap().wait().unwrap();
        }
        Holdings { mappings: Holdings::now().mappings, ..joined }.await_again();
        assert!(Holdings::now().mappings >= joined.mappings + groups.len());
        drop(groups);
        joined.await_again();
        me.pause();

        for _ in 0..20 {
            let shared = world.alloc::<u32>(LENGTHS[2]).unwrap();
            world.queue().all_reduce(&shared, &shared, Op::Sum).unwrap().wait().unwrap();
            assert!(Holdings::now().mappings > joined.mappings);
        }
        joined.await_again();
        me.pause();

        drop(world);
        bare.await_again();
    });
    for _ in 0..4 {
        ranks.meet();
        ranks.release(0..3);
    }
    ranks.finish();
}
