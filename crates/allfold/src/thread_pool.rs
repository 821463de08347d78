//! Runs the parts of one large copy or fold on several threads.
//!
//! Each helper thread has its own part, so that the same range of a slot stays in the same core's
//! cache. The calling thread does the first part, and then any that a helper has not begun. So it
//! does not wait for a helper that has no core, as when the program's OpenMP threads are spinning.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::time::{Duration, Instant};

use crate::sync::{AtomicBool, AtomicU32, Ordering, RunLock};
use crate::sys::wake::futex;

/// How long a helper looks for its next part before it sleeps. Slices follow each other sooner, and
/// the program's own threads need the core once the call has ended.
const SPIN: Duration = Duration::from_micros(50);

/// The states of a helper.
const IDLE: u32 = 0;
const ASLEEP: u32 = 1;
const POSTED: u32 = 2;
const RUNNING: u32 = 3;
const CLOSED: u32 = 4;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// The words that one helper shares with the calling thread, in cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Helper {
    state: AtomicU32,
    /// Points to a [`Job`] while the state is `POSTED` or `RUNNING`.
    job: AtomicPtr<()>,
    has_panicked: AtomicBool,
}

pub(crate) struct ThreadPool {
    helpers: Vec<Arc<Helper>>,
    in_use: RunLock<()>,
}

impl ThreadPool {
    /// Starts a helper for each of the `threads` but the first, which is the calling one.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool = Self { helpers: Vec::new(), in_use: RunLock::new(()) };
        for part in 1..threads {
            let helper = Arc::<Helper>::default();
            pool.helpers.push(Arc::clone(&helper));
            let builder = std::thread::Builder::new().name("allfold-helper".into());
            builder.spawn(move || helper.serve(part))?;
        }
        Ok(pool)
    }

    #[inline]
    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Runs `job` once for each number below `parts`, which is from 1 to [`threads`](Self::threads).
    /// While another call is using the helpers, this thread runs them all.
    pub fn run(&self, parts: usize, job: Job<'_>) {
        let Some(_in_use) = self.in_use.try_lock() else { return (0..parts).for_each(job) };
        let helpers = &self.helpers[..parts - 1];
        for helper in helpers {
            helper.job.store((&raw const job).cast_mut().cast(), Ordering::Relaxed);
            if helper.state.swap(POSTED, Ordering::Release) == ASLEEP {
                futex::wake_all(&helper.state);
            }
        }
        let own = catch_unwind(AssertUnwindSafe(|| {
            job(0);
            helpers
                .iter()
                .zip(1..)
                .filter(|(it, _)| it.take_back())
                .for_each(|(_, part)| job(part));
        }));
        // Also after a panic, no helper may use the job once this function has ended.
        let panics = helpers.iter().filter(|helper| !helper.join()).count();
        own.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(panics == 0, "a helper thread has panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        for helper in &self.helpers {
            helper.state.store(CLOSED, Ordering::Relaxed);
            futex::wake_all(&helper.state);
        }
    }
}

impl Helper {
    fn change(&self, from: u32, to: u32) -> bool {
        self.state.compare_exchange(from, to, Ordering::Acquire, Ordering::Acquire).is_ok()
    }

    /// Returns whether the helper had not begun its part, which it then never will.
    fn take_back(&self) -> bool {
        self.change(POSTED, IDLE)
    }

    /// Waits until the helper is not using the job. Returns false if it has panicked.
    fn join(&self) -> bool {
        self.take_back();
        while self.state.load(Ordering::Acquire) == RUNNING {
            std::thread::yield_now();
        }
        !self.has_panicked.swap(false, Ordering::Relaxed)
    }

    fn serve(&self, part: usize) {
        let mut idle_since = Instant::now();
        loop {
            match self.state.load(Ordering::Relaxed) {
                CLOSED => return,
                POSTED if self.change(POSTED, RUNNING) => {
                    // SAFETY: `run` stored the pointer before it posted, and does not end while the
                    // state is `RUNNING`.
                    let job = unsafe { *self.job.load(Ordering::Relaxed).cast::<Job<'_>>() };
                    let outcome = catch_unwind(AssertUnwindSafe(|| job(part)));
                    self.has_panicked.store(outcome.is_err(), Ordering::Relaxed);
                    self.state.store(IDLE, Ordering::Release);
                    idle_since = Instant::now();
                }
                ASLEEP => {
                    futex::wait(&self.state, ASLEEP, Duration::MAX);
                    idle_since = Instant::now();
                }
                IDLE if idle_since.elapsed() >= SPIN => _ = self.change(IDLE, ASLEEP),
                _ => std::thread::yield_now(),
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn each_part_has_run_once_when_the_call_returns_whoever_else_uses_the_pool() {
        let pool = ThreadPool::new(4).unwrap();
        let user = |seed| {
            let (mut random, runs) = (fastrand::Rng::with_seed(seed), [0; 4].map(AtomicUsize::new));
            for _ in 0..2000 {
                let (parts, yields) = (random.usize(1..=4), random.usize(..4));
                pool.run(parts, &|part| {
                    (0..yields).for_each(|_| std::thread::yield_now());
                    runs[part].fetch_add(1, Ordering::Relaxed);
                });
                let counts = runs.each_ref().map(|it| it.swap(0, Ordering::Relaxed));
                assert_eq!(counts, std::array::from_fn(|part| usize::from(part < parts)));
            }
        };
        std::thread::scope(|scope| [1, 2].map(|seed| drop(scope.spawn(move || user(seed)))));
    }

    #[test]
    fn a_panic_in_any_part_reaches_the_caller_and_the_pool_goes_on() {
        let pool = ThreadPool::new(2).unwrap();
        for failing in [0, 1, 2] {
            let job = |part| {
                std::thread::sleep(Duration::from_millis(2));
                assert_ne!(part, failing);
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| pool.run(2, &job)));
            assert_eq!(outcome.is_ok(), failing == 2);
        }
    }
}
