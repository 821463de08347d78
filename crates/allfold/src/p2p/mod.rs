//! A group's sends and receives: matching them in order, and moving them all side by side.

mod device_staging;
mod owner;
mod quick;
mod transfer;

pub(crate) use transfer::{Direction, Envelope};

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use allfold_kernels::DType;
use allfold_proto::membership::Departure;

use crate::error::{Error, ErrorKind, Result};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::task::Task;
use crate::memory::{BadRange, Lent, Span};
use crate::runtime::op_queue::{Advance, OpQueue, PendingOps, Stall};
use crate::stream::{Cut, Limit};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Mutex, Ordering};
use crate::transport::{Channel, Frame, Pipe, Track};
use owner::Owner;
use transfer::{ACCEPT, CHUNK, EAGER, OFFER, Outlet, State, Transfer};

/// Frames read from one peer in one pass.
const FRAMES_PER_PASS: usize = 4;

/// How long the watch thread waits for the table, before it leaves the calls for its next tick.
const TABLE_PATIENCE: Duration = Duration::from_millis(20);

pub(crate) struct Transfers {
    table: Mutex<Table>,
    /// Async calls that found the table taken, whose holder may be held up in the CUDA driver.
    arrivals: Mutex<Vec<(Envelope, Task)>>,
    has_arrivals: AtomicBool,
    /// Counts the uses of the table, so that a busy one can be told from one that is held up.
    uses: AtomicU64,
    /// That count when the watch thread last missed the table, and for how long it has been so.
    unseen: Mutex<(u64, Duration)>,
    async_calls: AtomicUsize,
    awaits_device: AtomicBool,
}

struct Table {
    /// In the order of their calls.
    transfers: Vec<Transfer>,
    next_id: u64,
    outlets: Vec<Outlet>,
    inlets: Vec<Inlet>,
    /// Where a receive from any rank looks first. It moves on, so that no sender starves.
    first_source: usize,
    /// The transfers that are gated in this pass.
    gated: Vec<Envelope>,
    /// The seats whose bells have to ring after this pass.
    stirred: Vec<bool>,
}

/// One peer's eager messages and offers that were in the way of later frames, and their bodies.
struct Inlet {
    early: VecDeque<Frame>,
    bodies: Vec<u8>,
}

impl Transfers {
    pub fn new(group: &GroupState) -> Self {
        // Room for all that the eager budget allows. Pages that are never used take no memory.
        let inlet = |pipe: &Pipe| {
            let bytes = pipe.local_rank().map_or(0, |_| pipe.budget_bytes(&group.mailboxes));
            Inlet { early: VecDeque::with_capacity(bytes / 64), bodies: Vec::with_capacity(bytes) }
        };
        let pipes = group.pipes(Track::Transfers);
        Self {
            table: Mutex::new(Table {
                transfers: Vec::with_capacity(16),
                next_id: 0,
                inlets: pipes.iter().map(inlet).collect(),
                outlets: pipes.into_iter().map(Outlet::new).collect(),
                first_source: 0,
                gated: Vec::with_capacity(16),
                stirred: vec![false; group.mailboxes.len()],
            }),
            arrivals: Mutex::default(),
            has_arrivals: AtomicBool::new(false),
            uses: AtomicU64::new(0),
            unseen: Mutex::default(),
            async_calls: AtomicUsize::new(0),
            awaits_device: AtomicBool::new(false),
        }
    }

    /// Whether every eager message has reached its receive, or its receiver has gone.
    pub fn is_all_delivered(&self, group: &GroupState) -> bool {
        let table = self.table.lock();
        group.others().all(|rank| {
            let Outlet { pipe, eager_bytes, .. } = &table.outlets[rank];
            pipe.has_receipts(&group.mailboxes, *eager_bytes) || group.is_absent(rank)
        })
    }

    /// Before anything else is added to the table, so that calls keep their order.
    #[inline]
    fn admit<'a>(&self, table: &'a mut Table, group: &GroupState) -> &'a mut Table {
        if self.has_arrivals.load(Ordering::SeqCst) {
            let mut arrivals = self.arrivals.lock();
            self.has_arrivals.store(false, Ordering::SeqCst);
            for (envelope, task) in arrivals.drain(..) {
                table.add(group, envelope, Owner::of(task));
            }
        }
        table
    }

    /// Under the table's lock.
    #[inline]
    fn note_use(&self) {
        self.uses.store(self.uses.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    /// Returns whether anything changed.
    fn pass(&self, table: &mut Table, group: &GroupState) -> bool {
        self.note_use();
        self.admit(table, group);
        table.transfers.iter_mut().for_each(|transfer| transfer.owner.look_at_device());
        let mut moved = table.pass(group);
        if group.is_alarmed() && !moved {
            moved = table.check_absences(group);
        }
        let mut awaits_device = false;
        for transfer in &mut table.transfers {
            transfer.log(group);
            moved |= transfer.settle(group);
            awaits_device |= transfer.owner.awaits_device();
        }
        self.awaits_device.store(awaits_device, Ordering::Relaxed);
        if moved {
            let is_ended = |transfer: &mut Transfer| {
                matches!(
                    (&transfer.state, &transfer.owner),
                    (State::Ended(_), Owner::Task(_, None))
                )
            };
            for transfer in table.transfers.extract_if(.., is_ended) {
                conclude(transfer);
                self.async_calls.fetch_sub(1, Ordering::SeqCst);
            }
            table.stirred[group.local_rank] = true;
            let stirred = table.stirred.iter_mut().enumerate();
            group.ring(
                Channel::Transfers,
                stirred.filter_map(|(local_rank, is)| std::mem::take(is).then_some(local_rank)),
            );
        }
        moved
    }
}

/// Returns the outcome of a blocking call that has ended; that of an async one goes to its `Work`.
fn conclude(transfer: Transfer) -> Option<Result<usize>> {
    let Transfer { envelope, owner, state: State::Ended(outcome), .. } = transfer else {
        return None;
    };
    let is_recv = envelope.direction == Direction::Recv;
    if is_recv && envelope.dtype == DType::Bool {
        owner.span().make_bools_valid();
    }
    let peer = envelope.peer.unwrap_or(0);
    let Owner::Task(task, _) = owner else {
        return Some(outcome.map(|()| peer));
    };
    if is_recv && outcome.is_ok() {
        let _ = task.node.source.set(peer);
    }
    task.finish(outcome);
    None
}

fn stir(stirred: &mut [bool], pipe: &Pipe) {
    if let Some(local_rank) = pipe.local_rank() {
        stirred[local_rank] = true;
    }
}

impl Table {
    fn add(&mut self, group: &GroupState, envelope: Envelope, owner: Owner) -> u64 {
        self.next_id += 1;
        self.transfers.push(Transfer::new(group, self.next_id, envelope, owner));
        self.next_id
    }

    /// A transfer that nothing waits for is not late, however long ago it was posted.
    fn age(&mut self, group: &GroupState, older: Duration) {
        for transfer in &mut self.transfers {
            let age = transfer.age.map_or(Duration::ZERO, |age| age + older);
            transfer.age = transfer.owner.is_awaited().then_some(age);
            if let Some((peer, age)) = transfer.envelope.peer.zip(transfer.age)
                && transfer.is_running()
            {
                group.watch_if_overdue(peer, age);
            }
        }
    }

    fn pass(&mut self, group: &GroupState) -> bool {
        // Read first: what a peer delivered before its verdict is then still taken in.
        let is_over = group.is_over();
        let may_touch_peers = !is_over || !group.has_stopped(group.rank, Channel::Transfers);
        let moved = match may_touch_peers {
            true => {
                let move_all = || self.move_all(group).map_err(|it| Failed::rejecting(group, it));
                Failed::on_panic(group, move_all).unwrap_or_else(|Failed| self.fail_all(group))
            }
            false => false,
        };
        moved || is_over && self.fail_all(group)
    }

    fn move_all(&mut self, group: &GroupState) -> Result<bool, BadRange> {
        let mut moved = self.open_gates(group)?;
        let size = group.size();
        for from in (self.first_source..size).chain(0..self.first_source) {
            for _ in 0..FRAMES_PER_PASS {
                if !self.read_frame(group, from)? {
                    break;
                }
                (moved, self.first_source) = (true, (from + 1) % size);
                stir(&mut self.stirred, &self.outlets[from].pipe);
            }
        }
        self.outlets.iter_mut().for_each(|outlet| outlet.is_jammed = false);
        for transfer in &mut self.transfers {
            if let Some(to) = transfer.envelope.peer
                && transfer.write(group, &mut self.outlets[to])?
            {
                moved = true;
                stir(&mut self.stirred, &self.outlets[to].pipe);
            }
        }
        Ok(moved)
    }

    fn open_gates(&mut self, group: &GroupState) -> Result<bool, BadRange> {
        let mut moved = false;
        self.gated.clear();
        for index in 0..self.transfers.len() {
            let transfer = &mut self.transfers[index];
            if !matches!(transfer.state, State::Gated) {
                continue;
            }
            let envelope = transfer.envelope;
            let clearance = match self.gated.iter().any(|it| it.competes_with(&envelope)) {
                true => None,
                false => transfer.owner.start(group, &envelope),
            };
            let Some(clearance) = clearance else {
                self.gated.push(envelope);
                continue;
            };
            moved = true;
            transfer.state =
                clearance.map_or_else(|error| State::Ended(Err(error)), |()| State::Open);
            match (envelope.direction, envelope.peer) {
                (Direction::Recv, _) => self.take_early_message(group, index)?,
                // An eager send would succeed without ever hearing from the receiver.
                (Direction::Send, Some(to)) if group.is_alarmed() && group.is_absent(to) => {
                    group.declare_absent(to);
                    transfer.fail(group);
                }
                (Direction::Send, _) => {}
            }
        }
        Ok(moved)
    }

    fn take_early_message(&mut self, group: &GroupState, index: usize) -> Result<(), BadRange> {
        let transfer = &mut self.transfers[index];
        for from in (self.first_source..group.size()).chain(0..self.first_source) {
            let Inlet { early, bodies, .. } = &mut self.inlets[from];
            let Some(position) = early.iter().position(|frame| transfer.wants(from, frame)) else {
                continue;
            };
            let start: usize = early.range(..position).map(|frame| frame.body_bytes as usize).sum();
            let frame = early.remove(position).ok_or(BadRange)?;
            let body = bodies.drain(start..start + frame.body_bytes as usize);
            let pipe = &mut self.outlets[from].pipe;
            stir(&mut self.stirred, pipe);
            return transfer
                .take(group, from, (&frame, pipe), |_, to| Span::of(body.as_slice()).copy_to(to));
        }
        Ok(())
    }

    /// Handles the next frame from a rank, unless no transfer is waiting for anything from it.
    fn read_frame(&mut self, group: &GroupState, from: usize) -> Result<bool, BadRange> {
        let involves = |transfer: &Transfer| {
            transfer.is_running() && transfer.envelope.peer.is_none_or(|peer| peer == from)
        };
        let listens = |transfer: &Transfer| {
            // A send that is about to leave eagerly has no business with incoming frames.
            let is_leaving = matches!(
                (&transfer.state, transfer.envelope.direction),
                (State::Open, Direction::Send)
            );
            involves(transfer) && (!is_leaving || self.outlets[from].is_jammed)
        };
        if !self.transfers.iter().any(listens) {
            return Ok(false);
        }
        let pipe = &mut self.outlets[from].pipe;
        let Some(frame) = pipe.peek(&group.mailboxes)? else {
            return Ok(false);
        };
        if frame.kind != CHUNK && !pipe.has_body() {
            return Ok(false);
        }
        let read_whole = |pipe: &mut Pipe, to: Span<'_>| {
            pipe.read(&group.mailboxes, to)?.then_some(()).ok_or(BadRange)
        };
        let send_id = frame.words[2];
        let mut transfers = self.transfers.iter_mut().filter(|transfer| involves(transfer));
        match frame.kind {
            EAGER | OFFER => match transfers.find(|transfer| transfer.wants(from, &frame)) {
                Some(transfer) => transfer.take(group, from, (&frame, pipe), read_whole)?,
                None => {
                    let budget = pipe.budget_bytes(&group.mailboxes);
                    read_whole(pipe, self.inlets[from].keep(frame, budget)?)?;
                }
            },
            ACCEPT => {
                let send = transfers.find(|t| t.id == send_id && matches!(t.state, State::Offered));
                send.ok_or(BadRange)?.start_streaming(group, &frame, pipe);
                read_whole(pipe, Span::EMPTY)?;
            }
            CHUNK => {
                let recv = transfers.find(|transfer| {
                    transfer.envelope.direction == Direction::Recv
                        && matches!(&transfer.state, State::Streaming(flow) if flow.send_id == send_id)
                });
                return recv.ok_or(BadRange)?.take_chunk(group, from, &frame, pipe);
            }
            _ => return Err(BadRange),
        }
        Ok(true)
    }

    /// Declares a verdict if a transfer needs a rank that is absent. Returns whether anything moved.
    #[cold]
    fn check_absences(&mut self, group: &GroupState) -> bool {
        let has_left = |rank| group.departure(rank).is_some_and(Departure::has_left);
        let is_over = |rank| group.is_absent(rank) && group.has_no_transfer_on_its_way(rank);
        let missed = |transfer: &Transfer| match transfer.envelope.peer {
            Some(peer) if self.outlets[peer].is_jammed && group.is_absent(peer) => Some(peer),
            Some(peer) if is_over(peer) => Some(peer),
            Some(peer) => group.absent_along_with(peer),
            // Any rank may be the one to send. Those that left in good order have nothing more to say.
            None if group.others().all(|rank| has_left(rank) && is_over(rank)) => {
                group.others().next()
            }
            None => group.others().find(|&rank| !has_left(rank) && is_over(rank)),
        };
        let running = self.transfers.iter().filter(|transfer| transfer.is_running());
        let Some(rank) = running.filter_map(missed).next() else {
            return false;
        };
        // It may have delivered its part between our last look and its end.
        if self.pass(group) {
            return true;
        }
        // Or what it has delivered may be waiting for room on our GPU.
        let is_landing = |Transfer { envelope, owner, .. }: &Transfer| {
            (envelope.direction, envelope.peer) == (Direction::Recv, Some(rank))
                && owner.is_device_busy()
        };
        if self.transfers.iter().any(is_landing) {
            return false;
        }
        group.declare_absent(rank);
        self.fail_all(group);
        true
    }

    fn fail_all(&mut self, group: &GroupState) -> bool {
        // A GPU that is busy may be reading a sender's depot. `stop_if_idle` then comes later.
        if !self.transfers.iter().any(|transfer| transfer.owner.is_device_busy()) {
            group.stop(Channel::Transfers);
        }
        let unfinished = self.transfers.iter_mut().filter(|t| !matches!(t.state, State::Ended(_)));
        unfinished.map(|transfer| transfer.fail(group)).count() > 0
    }
}

impl Inlet {
    /// Returns where the body goes.
    fn keep(&mut self, frame: Frame, budget: usize) -> Result<Span<'_>, BadRange> {
        let start = self.bodies.len();
        if start + frame.body_bytes as usize > budget {
            return Err(BadRange);
        }
        self.bodies.resize(start + frame.body_bytes as usize, 0);
        self.early.push_back(frame);
        Ok(Span::of_mut(&mut self.bodies[start..]))
    }
}

impl PendingOps for Transfers {
    const CHANNEL: Channel = Channel::Transfers;

    fn advance(&self, group: &GroupState) -> Advance {
        match self.pass(&mut self.table.lock(), group) {
            true => Advance::Moved,
            false if self.has_async_calls() => Advance::Stuck,
            false => Advance::Done,
        }
    }

    fn has_async_calls(&self) -> bool {
        self.async_calls.load(Ordering::SeqCst) > 0
    }

    fn awaits_device(&self) -> bool {
        self.awaits_device.load(Ordering::Relaxed)
    }

    fn stall(&self, group: &GroupState, older: Duration) -> Option<Stall> {
        // Whoever has the table may be writing the record, or be held up in the CUDA driver. The
        // heartbeat must wait for neither.
        let start = Instant::now();
        let mut table = loop {
            match self.table.try_lock() {
                Some(table) => break table,
                None if group.is_over() => return None,
                None if start.elapsed() > TABLE_PATIENCE => {
                    let mut unseen = self.unseen.lock();
                    let uses = self.uses.load(Ordering::Relaxed);
                    if unseen.0 != uses {
                        *unseen = (uses, Duration::ZERO);
                        return None;
                    }
                    unseen.1 += older;
                    let (call, on) = (group.label("a send or receive", None), vec![group.rank]);
                    return Some(Stall {
                        id: 0,
                        call,
                        on,
                        age: unseen.1,
                        timeout: group.timeout(),
                    });
                }
                None => std::thread::yield_now(),
            }
        };
        if !older.is_zero() {
            table.age(group, older + std::mem::take(&mut self.unseen.lock().1));
        }
        let is_open =
            |t: &&Transfer| !matches!(t.state, State::Ended(_)) || t.owner.device().is_some();
        let oldest = table.transfers.iter().filter(is_open).min_by_key(|it| Reverse(it.age))?;
        let on = match oldest.envelope.peer {
            _ if oldest.owner.awaits_device() => vec![group.rank],
            Some(peer) if oldest.is_running() => vec![peer],
            None if oldest.is_running() && group.size() > 1 => group.others().collect(),
            _ => vec![group.rank],
        };
        Some(Stall {
            id: oldest.id,
            call: oldest.envelope.label(group),
            on,
            age: oldest.age.unwrap_or_default(),
            timeout: oldest.age.map_or(Duration::MAX, |_| group.timeout()),
        })
    }

    fn listen(&self, group: &GroupState) -> bool {
        let (table, Some(multi_host)) = (self.table.lock(), &group.multi_host) else {
            return false;
        };
        let waker = &multi_host.wakers[Channel::Transfers as usize];
        let running = table.transfers.iter().filter(|transfer| transfer.is_running());
        let ranks = running.flat_map(|transfer| {
            transfer.envelope.peer.map_or(0..group.size(), |peer| peer..peer + 1)
        });
        ranks.filter(|&rank| table.outlets[rank].pipe.listen(waker)).count() > 0
    }

    fn stop_if_idle(&self, group: &GroupState) {
        if self.table.try_lock().is_some_and(|table| table.transfers.is_empty()) {
            group.stop(Channel::Transfers);
        }
    }
}

impl OpQueue<Transfers> {
    /// Runs a blocking send or receive, and returns the peer.
    pub fn call(&self, envelope: Envelope, span: Span<'_>) -> Result<usize> {
        /// Takes the transfer out of the table, should this thread unwind. The receiver may still
        /// write to its slots, so it has to fail.
        struct Recall<'a>(&'a OpQueue<Transfers>, u64);
        impl Drop for Recall<'_> {
            fn drop(&mut self) {
                let &mut Self(OpQueue { group, pending, .. }, id) = self;
                group.abort("panicked in a send or a receive");
                let mut table = pending.table.lock();
                table.transfers.extract_if(.., |it| it.id == id).for_each(|mut it| it.fail(group));
            }
        }

        let group = &*self.group;
        if group.is_over() {
            return Err(group.error(&envelope.label(group)));
        }
        let mut table = self.pending.table.lock();
        self.pending.note_use();
        if !self.pending.has_async_calls()
            && let Some(peer) = table.move_at_once(group, envelope, span)
        {
            return Ok(peer);
        }
        // SAFETY: the transfer leaves the table before this function ends, by `step` or `Recall`.
        let lent = unsafe { Lent::new(span) };
        let id = self.pending.admit(&mut table, group).add(group, envelope, Owner::Caller(lent));
        drop(table);
        let recall = Recall(self, id);
        let mut outcome = None;
        let mut step = || {
            let mut table = self.pending.table.lock();
            let moved = self.pending.pass(&mut table, group);
            let is_ended = |t: &Transfer| t.id == id && matches!(t.state, State::Ended(_));
            match table.transfers.iter().position(is_ended) {
                Some(index) => outcome = conclude(table.transfers.remove(index)),
                None => return if moved { Advance::Moved } else { Advance::Stuck },
            }
            Advance::Done
        };
        let is_interrupted = step() != Advance::Done && self.block(step);
        std::mem::forget(recall);
        outcome.filter(|_| !is_interrupted).unwrap_or_else(|| {
            let message =
                format!("{} was interrupted, which aborts the group", envelope.label(group));
            Err(Error::new(ErrorKind::Interrupted, message))
        })
    }

    /// Waits for the async sends, each until its deadline.
    pub fn finish_sends(&self) -> Result<(), Cut> {
        if !self.pending.has_async_calls() {
            return Ok(());
        }
        let mut table = self.pending.table.lock();
        let transfers = self.pending.admit(&mut table, &self.group).transfers.iter();
        let sends = transfers.filter(|it| it.envelope.direction == Direction::Send);
        let nodes: Vec<_> = sends.filter_map(|it| it.owner.node().cloned()).collect();
        drop(table);
        nodes.iter().try_for_each(|node| node.wait(&mut Limit::none()))
    }

    /// Adds an async call, whose node must have been launched.
    pub fn submit(&self, envelope: Envelope, task: Task) {
        let (group, pending) = (&*self.group, &self.pending);
        pending.async_calls.fetch_add(1, Ordering::SeqCst);
        if let Some(mut table) = pending.table.try_lock() {
            pending.admit(&mut table, group).add(group, envelope, Owner::of(task));
        } else {
            let mut arrivals = pending.arrivals.lock();
            arrivals.push((envelope, task));
            pending.has_arrivals.store(true, Ordering::SeqCst);
        }
        self.notice_queued();
    }
}
