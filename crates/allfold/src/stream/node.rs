//! The dependency graph under the streams. A node is one item: a call, a closure or an event.
//!
//! A node is *waiting* until all of its dependencies have ended, then *ready*, then *done*. A
//! failure passes along those edges, so that nothing runs on the output of something that failed.

use std::any::Any;
use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::Instant;

use super::limit::{Limit, WaitError};
use super::position::StreamPosition;
use crate::error::{Error, Result};
use crate::sync::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Condvar, Mutex, Ordering};
use crate::sys::fork::ForkGuard;
use crate::worker::{Job, Worker};

/// Numbers the nodes in the order in which they were made.
static SERIAL: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);

const WAITING: u8 = 0;
const READY: u8 = 1;
const DONE: u8 = 2;

/// What runs a call: its operation queue. A thread that waits for the call runs it through this.
pub(crate) trait Driver: Send + Sync {
    /// One of its nodes became ready. Must take no lock.
    fn notice_ready(&self);
    /// The program is about to wait for one of its nodes.
    fn notice_waiter(&self);
    /// Does what can be done without waiting.
    fn poll(&self);
    /// Runs calls on this thread until `is_done`, or until none is queued.
    fn drive(&self, is_done: &dyn Fn() -> bool, limit: &mut Limit) -> Result<(), WaitError>;
    /// Which call is stuck, and on whom.
    fn describe_stall(&self) -> Option<String>;
}

/// Names an item in errors: `all_reduce #7 on group "dp"`.
#[derive(Clone)]
pub(crate) struct Label {
    pub what: &'static str,
    pub number: Option<u64>,
    pub group: Option<Arc<str>>,
}

impl Label {
    pub fn plain(what: &'static str) -> Self {
        Self { what, number: None, group: None }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.what)?;
        if let Some(number) = self.number {
            write!(f, " #{number}")?;
        }
        match &self.group {
            Some(group) => write!(f, " on group {group:?}"),
            None => Ok(()),
        }
    }
}

/// What the nodes of one stream share.
#[derive(Default)]
pub(crate) struct StreamContext {
    /// The threads for user code. They are apart so that a callback may wait for a closure, and
    /// either may block on a future.
    closures: Worker,
    callbacks: Worker,
    wakers: Worker,
    /// The first failure that the program has not seen.
    failure: Mutex<Option<Arc<Failure>>>,
    /// The failures of cancelled calls, until the program has seen them.
    cancellations: Mutex<Vec<Arc<Failure>>>,
}

pub(crate) enum Kind {
    /// Done as soon as it is ready. Keeps the time at which that was.
    Marker(OnceLock<Instant>),
    /// Submits the job given to [`Node::launch`] when it is ready.
    Closure,
    /// Like a closure, but its job only waits for the CUDA stream, ahead of a marker or a closure.
    DeviceWait,
    Call(Weak<dyn Driver>),
}

/// An error, shared by every node that it kept from running.
struct Failure {
    error: Error,
    /// Nodes made after the program has seen the error do not inherit it.
    reported_at: AtomicU64,
    /// Whether it is a cancellation that has kept no call or closure from running.
    is_harmless: AtomicBool,
    /// The buffer that a cancelled call has left unwritten, until the program has seen the error.
    unwritten: Mutex<Option<Box<dyn Any + Send>>>,
}

/// The state of a node after one of its dependencies has ended.
#[derive(PartialEq, Eq)]
enum Resolved {
    /// It has other dependencies, or has given up its turn.
    NotReady,
    Ready,
    /// Nothing is left to run, so the caller completes the node.
    Ended,
}

type Callback = Box<dyn FnOnce(Result<()>) + Send>;

pub(crate) struct Node {
    pub label: Label,
    pub position: StreamPosition,
    pub kind: Kind,
    pub fork_guard: ForkGuard,
    /// The sender and the tag, for a receive.
    pub received: OnceLock<(usize, u64)>,
    /// Grows with the order in which nodes are made.
    pub serial: u64,
    context: Arc<StreamContext>,
    status: AtomicU8,
    /// By [`Need`].
    waiters: [AtomicUsize; 2],
    is_clock_restarted: AtomicBool,
    is_cancelled: AtomicBool,
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    earlier: VecDeque<Arc<Node>>,
    later: Vec<Arc<Node>>,
    /// Earlier nodes that have not ended, plus one until `launch`.
    dependencies: usize,
    failure: Option<Arc<Failure>>,
    finished: bool,
    job: Option<Job>,
    callbacks: Vec<Callback>,
    wakers: Vec<Waker>,
    signals: Vec<Job>,
    has_sleepers: bool,
}

/// What it takes to end a wait.
#[derive(Clone, Copy)]
pub(super) enum Need {
    ThisNode,
    AnyOfSeveral,
}

/// While this lives, its work counts as waited for.
pub struct Waiter(Arc<Node>, Need);

impl Waiter {
    pub(crate) fn new(node: &Arc<Node>) -> Self {
        Self::with_need(node, Need::ThisNode)
    }

    pub(super) fn with_need(node: &Arc<Node>, need: Need) -> Self {
        node.waiters[need as usize].fetch_add(1, Ordering::Relaxed);
        Self(Arc::clone(node), need)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.waiters[self.1 as usize].fetch_sub(1, Ordering::Relaxed);
    }
}

impl Node {
    pub fn new(
        label: Label,
        position: StreamPosition,
        kind: Kind,
        context: Arc<StreamContext>,
    ) -> Arc<Self> {
        Arc::new(Self {
            label,
            position,
            kind,
            fork_guard: ForkGuard::new(),
            received: OnceLock::new(),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            context,
            status: AtomicU8::new(WAITING),
            waiters: Default::default(),
            is_cancelled: AtomicBool::new(false),
            is_clock_restarted: AtomicBool::new(false),
            state: Mutex::new(State { dependencies: 1, ..State::default() }),
            ended: Condvar::default(),
        })
    }

    /// Makes this node depend on an older one. Call it only before `launch`.
    pub fn come_after(self: &Arc<Self>, earlier: &Arc<Self>) {
        let mut theirs = earlier.state.lock();
        if !earlier.is_done() {
            theirs.later.push(Arc::clone(self));
            let mut ours = self.state.lock();
            ours.earlier.push_back(Arc::clone(earlier));
            ours.dependencies += 1;
        } else if theirs.failure.is_some() {
            self.inherit(&mut self.state.lock(), theirs.failure.as_ref());
        }
    }

    /// Takes on the stream's failure. A send or a receive depends on another call only while that
    /// call holds its buffer, but it must not go on with what a failed call left there.
    pub fn inherit_from_stream(&self) {
        let failure = self.context.failure.lock().clone();
        if failure.is_some() {
            self.inherit(&mut self.state.lock(), failure.as_ref());
        }
    }

    /// Takes on the failure of a cancelled call, if this call `uses` that one's buffer.
    pub fn inherit_from_cancelled(&self, uses: impl Fn(&dyn Any) -> bool) {
        let is_used =
            |it: &&Arc<Failure>| it.unwritten.lock().as_deref().is_some_and(|it| uses(it));
        let mut cancellations = self.context.cancellations.lock();
        cancellations.retain(|failure| !failure.is_reported());
        let failure = cancellations.iter().find(is_used).cloned();
        drop(cancellations);
        if failure.is_some() {
            self.inherit(&mut self.state.lock(), failure.as_ref());
        }
    }

    fn inherit(&self, state: &mut State, failure: Option<&Arc<Failure>>) {
        let applies = |failure: &&Arc<Failure>| self.serial < failure.reported_at();
        if state.failure.is_none() {
            state.failure = failure.filter(applies).cloned();
            if let (Some(failure), Kind::Closure | Kind::Call(_)) = (&state.failure, &self.kind) {
                failure.is_harmless.store(false, Ordering::Relaxed);
            }
        }
    }

    /// Lets the node become ready. A closure's `job` must call `finish`. A call is handed to its
    /// driver after this.
    pub fn launch(self: &Arc<Self>, job: Option<Job>) {
        if job.is_some() {
            self.state.lock().job = job;
        }
        if self.resolve_dependency(None) == Resolved::Ended {
            self.complete();
        }
    }

    /// Records that the node will fail.
    pub fn fail(&self, error: Error) {
        let fresh = || Failure::new(error, None);
        let failure = Arc::clone(self.state.lock().failure.get_or_insert_with(fresh));
        let mut first = self.context.failure.lock();
        if first.as_ref().is_none_or(|first| first.is_reported()) && !failure.is_harmless() {
            *first = Some(failure);
        }
    }

    /// Records that a call which has started will fail without writing its `buffer`. Unlike other
    /// failures, that reaches only the items that depend on the call or use the buffer.
    pub fn cancel(&self, error: Error, buffer: Box<dyn Any + Send>) {
        let failure = Failure::new(error, Some(buffer));
        self.state.lock().failure = Some(Arc::clone(&failure));
        self.context.cancellations.lock().push(failure);
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    /// It is final once the node is done.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    /// Counts a cancellation as seen by the program, unless something was skipped for it.
    pub fn dismiss_cancellation(&self) {
        let failure = self.state.lock().failure.clone();
        failure.filter(|it| it.is_harmless()).inspect(|it| it.note_reported());
    }

    /// Gives the node its outcome. One that is still waiting keeps its turn, and ends when that
    /// comes, unless it [`gives_up_its_turn`](Self::gives_up_its_turn). Only the first outcome
    /// counts.
    pub fn finish(self: &Arc<Self>, outcome: Result<()>) {
        if let (Err(error), false) = (outcome, self.is_done()) {
            self.fail(error);
        }
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.finished, true) {
            return;
        }
        let is_ready = state.dependencies == 0 || self.gives_up_its_turn(&mut state);
        drop(state);
        if is_ready {
            self.complete();
        }
    }

    /// A call that has failed does not wait for closures and events, which may never end. That is
    /// safe because later items depend on those directly. It still waits for the calls before it,
    /// on which later items depend only through this one.
    fn gives_up_its_turn(&self, state: &mut State) -> bool {
        let is_call = |node: &Self| matches!(node.kind, Kind::Call(_));
        let gives_up = state.finished
            && state.failure.is_some()
            && is_call(self)
            && state.earlier.iter().all(|node| node.is_done() || !is_call(node));
        if gives_up {
            state.dependencies = 0;
            state.earlier.clear();
        }
        gives_up
    }

    fn resolve_dependency(&self, failure: Option<&Arc<Failure>>) -> Resolved {
        let mut state = self.state.lock();
        if state.dependencies == 0 {
            return Resolved::NotReady;
        }
        self.inherit(&mut state, failure);
        state.dependencies -= 1;
        if state.dependencies > 0 && !self.gives_up_its_turn(&mut state) {
            return Resolved::NotReady;
        }
        self.status.store(READY, Ordering::Release);
        state.earlier.clear();
        if state.finished || matches!(self.kind, Kind::Marker(_)) {
            return Resolved::Ended;
        }
        let job = state.job.take();
        drop(state);
        match (job, &self.kind) {
            (Some(signal), Kind::Call(_)) => signal(),
            (Some(job), _) => self.context.closures.submit(job),
            (None, _) => {}
        }
        Resolved::Ready
    }

    /// Ends this node, and those that were only waiting for it. A loop, as chains can be long.
    fn complete(self: &Arc<Self>) {
        let mut unblocked = Vec::new();
        self.announce(&mut unblocked);
        while let Some(node) = unblocked.pop() {
            node.announce(&mut unblocked);
        }
    }

    fn announce(&self, unblocked: &mut Vec<Arc<Node>>) {
        if let Kind::Marker(time) = &self.kind {
            time.get_or_init(Instant::now);
        }
        let mut state = self.state.lock();
        self.status.store(DONE, Ordering::Release);
        // Under the lock, so that a callback added from now on runs after these.
        for callback in std::mem::take(&mut state.callbacks) {
            self.call_back(callback, &state);
        }
        let later = std::mem::take(&mut state.later);
        let wakers = std::mem::take(&mut state.wakers);
        let signals = std::mem::take(&mut state.signals);
        let (failure, has_sleepers) = (state.failure.clone(), state.has_sleepers);
        drop(state);
        if has_sleepers {
            self.ended.notify_all();
        }
        signals.into_iter().for_each(|signal| signal());
        for waker in wakers {
            self.context.wakers.submit(Box::new(|| waker.wake()));
        }
        for node in later {
            match node.resolve_dependency(failure.as_ref()) {
                Resolved::NotReady => {}
                Resolved::Ready => node.driver().iter().for_each(|driver| driver.notice_ready()),
                Resolved::Ended => unblocked.push(node),
            }
        }
    }

    fn call_back(&self, callback: Callback, state: &State) {
        let outcome = state.outcome();
        self.context
            .callbacks
            .submit(Box::new(|| callback(outcome.inspect_err(Error::await_record))));
    }

    pub fn on_done(&self, callback: Callback) {
        let mut state = self.state.lock();
        if self.is_done() {
            self.call_back(callback, &state);
        } else {
            state.callbacks.push(callback);
        }
    }

    /// For a call: runs `signal` just before its driver is told that it is ready. It replaces an
    /// earlier signal. Returns false, and keeps nothing, if the call is ready already.
    pub fn signal_when_ready(&self, signal: impl FnOnce() + Send + 'static) -> bool {
        let mut state = self.state.lock();
        let is_waiting = self.status.load(Ordering::Acquire) == WAITING;
        state.job = is_waiting.then(|| Box::new(signal) as Job);
        is_waiting
    }

    /// Runs `signal` on whichever thread ends the node, so it must be brief and make no call.
    pub fn signal_when_done(&self, signal: Job) {
        let mut state = self.state.lock();
        if self.is_done() {
            drop(state);
            signal();
        } else {
            state.signals.push(signal);
        }
    }

    /// Returns false, and keeps nothing, if the node is done already.
    pub fn wake_when_done(&self, waker: Waker) -> bool {
        let mut state = self.state.lock();
        let is_pending = !self.is_done();
        if is_pending && !state.wakers.iter().any(|known| known.will_wake(&waker)) {
            state.wakers.push(waker);
        }
        is_pending
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.status.load(Ordering::Acquire) == DONE
    }

    fn has_waiter(&self, need: Need) -> bool {
        self.waiters[need as usize].load(Ordering::Relaxed) > 0
    }

    /// Whether it [`is_needed`](Self::is_needed), or is one of several that could end a wait.
    pub fn is_awaited(&self) -> bool {
        self.has_waiter(Need::AnyOfSeveral) || self.is_needed()
    }

    /// Whether it holds up a [`Waiter`], a closure or a call, directly or through events. An event
    /// alone holds up nothing.
    pub fn is_needed(&self) -> bool {
        let has_waiter = |node: &Self| node.has_waiter(Need::ThisNode);
        let is_held_up = |node: &Arc<Self>| {
            has_waiter(node) || matches!(node.kind, Kind::Closure | Kind::Call(_))
        };
        // Calls that share a buffer have long lists, which need not be copied.
        if self.state.lock().later.iter().any(is_held_up) {
            return true;
        }
        let (mut later, mut seen) = (self.state.lock().later.clone(), HashSet::new());
        while let Some(node) = later.pop() {
            if is_held_up(&node) {
                return true;
            }
            if seen.insert(node.serial) {
                later.extend_from_slice(&node.state.lock().later);
            }
        }
        has_waiter(self)
    }

    /// Says that the program's wait has ended without this node, which is therefore not late.
    pub fn restart_clock(&self) {
        self.is_clock_restarted.store(true, Ordering::Relaxed);
    }

    /// Whether [`restart_clock`](Self::restart_clock) has been called since this last was.
    pub fn take_clock_restart(&self) -> bool {
        self.is_clock_restarted.swap(false, Ordering::Relaxed)
    }

    /// Done, with nothing left to pass on to later items.
    pub fn is_settled(&self) -> bool {
        self.is_done() && self.state.lock().failure.as_ref().is_none_or(|it| it.is_reported())
    }

    /// `None` while the node is waiting. Then `Ok` if it may run, or else the earlier failure for
    /// which it is skipped.
    pub fn clearance(&self) -> Option<Result<()>> {
        (self.status.load(Ordering::Acquire) != WAITING).then(|| self.state.lock().outcome())
    }

    /// Whether nothing but `running` holds this node back, if anything does.
    pub fn awaits_only(&self, running: &Arc<Self>) -> bool {
        let state = self.state.lock();
        let dependencies = state.earlier.iter().filter(|node| Arc::ptr_eq(node, running)).count();
        state.dependencies == dependencies && state.failure.is_none()
    }

    /// The outcome of a node that is done, for handing to the program.
    pub fn report(&self) -> Result<()> {
        let Some(failure) = self.state.lock().failure.clone() else { return Ok(()) };
        failure.error.await_record();
        failure.note_reported();
        Err(failure.error.clone())
    }

    pub fn driver(&self) -> Option<Arc<dyn Driver>> {
        match &self.kind {
            Kind::Call(driver) => driver.upgrade(),
            Kind::Marker(_) | Kind::Closure | Kind::DeviceWait => None,
        }
    }

    fn pending_dependency(&self) -> Option<Arc<Self>> {
        let mut state = self.state.lock();
        // Forgotten, or a wait for many would look at each again and again.
        while state.earlier.front().is_some_and(|node| node.is_done()) {
            state.earlier.pop_front();
        }
        state.earlier.front().cloned()
    }

    /// The running item that this one is waiting for, or else this one.
    pub fn blocker(self: &Arc<Self>) -> Arc<Self> {
        let mut node = Arc::clone(self);
        while let Some(earlier) = node.pending_dependency() {
            node = earlier;
        }
        node
    }

    /// Waits until the node is done, and meanwhile runs the calls that it depends on.
    pub fn wait(self: &Arc<Self>, limit: &mut Limit) -> Result<(), WaitError> {
        let (goal, mut path) = (Waiter::new(self), Vec::new());
        loop {
            let Waiter(node, _) = path.last().unwrap_or(&goal);
            if let Some(earlier) = node.pending_dependency() {
                path.push(Waiter::new(&earlier));
                continue;
            }
            if let Some(driver) = node.driver() {
                driver.notice_waiter();
                driver.drive(&|| node.is_done(), limit)?;
            }
            node.sleep(self, limit)?;
            if path.pop().is_none() || self.is_done() {
                return Ok(());
            }
        }
    }

    /// Sleeps until this node or `goal` is done. The end of `goal` is noticed only at the next look
    /// at the limit.
    fn sleep(&self, goal: &Self, limit: &mut Limit) -> Result<(), WaitError> {
        while !self.is_done() && !goal.is_done() {
            let max_sleep = limit.look()?;
            let mut state = self.state.lock();
            if !self.is_done() {
                state.has_sleepers = true;
                drop(self.ended.wait(state, max_sleep));
            }
        }
        Ok(())
    }
}

impl State {
    fn outcome(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.error.clone()))
    }
}

impl Failure {
    fn new(error: Error, unwritten: Option<Box<dyn Any + Send>>) -> Arc<Self> {
        Arc::new(Self {
            error,
            reported_at: AtomicU64::new(u64::MAX),
            is_harmless: AtomicBool::new(unwritten.is_some()),
            unwritten: Mutex::new(unwritten),
        })
    }

    fn is_harmless(&self) -> bool {
        self.is_harmless.load(Ordering::Relaxed)
    }

    fn note_reported(&self) {
        self.reported_at.fetch_min(SERIAL.load(Ordering::Relaxed), Ordering::Relaxed);
        // Dropped under no lock, since freeing a buffer may run the user's code.
        let _unwritten = self.unwritten.lock().take();
    }

    fn is_reported(&self) -> bool {
        self.reported_at() != u64::MAX
    }

    fn reported_at(&self) -> u64 {
        self.reported_at.load(Ordering::Relaxed)
    }
}
