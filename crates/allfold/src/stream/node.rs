//! One item of a stream, and the items that it waits for.
//!
//! A node is *gated* until all that it comes after has ended, then *ready*, then *done*. A failure
//! passes along those edges, so that nothing runs on the output of something that failed.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::Instant;

use super::limit::{Cut, Limit};
use super::position::Place;
use crate::error::{Error, Result};
use crate::sync::{AtomicU8, AtomicU64, AtomicUsize, Condvar, Mutex, Ordering};
use crate::sys::fork::Birth;
use crate::worker::{Job, Worker};

/// Numbers the nodes in the order in which they were made.
static SERIAL: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);

const GATED: u8 = 0;
const READY: u8 = 1;
const DONE: u8 = 2;

/// Whatever runs a call. Threads that wait for the call lend themselves to it.
pub(crate) trait Driver: Send + Sync {
    /// One of its nodes became ready. Must take no lock.
    fn notice_ready(&self);
    /// The program is about to wait for one of its nodes.
    fn notice_waiter(&self);
    /// Does what can be done without waiting.
    fn poll(&self);
    fn drive(&self, node: &Node, limit: &mut Limit) -> Result<(), Cut>;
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
pub(crate) struct Family {
    /// The threads for user code. They are apart so that a callback may wait for a closure, and
    /// either may block on a future.
    closures: Worker,
    callbacks: Worker,
    wakers: Worker,
    /// The first failure that the program has not seen.
    failure: Mutex<Option<Arc<Failure>>>,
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
}

#[derive(PartialEq, Eq)]
enum Opened {
    /// It has other gates, or has given up its turn.
    NotReady,
    Ready,
    /// Nothing is left to run, so the caller completes the node.
    Ended,
}

type Callback = Box<dyn FnOnce(Result<()>) + Send>;

pub(crate) struct Node {
    pub label: Label,
    pub place: Place,
    pub kind: Kind,
    pub birth: Birth,
    /// The sender, for a receive.
    pub source: OnceLock<usize>,
    serial: u64,
    family: Arc<Family>,
    status: AtomicU8,
    waiters: AtomicUsize,
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    earlier: Vec<Arc<Node>>,
    later: Vec<Arc<Node>>,
    /// Earlier nodes that have not ended, plus one until `launch`.
    gates: usize,
    failure: Option<Arc<Failure>>,
    finished: bool,
    job: Option<Job>,
    callbacks: Vec<Callback>,
    wakers: Vec<Waker>,
    signals: Vec<Job>,
    has_sleepers: bool,
}

/// While this lives, its work counts as waited for.
pub struct Waiter(Arc<Node>);

impl Waiter {
    pub(crate) fn new(node: &Arc<Node>) -> Self {
        node.waiters.fetch_add(1, Ordering::Relaxed);
        Self(Arc::clone(node))
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Node {
    pub fn new(label: Label, place: Place, kind: Kind, family: Arc<Family>) -> Arc<Self> {
        Arc::new(Self {
            label,
            place,
            kind,
            birth: Birth::here(),
            source: OnceLock::new(),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            family,
            status: AtomicU8::new(GATED),
            waiters: AtomicUsize::new(0),
            state: Mutex::new(State { gates: 1, ..State::default() }),
            ended: Condvar::default(),
        })
    }

    /// Gates this node on an older one. Only before `launch`.
    pub fn come_after(self: &Arc<Self>, earlier: &Arc<Self>) {
        let mut theirs = earlier.state.lock();
        if !earlier.is_done() {
            theirs.later.push(Arc::clone(self));
            let mut ours = self.state.lock();
            ours.earlier.push(Arc::clone(earlier));
            ours.gates += 1;
        } else if theirs.failure.is_some() {
            self.inherit(&mut self.state.lock(), theirs.failure.as_ref());
        }
    }

    /// Takes on the stream's failure. Sends and receives are linked to other calls only while those
    /// hold their buffers, but must not go on with what a failed one left there.
    pub fn inherit_from_stream(&self) {
        let failure = self.family.failure.lock().clone();
        if failure.is_some() {
            self.inherit(&mut self.state.lock(), failure.as_ref());
        }
    }

    fn inherit(&self, state: &mut State, failure: Option<&Arc<Failure>>) {
        let applies = |failure: &&Arc<Failure>| self.serial < failure.reported_at();
        if state.failure.is_none() {
            state.failure = failure.filter(applies).cloned();
        }
    }

    /// Lets the node become ready. A closure's `job` must call `finish`. A call is handed to its
    /// driver after this.
    pub fn launch(self: &Arc<Self>, job: Option<Job>) {
        if job.is_some() {
            self.state.lock().job = job;
        }
        if self.open_gate(None) == Opened::Ended {
            self.complete();
        }
    }

    /// Records that the node will fail.
    pub fn fail(&self, error: Error) {
        let fresh = || Arc::new(Failure { error, reported_at: AtomicU64::new(u64::MAX) });
        let failure = Arc::clone(self.state.lock().failure.get_or_insert_with(fresh));
        let mut first = self.family.failure.lock();
        if first.as_ref().is_none_or(|first| first.is_reported()) {
            *first = Some(failure);
        }
    }

    /// Gives the node its outcome. One that is still gated keeps its turn, and ends when it comes,
    /// unless it [`gives_up_its_turn`](Self::gives_up_its_turn). Only the first outcome counts.
    pub fn finish(self: &Arc<Self>, outcome: Result<()>) {
        if let (Err(error), false) = (outcome, self.is_done()) {
            self.fail(error);
        }
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.finished, true) {
            return;
        }
        let is_ready = state.gates == 0 || self.gives_up_its_turn(&mut state);
        drop(state);
        if is_ready {
            self.complete();
        }
    }

    /// A call that has failed does not wait for closures and events, which may never end. Later
    /// items have gates of their own on those, but not on the calls before this one.
    fn gives_up_its_turn(&self, state: &mut State) -> bool {
        let is_call = |node: &Self| matches!(node.kind, Kind::Call(_));
        let gives_up = state.finished
            && state.failure.is_some()
            && is_call(self)
            && state.earlier.iter().all(|node| node.is_done() || !is_call(node));
        if gives_up {
            state.gates = 0;
            state.earlier.clear();
        }
        gives_up
    }

    fn open_gate(&self, failure: Option<&Arc<Failure>>) -> Opened {
        let mut state = self.state.lock();
        if state.gates == 0 {
            return Opened::NotReady;
        }
        self.inherit(&mut state, failure);
        state.gates -= 1;
        if state.gates > 0 && !self.gives_up_its_turn(&mut state) {
            return Opened::NotReady;
        }
        self.status.store(READY, Ordering::Release);
        state.earlier.clear();
        if state.finished || matches!(self.kind, Kind::Marker(_)) {
            return Opened::Ended;
        }
        let job = state.job.take();
        drop(state);
        if let Some(job) = job {
            self.family.closures.submit(job);
        }
        Opened::Ready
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
            self.family.wakers.submit(Box::new(|| waker.wake()));
        }
        for node in later {
            match node.open_gate(failure.as_ref()) {
                Opened::NotReady => {}
                Opened::Ready => node.driver().iter().for_each(|driver| driver.notice_ready()),
                Opened::Ended => unblocked.push(node),
            }
        }
    }

    fn call_back(&self, callback: Callback, state: &State) {
        let outcome = state.outcome();
        self.family.callbacks.submit(Box::new(|| callback(outcome)));
    }

    pub fn on_done(&self, callback: Callback) {
        let mut state = self.state.lock();
        if self.is_done() {
            self.call_back(callback, &state);
        } else {
            state.callbacks.push(callback);
        }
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

    /// Whether it holds up a [`Waiter`], a closure or a call, directly or through events. An event
    /// alone holds up nothing.
    pub fn is_awaited(&self) -> bool {
        let has_waiter = |node: &Self| node.waiters.load(Ordering::Relaxed) > 0;
        let (mut later, mut seen) = (self.state.lock().later.clone(), HashSet::new());
        while let Some(node) = later.pop() {
            if has_waiter(&node) || matches!(node.kind, Kind::Closure | Kind::Call(_)) {
                return true;
            }
            if seen.insert(node.serial) {
                later.extend_from_slice(&node.state.lock().later);
            }
        }
        has_waiter(self)
    }

    /// Done, with nothing left to pass on to later items.
    pub fn is_settled(&self) -> bool {
        self.is_done() && self.state.lock().failure.as_ref().is_none_or(|it| it.is_reported())
    }

    /// `None` while gated. Then whether to run, or the earlier failure to skip the item for.
    pub fn clearance(&self) -> Option<Result<()>> {
        (self.status.load(Ordering::Acquire) != GATED).then(|| self.state.lock().outcome())
    }

    /// Whether nothing but `running` holds this node back, if anything does.
    pub fn awaits_only(&self, running: &Arc<Self>) -> bool {
        let state = self.state.lock();
        let gates = state.earlier.iter().filter(|node| Arc::ptr_eq(node, running)).count();
        state.gates == gates && state.failure.is_none()
    }

    /// The outcome of a node that is done, for handing to the program.
    pub fn report(&self) -> Result<()> {
        let state = self.state.lock();
        if let Some(failure) = &state.failure {
            let now = SERIAL.load(Ordering::Relaxed);
            failure.reported_at.fetch_min(now, Ordering::Relaxed);
        }
        state.outcome()
    }

    pub fn driver(&self) -> Option<Arc<dyn Driver>> {
        match &self.kind {
            Kind::Call(driver) => driver.upgrade(),
            Kind::Marker(_) | Kind::Closure | Kind::DeviceWait => None,
        }
    }

    fn gate(&self) -> Option<Arc<Self>> {
        let state = self.state.lock();
        state.earlier.iter().find(|node| !node.is_done()).cloned()
    }

    /// The running item that this one is waiting for, or else this one.
    pub fn blocker(self: &Arc<Self>) -> Arc<Self> {
        let mut node = Arc::clone(self);
        while let Some(earlier) = node.gate() {
            node = earlier;
        }
        node
    }

    /// Waits until the node is done, and meanwhile runs the calls that it depends on.
    pub fn wait(self: &Arc<Self>, limit: &mut Limit) -> Result<(), Cut> {
        let (goal, mut path) = (Waiter::new(self), Vec::new());
        loop {
            let Waiter(node) = path.last().unwrap_or(&goal);
            if let Some(earlier) = node.gate() {
                path.push(Waiter::new(&earlier));
                continue;
            }
            if let Some(driver) = node.driver() {
                driver.notice_waiter();
                driver.drive(node, limit)?;
            }
            node.sleep(self, limit)?;
            if path.pop().is_none() || self.is_done() {
                return Ok(());
            }
        }
    }

    /// Until this node or `goal` is done. The second is noticed within a nap.
    fn sleep(&self, goal: &Self, limit: &mut Limit) -> Result<(), Cut> {
        while !self.is_done() && !goal.is_done() {
            let nap = limit.look()?;
            let mut state = self.state.lock();
            if !self.is_done() {
                state.has_sleepers = true;
                drop(self.ended.wait(state, nap));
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
    fn is_reported(&self) -> bool {
        self.reported_at() != u64::MAX
    }

    fn reported_at(&self) -> u64 {
        self.reported_at.load(Ordering::Relaxed)
    }
}
