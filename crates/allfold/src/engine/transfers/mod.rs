//! A group's sends and receives: matching them in order, and moving them all side by side.

mod hold;
mod owner;
mod quick;
pub(super) mod transfer;

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::failed::Failed;
use super::lane::{Advance, Backlog, Lane, Stall};
use super::task::Task;
use super::team::Team;
use crate::buffer::{BadRange, Lent, Span};
use crate::element::DType;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{Channel, Frame, Pipe, Track};
use crate::member::Departure;
use crate::stream::{Cut, Limit};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Mutex, Ordering};
use owner::Owner;
use transfer::{ACCEPT, CHUNK, Direction, EAGER, Envelope, OFFER, Outlet, State, Transfer};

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
    pub fn new(team: &Team) -> Self {
        // Room for all that the eager budget allows. Pages that are never used take no memory.
        let inlet = |pipe: &Pipe| {
            let bytes = pipe.seat().map_or(0, |_| pipe.budget_bytes(&team.mailboxes));
            Inlet { early: VecDeque::with_capacity(bytes / 64), bodies: Vec::with_capacity(bytes) }
        };
        let pipes = team.pipes(Track::Transfers);
        Self {
            table: Mutex::new(Table {
                transfers: Vec::with_capacity(16),
                next_id: 0,
                inlets: pipes.iter().map(inlet).collect(),
                outlets: pipes.into_iter().map(Outlet::new).collect(),
                first_source: 0,
                gated: Vec::with_capacity(16),
                stirred: vec![false; team.mailboxes.len()],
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
    pub fn is_all_delivered(&self, team: &Team) -> bool {
        let table = self.table.lock();
        team.others().all(|rank| {
            let Outlet { pipe, eager_bytes, .. } = &table.outlets[rank];
            pipe.has_receipts(&team.mailboxes, *eager_bytes) || team.is_absent(rank)
        })
    }

    /// Before anything else is added to the table, so that calls keep their order.
    #[inline]
    fn admit<'a>(&self, table: &'a mut Table, team: &Team) -> &'a mut Table {
        if self.has_arrivals.load(Ordering::SeqCst) {
            let mut arrivals = self.arrivals.lock();
            self.has_arrivals.store(false, Ordering::SeqCst);
            for (envelope, task) in arrivals.drain(..) {
                table.add(team, envelope, Owner::of(task));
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
    fn pass(&self, table: &mut Table, team: &Team) -> bool {
        self.note_use();
        self.admit(table, team);
        table.transfers.iter_mut().for_each(|transfer| transfer.owner.look_at_device());
        let mut moved = table.pass(team);
        if team.is_alarmed() && !moved {
            moved = table.check_absences(team);
        }
        let mut awaits_device = false;
        for transfer in &mut table.transfers {
            transfer.log(team);
            moved |= transfer.settle(team);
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
            table.stirred[team.seat] = true;
            let stirred = table.stirred.iter_mut().enumerate();
            team.ring(
                Channel::Transfers,
                stirred.filter_map(|(seat, is)| std::mem::take(is).then_some(seat)),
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
    if let Some(seat) = pipe.seat() {
        stirred[seat] = true;
    }
}

impl Table {
    fn add(&mut self, team: &Team, envelope: Envelope, owner: Owner) -> u64 {
        self.next_id += 1;
        self.transfers.push(Transfer::new(team, self.next_id, envelope, owner));
        self.next_id
    }

    /// A transfer that nothing waits for is not late, however long ago it was posted.
    fn age(&mut self, team: &Team, older: Duration) {
        for transfer in &mut self.transfers {
            let age = transfer.age.map_or(Duration::ZERO, |age| age + older);
            transfer.age = transfer.owner.is_awaited().then_some(age);
            if let Some((peer, age)) = transfer.envelope.peer.zip(transfer.age)
                && transfer.is_running()
            {
                team.watch_if_overdue(peer, age);
            }
        }
    }

    fn pass(&mut self, team: &Team) -> bool {
        // Read first: what a peer delivered before its verdict is then still taken in.
        let is_over = team.is_over();
        let may_touch_peers = !is_over || !team.has_stopped(team.rank, Channel::Transfers);
        let moved = match may_touch_peers {
            true => {
                let move_all = || self.move_all(team).map_err(|it| Failed::rejecting(team, it));
                Failed::on_panic(team, move_all).unwrap_or_else(|Failed| self.fail_all(team))
            }
            false => false,
        };
        moved || is_over && self.fail_all(team)
    }

    fn move_all(&mut self, team: &Team) -> Result<bool, BadRange> {
        let mut moved = self.open_gates(team)?;
        let size = team.size();
        for from in (self.first_source..size).chain(0..self.first_source) {
            for _ in 0..FRAMES_PER_PASS {
                if !self.read_frame(team, from)? {
                    break;
                }
                (moved, self.first_source) = (true, (from + 1) % size);
                stir(&mut self.stirred, &self.outlets[from].pipe);
            }
        }
        self.outlets.iter_mut().for_each(|outlet| outlet.is_jammed = false);
        for transfer in &mut self.transfers {
            if let Some(to) = transfer.envelope.peer
                && transfer.write(team, &mut self.outlets[to])?
            {
                moved = true;
                stir(&mut self.stirred, &self.outlets[to].pipe);
            }
        }
        Ok(moved)
    }

    fn open_gates(&mut self, team: &Team) -> Result<bool, BadRange> {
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
                false => transfer.owner.start(team, &envelope),
            };
            let Some(clearance) = clearance else {
                self.gated.push(envelope);
                continue;
            };
            moved = true;
            transfer.state =
                clearance.map_or_else(|error| State::Ended(Err(error)), |()| State::Open);
            match (envelope.direction, envelope.peer) {
                (Direction::Recv, _) => self.take_early_message(team, index)?,
                // An eager send would succeed without ever hearing from the receiver.
                (Direction::Send, Some(to)) if team.is_alarmed() && team.is_absent(to) => {
                    team.declare_absent(to);
                    transfer.fail(team);
                }
                (Direction::Send, _) => {}
            }
        }
        Ok(moved)
    }

    fn take_early_message(&mut self, team: &Team, index: usize) -> Result<(), BadRange> {
        let transfer = &mut self.transfers[index];
        for from in (self.first_source..team.size()).chain(0..self.first_source) {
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
                .take(team, from, (&frame, pipe), |_, to| Span::of(body.as_slice()).copy_to(to));
        }
        Ok(())
    }

    /// Handles the next frame from a rank, unless no transfer is waiting for anything from it.
    fn read_frame(&mut self, team: &Team, from: usize) -> Result<bool, BadRange> {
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
        let Some(frame) = pipe.peek(&team.mailboxes)? else {
            return Ok(false);
        };
        if frame.kind != CHUNK && !pipe.has_body() {
            return Ok(false);
        }
        let read_whole = |pipe: &mut Pipe, to: Span<'_>| {
            pipe.read(&team.mailboxes, to)?.then_some(()).ok_or(BadRange)
        };
        let send_id = frame.words[2];
        let mut transfers = self.transfers.iter_mut().filter(|transfer| involves(transfer));
        match frame.kind {
            EAGER | OFFER => match transfers.find(|transfer| transfer.wants(from, &frame)) {
                Some(transfer) => transfer.take(team, from, (&frame, pipe), read_whole)?,
                None => {
                    let budget = pipe.budget_bytes(&team.mailboxes);
                    read_whole(pipe, self.inlets[from].keep(frame, budget)?)?;
                }
            },
            ACCEPT => {
                let send = transfers.find(|t| t.id == send_id && matches!(t.state, State::Offered));
                send.ok_or(BadRange)?.start_streaming(team, &frame, pipe);
                read_whole(pipe, Span::EMPTY)?;
            }
            CHUNK => {
                let recv = transfers.find(|transfer| {
                    transfer.envelope.direction == Direction::Recv
                        && matches!(&transfer.state, State::Streaming(flow) if flow.send_id == send_id)
                });
                return recv.ok_or(BadRange)?.take_chunk(team, from, &frame, pipe);
            }
            _ => return Err(BadRange),
        }
        Ok(true)
    }

    /// Declares a verdict if a transfer needs a rank that is absent. Returns whether anything moved.
    #[cold]
    fn check_absences(&mut self, team: &Team) -> bool {
        let has_left = |rank| team.departure(rank).is_some_and(Departure::has_left);
        let is_over = |rank| team.is_absent(rank) && team.has_no_transfer_on_its_way(rank);
        let missed = |transfer: &Transfer| match transfer.envelope.peer {
            Some(peer) if self.outlets[peer].is_jammed && team.is_absent(peer) => Some(peer),
            Some(peer) if is_over(peer) => Some(peer),
            Some(peer) => team.absent_along_with(peer),
            // Any rank may be the one to send. Those that left in good order have nothing more to say.
            None if team.others().all(|rank| has_left(rank) && is_over(rank)) => {
                team.others().next()
            }
            None => team.others().find(|&rank| !has_left(rank) && is_over(rank)),
        };
        let running = self.transfers.iter().filter(|transfer| transfer.is_running());
        let Some(rank) = running.filter_map(missed).next() else {
            return false;
        };
        // It may have delivered its part between our last look and its end.
        if self.pass(team) {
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
        team.declare_absent(rank);
        self.fail_all(team);
        true
    }

    fn fail_all(&mut self, team: &Team) -> bool {
        // A GPU that is busy may be reading a sender's depot. `stop_if_idle` then comes later.
        if !self.transfers.iter().any(|transfer| transfer.owner.is_device_busy()) {
            team.stop(Channel::Transfers);
        }
        let unfinished = self.transfers.iter_mut().filter(|t| !matches!(t.state, State::Ended(_)));
        unfinished.map(|transfer| transfer.fail(team)).count() > 0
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

impl Backlog for Transfers {
    const CHANNEL: Channel = Channel::Transfers;

    fn advance(&self, team: &Team) -> Advance {
        match self.pass(&mut self.table.lock(), team) {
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

    fn stall(&self, team: &Team, older: Duration) -> Option<Stall> {
        // Whoever has the table may be writing the record, or be held up in the CUDA driver. The
        // heartbeat must wait for neither.
        let start = Instant::now();
        let mut table = loop {
            match self.table.try_lock() {
                Some(table) => break table,
                None if team.is_over() => return None,
                None if start.elapsed() > TABLE_PATIENCE => {
                    let mut unseen = self.unseen.lock();
                    let uses = self.uses.load(Ordering::Relaxed);
                    if unseen.0 != uses {
                        *unseen = (uses, Duration::ZERO);
                        return None;
                    }
                    unseen.1 += older;
                    let (call, on) = (team.label("a send or receive", None), vec![team.rank]);
                    return Some(Stall { id: 0, call, on, age: unseen.1, timeout: team.timeout() });
                }
                None => std::thread::yield_now(),
            }
        };
        if !older.is_zero() {
            table.age(team, older + std::mem::take(&mut self.unseen.lock().1));
        }
        let is_open =
            |t: &&Transfer| !matches!(t.state, State::Ended(_)) || t.owner.device().is_some();
        let oldest = table.transfers.iter().filter(is_open).min_by_key(|it| Reverse(it.age))?;
        let on = match oldest.envelope.peer {
            _ if oldest.owner.awaits_device() => vec![team.rank],
            Some(peer) if oldest.is_running() => vec![peer],
            None if oldest.is_running() && team.size() > 1 => team.others().collect(),
            _ => vec![team.rank],
        };
        Some(Stall {
            id: oldest.id,
            call: oldest.envelope.label(team),
            on,
            age: oldest.age.unwrap_or_default(),
            timeout: oldest.age.map_or(Duration::MAX, |_| team.timeout()),
        })
    }

    fn listen(&self, team: &Team) -> bool {
        let (table, Some(spread)) = (self.table.lock(), &team.spread) else { return false };
        let waker = &spread.wakers[Channel::Transfers as usize];
        let running = table.transfers.iter().filter(|transfer| transfer.is_running());
        let ranks = running.flat_map(|transfer| {
            transfer.envelope.peer.map_or(0..team.size(), |peer| peer..peer + 1)
        });
        ranks.filter(|&rank| table.outlets[rank].pipe.listen(waker)).count() > 0
    }

    fn stop_if_idle(&self, team: &Team) {
        if self.table.try_lock().is_some_and(|table| table.transfers.is_empty()) {
            team.stop(Channel::Transfers);
        }
    }
}

impl Lane<Transfers> {
    /// Runs a blocking send or receive, and returns the peer.
    pub fn call(&self, envelope: Envelope, span: Span<'_>) -> Result<usize> {
        /// Takes the transfer out of the table, should this thread unwind. The receiver may still
        /// write to its slots, so it has to fail.
        struct Recall<'a>(&'a Lane<Transfers>, u64);
        impl Drop for Recall<'_> {
            fn drop(&mut self) {
                let &mut Self(Lane { team, backlog, .. }, id) = self;
                team.abort("panicked in a send or a receive");
                let mut table = backlog.table.lock();
                table.transfers.extract_if(.., |it| it.id == id).for_each(|mut it| it.fail(team));
            }
        }

        let team = &*self.team;
        if team.is_over() {
            return Err(team.error(&envelope.label(team)));
        }
        let mut table = self.backlog.table.lock();
        self.backlog.note_use();
        if !self.backlog.has_async_calls()
            && let Some(peer) = table.move_at_once(team, envelope, span)
        {
            return Ok(peer);
        }
        // SAFETY: the transfer leaves the table before this function ends, by `step` or `Recall`.
        let lent = unsafe { Lent::new(span) };
        let id = self.backlog.admit(&mut table, team).add(team, envelope, Owner::Caller(lent));
        drop(table);
        let recall = Recall(self, id);
        let mut outcome = None;
        let mut step = || {
            let mut table = self.backlog.table.lock();
            let moved = self.backlog.pass(&mut table, team);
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
                format!("{} was interrupted, which aborts the group", envelope.label(team));
            Err(Error::new(ErrorKind::Interrupted, message))
        })
    }

    /// Waits for the async sends, each until its deadline.
    pub fn finish_sends(&self) -> Result<(), Cut> {
        if !self.backlog.has_async_calls() {
            return Ok(());
        }
        let mut table = self.backlog.table.lock();
        let transfers = self.backlog.admit(&mut table, &self.team).transfers.iter();
        let sends = transfers.filter(|it| it.envelope.direction == Direction::Send);
        let nodes: Vec<_> = sends.filter_map(|it| it.owner.node().cloned()).collect();
        drop(table);
        nodes.iter().try_for_each(|node| node.wait(&mut Limit::none()))
    }

    /// Adds an async call, whose node must have been launched.
    pub fn submit(&self, envelope: Envelope, task: Task) {
        let (team, backlog) = (&*self.team, &self.backlog);
        backlog.async_calls.fetch_add(1, Ordering::SeqCst);
        if let Some(mut table) = backlog.table.try_lock() {
            backlog.admit(&mut table, team).add(team, envelope, Owner::of(task));
        } else {
            let mut arrivals = backlog.arrivals.lock();
            arrivals.push((envelope, task));
            backlog.has_arrivals.store(true, Ordering::SeqCst);
        }
        self.notice_queued();
    }
}
