//! Keeps a group's collectives in the same order on every rank when other threads make some.
//!
//! As on Gloo, collectives are numbered as they are made, and an async one returns at once. But two
//! things make further collectives from another thread: a sparse all-reduce, and the callbacks of a
//! DDP communication hook, such as PowerSGD's. If the program's next collective raced with those,
//! each rank would number them differently. So while either is under way, later collectives are
//! *deferred*: a callback thread makes them when their turn comes.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::environment::Environment;
use crate::sync::{lock, wait_until};

/// Makes a deferred call.
pub(super) type Job = Box<dyn FnOnce(Python<'_>) + Send>;

thread_local! {
    /// The run of a hook that this thread's calls belong to, innermost last.
    static HOOK_RUNS: RefCell<Vec<Arc<Run>>> = const { RefCell::new(Vec::new()) };
    /// The order whose deferred calls this thread is making.
    static DRAINING: Cell<*const Order> = const { Cell::new(std::ptr::null()) };
}

/// One run of a hook, with the callbacks of the futures that it has asked for.
struct Run {
    /// The hook itself, and each of those futures until its callbacks have run.
    holders: AtomicUsize,
    /// Those in which it has a turn.
    orders: Mutex<Vec<Arc<Order>>>,
}

/// A place in the order. It lasts until its calls have been made, and its run of a hook has ended.
struct Turn {
    run: Option<Arc<Run>>,
    jobs: VecDeque<Job>,
}

#[derive(Default)]
struct Queue {
    turns: VecDeque<Turn>,
    /// Whether a callback thread is making the calls of the first turn.
    is_draining: bool,
}

pub(super) struct Order {
    queue: Mutex<Queue>,
    has_turns: AtomicBool,
    changed: Condvar,
    environment: Py<Environment>,
    pid: u32,
}

fn current_run() -> Option<Arc<Run>> {
    HOOK_RUNS.with_borrow(|runs| runs.last().cloned())
}

impl Turn {
    fn is_of(&self, run: Option<&Arc<Run>>) -> bool {
        self.run.as_ref().map(Arc::as_ptr) == run.map(Arc::as_ptr)
    }

    fn is_over(&self) -> bool {
        self.jobs.is_empty()
            && self.run.as_ref().is_none_or(|it| it.holders.load(Ordering::SeqCst) == 0)
    }
}

impl Queue {
    fn lets_call(&self, run: Option<&Arc<Run>>) -> bool {
        let is_own = |first: &Turn| run.is_some() && first.is_of(run) && first.jobs.is_empty();
        !self.is_draining && self.turns.front().is_none_or(is_own)
    }
}

impl Order {
    pub fn new(environment: Py<Environment>) -> Arc<Self> {
        let (queue, has_turns, changed) = Default::default();
        Arc::new(Self { queue, has_turns, changed, environment, pid: std::process::id() })
    }

    /// Whether this thread may make a collective now.
    #[inline]
    pub fn has_turn(&self) -> bool {
        self.is_exempt() || lock(&self.queue).lets_call(current_run().as_ref())
    }

    #[inline]
    fn is_exempt(&self) -> bool {
        !self.has_turns.load(Ordering::SeqCst)
            || std::ptr::eq(DRAINING.get(), self)
            || self.is_inherited()
    }

    /// A forked child has no callback threads. It makes its calls at once, and the core refuses them.
    pub fn is_inherited(&self) -> bool {
        self.pid != std::process::id()
    }

    /// Returns false if the time runs out first.
    pub fn await_turn(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<bool> {
        let run = current_run();
        let is_time = |queue: &Queue| queue.lets_call(run.as_ref());
        Ok(self.is_exempt() || wait_until(py, (&self.queue, &self.changed), limit, is_time)?)
    }

    /// Has a callback thread run `job` in this thread's turn. Later calls come after it.
    pub fn defer(self: &Arc<Self>, py: Python<'_>, job: Job) -> PyResult<()> {
        self.with_own_turn(|turn| turn.jobs.push_back(job));
        self.go_on(py)
    }

    /// In a hook or one of its callbacks: keeps the hook's turn for the callbacks of a new future,
    /// which must run inside what this returns.
    pub fn reserve_for_callbacks(self: &Arc<Self>) -> Option<HookRun> {
        let run = current_run().filter(|_| !self.is_inherited())?;
        run.holders.fetch_add(1, Ordering::SeqCst);
        self.with_own_turn(|_| ());
        Some(HookRun(run))
    }

    fn with_own_turn(self: &Arc<Self>, change: impl FnOnce(&mut Turn)) {
        let (mut queue, run) = (lock(&self.queue), current_run());
        let mut turns = queue.turns.iter_mut().rev();
        let own = match &run {
            Some(_) => turns.find(|turn| turn.is_of(run.as_ref())),
            None => turns.next().filter(|last| last.is_of(None)),
        };
        if let Some(turn) = own {
            return change(turn);
        }
        run.iter().for_each(|run| lock(&run.orders).push(Arc::clone(self)));
        let mut turn = Turn { run, jobs: VecDeque::new() };
        change(&mut turn);
        queue.turns.push_back(turn);
        self.has_turns.store(true, Ordering::SeqCst);
    }

    /// Starts a callback thread on the calls whose turn has come, unless one is at them.
    fn go_on(self: &Arc<Self>, py: Python<'_>) -> PyResult<()> {
        let mut queue = lock(&self.queue);
        if queue.is_draining || !self.advance(&mut queue) {
            return Ok(());
        }
        drop(queue);
        let drain = Py::new(py, Drain(Mutex::new(Some(Arc::clone(self)))))?;
        let post = || self.environment.get().help(py, "soon", (&drain,)).map(drop);
        // Ctrl-C may strike in that Python code, and nobody else would start the thread.
        post().inspect_err(|_| _ = post())
    }

    /// Ends the turns that are over. Returns whether there are calls to make now.
    fn advance(&self, queue: &mut Queue) -> bool {
        while queue.turns.front().is_some_and(Turn::is_over) {
            queue.turns.pop_front();
        }
        queue.is_draining = queue.turns.front().is_some_and(|first| !first.jobs.is_empty());
        self.has_turns.store(!queue.turns.is_empty(), Ordering::SeqCst);
        if !queue.is_draining {
            self.changed.notify_all();
        }
        queue.is_draining
    }

    fn next_job(&self) -> Option<Job> {
        let mut queue = lock(&self.queue);
        self.advance(&mut queue).then(|| queue.turns.front_mut()?.jobs.pop_front())?
    }
}

/// What a callback thread runs to make a group's deferred calls. Only its first run does
/// anything.
#[pyclass(frozen, module = "allfold._native")]
struct Drain(Mutex<Option<Arc<Order>>>);

#[pymethods]
impl Drain {
    fn __call__(&self, py: Python<'_>) {
        let Some(order) = lock(&self.0).take() else { return };
        let outer = DRAINING.replace(Arc::as_ptr(&order));
        while let Some(job) = order.next_job() {
            job(py);
        }
        DRAINING.set(outer);
    }
}

/// A context manager, to be entered once, inside which a thread's collectives belong to one run of a
/// DDP communication hook.
#[pyclass(frozen, module = "allfold._native")]
pub struct HookRun(Arc<Run>);

#[pymethods]
impl HookRun {
    #[new]
    fn new() -> Self {
        Self(Arc::new(Run { holders: AtomicUsize::new(1), orders: Mutex::default() }))
    }

    fn __enter__(&self) {
        HOOK_RUNS.with_borrow_mut(|runs| runs.push(Arc::clone(&self.0)));
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        HOOK_RUNS.with_borrow_mut(Vec::pop);
        if self.0.holders.fetch_sub(1, Ordering::SeqCst) > 1 {
            return Ok(());
        }
        let orders = std::mem::take(&mut *lock(&self.0.orders));
        orders.iter().try_for_each(|order| order.go_on(exception.py()))
    }
}
