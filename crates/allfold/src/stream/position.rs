//! Tells whether one item is ordered before another, by a vector clock over streams. The borrow
//! table asks this when two items want the same buffer.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

thread_local! {
    static RUNNING: RefCell<Option<StreamPosition>> = const { RefCell::new(None) };
}

/// An item's position on its stream, and how far that stream had waited for others by then.
#[derive(Clone)]
pub(crate) struct StreamPosition {
    stream: u64,
    index: u64,
    awaited: Arc<BTreeMap<u64, u64>>,
}

impl StreamPosition {
    pub fn on_new_stream() -> Self {
        static STREAMS: AtomicU64 = AtomicU64::new(0);
        Self { stream: STREAMS.fetch_add(1, Ordering::Relaxed), index: 0, awaited: Arc::default() }
    }

    /// The position of the closure that this thread is running, if any.
    pub fn of_running_closure() -> Option<Self> {
        RUNNING.try_with(|position| position.borrow().clone()).ok()?
    }

    /// `closure` must not unwind.
    pub fn run_closure<R>(&self, closure: impl FnOnce() -> R) -> R {
        let outer = RUNNING.replace(Some(self.clone()));
        let result = closure();
        RUNNING.set(outer);
        result
    }

    pub fn advance(&mut self) -> Self {
        self.index += 1;
        self.clone()
    }

    /// Tells its stream from all others.
    pub fn stream(&self) -> u64 {
        self.stream
    }

    pub fn shares_stream_with(&self, other: &Self) -> bool {
        self.stream == other.stream
    }

    pub fn precedes(&self, later: &Self) -> bool {
        if self.shares_stream_with(later) {
            return self.index < later.index;
        }
        later.awaited.get(&self.stream) >= Some(&self.index)
    }

    /// Orders this position after `earlier` and all that precedes it.
    pub fn follow(&mut self, earlier: &Self) {
        let awaited = Arc::make_mut(&mut self.awaited);
        let own = (&earlier.stream, &earlier.index);
        for (&stream, &index) in earlier.awaited.iter().chain([own]) {
            let known = awaited.entry(stream).or_default();
            *known = index.max(*known);
        }
    }

    /// Call it once all that was awaited has ended, so that the clock does not grow for ever.
    pub fn forget_awaited(&mut self) {
        if !self.awaited.is_empty() {
            self.awaited = Arc::default();
        }
    }
}
