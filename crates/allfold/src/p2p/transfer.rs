//! One send or receive. It takes the steps that `protocol` lists, by posting operations to its
//! peer's transport and jobs to its GPU.

use std::ops::Range;
use std::sync::Arc;

use allfold_kernels::DType;
use allfold_proto::call::describe_payload;
use allfold_proto::shm::tuning::CELL_BYTES;

use super::device_staging::{DeviceStaging, PINNED_SLOT_BYTES, SLOTS};
use super::envelope::{Direction, Envelope, Selector};
use super::open_calls::Awaits;
use super::peer_state::PeerState;
use super::protocol::{Announcement, DeviceStep, Kind, Phase, Step};
use super::status::Status;
use crate::error::{Error, Result};
use crate::executor::Fault;
use crate::group::GroupState;
use crate::memory::{BadRange, LentSpan, Span, Task};
use crate::record::Stopwatch;
use crate::stream::Node;
use crate::transport::{
    MOST_LOCAL_EAGER_BYTES, MOST_REMOTE_EAGER_BYTES, Operation, Transport, footprint,
};

/// A small blocking call on one host spins for this many passes before its stopwatch starts.
const UNTIMED_PASSES: u32 = 32;

/// Whose buffer a transfer uses.
#[allow(clippy::large_enum_variant, reason = "a box would add an allocation to each call")]
pub(crate) enum Owner {
    /// The slice of a blocking call.
    Caller(LentSpan),
    /// The borrowed buffer of an async call.
    Task(Task),
}

impl Owner {
    /// Empty if the buffer is on a GPU.
    fn span(&self) -> Span<'_> {
        match self {
            Self::Caller(lent) => lent.span(),
            Self::Task(task) if task.output.is_some() => task.output(),
            Self::Task(task) => task.input(),
        }
    }
}

pub(super) enum State {
    /// Held back by its stream, or by an earlier call that it competes with.
    Waiting,
    /// A small transfer of CUDA memory, at this step towards being ready for an eager message.
    Staging(DeviceStep),
    /// A receive that has no message yet.
    Unmatched,
    Running(Phase),
    /// A send whose bytes have yet to leave this host.
    Flushing,
    Ended(Result<()>),
}

/// How far one slot has got in the current phase. It takes every second chunk.
#[derive(Clone, Copy, Default)]
struct Cursor {
    chunk: usize,
    step: usize,
    /// Whether the transport or the GPU is working on the step.
    has_begun: bool,
}

pub(super) struct Transfer {
    id: u64,
    pub envelope: Envelope,
    owner: Owner,
    bytes: usize,
    /// Present as long as a GPU may have work on the buffer.
    staging: Option<Box<DeviceStaging>>,
    pub state: State,
    cursors: [Cursor; SLOTS],
    chunks: usize,
    chunk_bytes: usize,
    /// The number of its request to send. For a probe, the `arrival` of its message.
    number: u64,
    is_peer_on_device: bool,
    /// The body of a `ClearToSend` or an `Answer`.
    reply: [u8; 1],
    /// Whether it waits for something that sends no notification, so that each pass must poll it.
    pub is_polled: bool,
    /// Whether it is in the queue of held transfers, and in the table's list of those to visit.
    pub is_held: bool,
    pub is_listed: bool,
    /// Its peer and what it awaits, as the watch thread knows them.
    pub published: Option<(Option<usize>, Awaits)>,
    /// `None` once its end is in the flight recorder.
    stopwatch: Option<Stopwatch>,
    pub untimed_passes: u32,
}

/// The transfer and the slot of an operation's id.
pub(super) fn split_operation(id: u64) -> (u64, usize) {
    (id / SLOTS as u64, id as usize % SLOTS)
}

impl Transfer {
    #[inline(always)]
    pub fn new(group: &GroupState, id: u64, envelope: Envelope, owner: Owner) -> Self {
        let (bytes, device) = match &owner {
            Owner::Caller(lent) => (lent.span().len(), None),
            Owner::Task(task) => {
                let view = task.input_borrow().or(task.output.as_ref()).map(|it| it.view());
                view.map_or((0, None), |view| (view.bytes(), view.device()))
            }
        };
        let is_brief = matches!(owner, Owner::Caller(_)) && bytes <= CELL_BYTES;
        let spins = !group.is_oversubscribed
            && group.multi_host.is_none()
            && !group.flight_recorder.is_detailed();
        Self {
            id,
            envelope,
            owner,
            bytes,
            staging: device.map(DeviceStaging::new),
            state: State::Waiting,
            cursors: Default::default(),
            chunks: 0,
            chunk_bytes: 0,
            number: 0,
            is_peer_on_device: false,
            reply: [0],
            is_polled: false,
            is_held: false,
            is_listed: false,
            published: None,
            stopwatch: Some(Stopwatch::default()),
            untimed_passes: if is_brief && spins { UNTIMED_PASSES } else { 0 },
        }
    }

    /// `None` for a blocking call.
    pub fn node(&self) -> Option<&Arc<Node>> {
        if let Owner::Task(task) = &self.owner { Some(&task.node) } else { None }
    }

    fn is_send(&self) -> bool {
        self.envelope.direction == Direction::Send
    }

    /// Whether the GPU was working for it at the last poll.
    pub fn is_device_busy(&self) -> bool {
        self.staging.as_ref().is_some_and(|staging| staging.is_busy())
    }

    /// Whether it is a receive with no message, that nothing needs, such as one for a stop
    /// signal.
    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Unmatched) && self.node().is_some_and(|node| !node.is_needed())
    }

    pub fn awaits(&self) -> Awaits {
        match (&self.state, self.steps_left(0)) {
            (State::Waiting | State::Staging(_) | State::Ended(_), _) => Awaits::OwnWork,
            _ if self.is_polled && !self.staging.as_ref().is_some_and(|it| it.awaits_peer) => {
                Awaits::OwnWork
            }
            (_, [Step::Send(Kind::Eager | Kind::Request), ..]) => Awaits::Room,
            _ => Awaits::Peer,
        }
    }

    /// Returns true once the transfer is ready to be sent or matched, or has been skipped.
    pub fn prepare(&mut self, group: &GroupState) -> Result<bool, Fault> {
        let most_staged = match self.is_send() || group.multi_host.is_none() {
            true => MOST_LOCAL_EAGER_BYTES,
            false => MOST_REMOTE_EAGER_BYTES,
        };
        let Owner::Task(task) = &mut self.owner else { return Ok(true) };
        if let State::Waiting = self.state {
            match task.start() {
                None => return Ok(false),
                Some(Err(error)) => (self.state, self.staging) = (State::Ended(Err(error)), None),
                Some(Ok(())) if self.bytes > most_staged => {}
                Some(Ok(())) => self.state = State::Staging(DeviceStep::Pin),
            }
        }
        while let (&State::Staging(step), Some(staging)) = (&self.state, &mut self.staging) {
            if !staging.run(step, (group, group.rank), (task, 0..self.bytes), 0)? {
                return Ok(false);
            }
            if step == DeviceStep::Copy || self.envelope.direction == Direction::Recv {
                break;
            }
            self.state = State::Staging(DeviceStep::Copy);
        }
        Ok(true)
    }

    /// Chooses how a send that is prepared goes to its peer.
    pub fn announce(&mut self, peer: &mut PeerState) {
        peer.running += 1;
        // A long message can fill the receiver's window, and would then hold up the sends that follow
        // an async one.
        let is_blocking = matches!(self.owner, Owner::Caller(_));
        if (is_blocking || self.bytes <= MOST_LOCAL_EAGER_BYTES) && peer.may_be_eager(self.bytes) {
            peer.eager_bytes += footprint(self.bytes) as u64;
            return self.begin(Phase::Eager, self.bytes);
        }
        self.number = peer.requests_sent;
        peer.requests_sent += 1;
        self.begin(Phase::Rendezvous, self.bytes);
    }

    /// Matches this receive or probe with a message. If that is eager and not `is_stored`, its bytes are the
    /// next in the transport.
    pub fn accept(
        &mut self,
        group: &GroupState,
        (from, peer): (usize, &mut PeerState),
        message: Announcement,
        is_stored: bool,
    ) -> Result<(), Fault> {
        let Envelope { dtype, probe, .. } = self.envelope;
        if probe.is_none() && (message.dtype, message.bytes) != (dtype, self.bytes as u64) {
            let receive = format!("recv({})", describe_payload(dtype, self.bytes as u64));
            group.declare(Status::of(from, message).mismatch(group, receive));
            return Err(Fault::CallsDiffer);
        }
        peer.running += usize::from(self.envelope.peer.replace(from).is_none());
        self.envelope.tag = Selector::Tag(message.tag);
        if probe.is_some() {
            self.envelope.dtype = message.dtype;
            (self.bytes, self.number) = (message.bytes as usize, message.arrival);
            self.succeed(peer);
            return Ok(());
        }
        if message.kind != Kind::Eager {
            self.number = message.number;
            self.is_peer_on_device = message.kind == Kind::RequestFromDevice;
            self.begin(Phase::Rendezvous, self.bytes);
            return Ok(());
        }
        if self.bytes > peer.transport.most_eager_bytes() {
            return Err(Fault::BadRange);
        }
        self.begin(Phase::Eager, self.bytes);
        if is_stored {
            peer.stored.take(message.number, self.buffer(0)?)?;
            self.complete(0);
        }
        peer.transport.add_receipt(footprint(self.bytes) as u64);
        Ok(())
    }

    /// Even an empty message has one chunk.
    fn begin(&mut self, phase: Phase, chunk_bytes: usize) {
        self.chunks = if chunk_bytes >= self.bytes { 1 } else { self.bytes.div_ceil(chunk_bytes) };
        self.cursors = std::array::from_fn(|chunk| Cursor { chunk, ..Cursor::default() });
        (self.state, self.chunk_bytes) = (State::Running(phase), chunk_bytes);
    }

    /// The steps that a slot has left for its current chunk. Empty once it has no more chunks.
    #[inline(always)]
    fn steps_left(&self, slot: usize) -> &'static [Step] {
        match (&self.state, self.cursors[slot]) {
            (State::Running(phase), cursor) if cursor.chunk < self.chunks => {
                &phase.steps(self.envelope.direction)[cursor.step..]
            }
            _ => &[],
        }
    }

    fn chunk(&self, slot: usize) -> Range<usize> {
        let start = self.cursors[slot].chunk * self.chunk_bytes;
        start..start + self.chunk_bytes.min(self.bytes - start)
    }

    /// Takes all the steps that need no waiting. Returns whether there were any.
    pub fn advance(&mut self, group: &GroupState, peer: &mut PeerState) -> Result<bool, Fault> {
        let mut moved = false;
        while let (&State::Running(phase), Some(rank)) = (&self.state, self.envelope.peer) {
            self.is_polled = false;
            for slot in 0..SLOTS.min(self.chunks) {
                while self.step(group, (rank, peer), slot)? {
                    moved = true;
                }
            }
            if self.cursors.iter().any(|cursor| cursor.chunk < self.chunks) {
                break;
            }
            self.end_phase(phase, group.peers[rank].remote().is_none(), peer);
        }
        Ok(moved)
    }

    fn step(
        &mut self,
        group: &GroupState,
        (rank, peer): (usize, &mut PeerState),
        slot: usize,
    ) -> Result<bool, Fault> {
        let Some(&step) = self.steps_left(slot).first() else { return Ok(false) };
        match step {
            Step::Send(_) | Step::Recv(_) if self.cursors[slot].has_begun => return Ok(false),
            Step::Send(kind) => {
                peer.transport.post_send(self.operation(kind, slot));
                peer.posted_sends += 1;
            }
            Step::Recv(kind) => peer.transport.post_recv(self.operation(kind, slot)),
            Step::OnDevice(step) => {
                // After an error, the step must not count as under way.
                self.cursors[slot].has_begun = false;
                let chunk = self.chunk(slot);
                let has_ended = match (&mut self.staging, &self.owner) {
                    (Some(staging), Owner::Task(task)) => {
                        staging.run(step, (group, rank), (task, chunk), slot)?
                    }
                    _ => true,
                };
                if has_ended {
                    self.complete(slot);
                    return Ok(true);
                }
                self.is_polled = true;
            }
        }
        self.cursors[slot].has_begun = true;
        Ok(!matches!(step, Step::OnDevice(_)))
    }

    #[inline(always)]
    fn operation(&mut self, kind: Kind, slot: usize) -> Operation {
        let (tag, staging) = (self.envelope.tag.number().unwrap_or(0), self.staging.as_deref());
        let numbered = [self.number, self.cursors[slot].chunk as u64];
        let kind = match kind {
            Kind::Request if staging.is_some() => Kind::RequestFromDevice,
            kind => kind,
        };
        match kind {
            Kind::ClearToSend => self.reply = [staging.is_some().into()],
            Kind::Answer => self.reply = [staging.is_some_and(|it| it.pool.is_some()).into()],
            _ => {}
        }
        let (words, bytes) = match kind {
            Kind::Eager => ([tag, 0], self.bytes),
            Kind::Request | Kind::RequestFromDevice => ([tag, self.bytes as u64], 0),
            Kind::ClearToSend | Kind::Answer => (numbered, size_of_val(&self.reply)),
            Kind::Offer => (numbered, staging.map_or(0, |it| size_of_val(&it.offer))),
            Kind::Chunk => (numbered, self.chunk(slot).len()),
            Kind::Loan | Kind::Return => (numbered, 0),
        };
        let tag = kind.tag(self.envelope.dtype, words);
        Operation { id: self.id * SLOTS as u64 + slot as u64, tag, bytes }
    }

    /// The memory of the operation that a slot has posted.
    #[inline(always)]
    pub fn buffer(&mut self, slot: usize) -> Result<Span<'_>, BadRange> {
        let &[Step::Send(kind) | Step::Recv(kind), ..] = self.steps_left(slot) else {
            return Err(BadRange);
        };
        let chunk = self.chunk(slot);
        match (kind, self.staging.as_deref_mut()) {
            (Kind::Eager | Kind::Chunk, None) => self.owner.span().part(chunk.start, chunk.len()),
            (Kind::Eager | Kind::Chunk, Some(staging)) => staging.pinned(slot).part(0, chunk.len()),
            (Kind::Offer, Some(it)) => Ok(Span::of_mut(std::slice::from_mut(&mut it.offer))),
            _ => Ok(Span::of_mut(&mut self.reply)),
        }
    }

    /// Notes that a slot's step has ended.
    pub fn complete(&mut self, slot: usize) {
        let (steps, Cursor { chunk, step, .. }) = (self.steps_left(slot), self.cursors[slot]);
        let (chunk, step) = if steps.len() > 1 { (chunk, step + 1) } else { (chunk + SLOTS, 0) };
        self.cursors[slot] = Cursor { chunk, step, has_begun: false };
    }

    fn end_phase(&mut self, phase: Phase, is_peer_local: bool, peer: &mut PeerState) {
        let is_yes = self.reply != [0];
        self.is_peer_on_device |= phase == Phase::Rendezvous && self.is_send() && is_yes;
        match (phase, self.staging.as_deref_mut(), self.is_peer_on_device) {
            (Phase::Rendezvous, None, false) => self.begin(Phase::Chunks, self.bytes),
            (Phase::Rendezvous, Some(_), true) if is_peer_local => {
                self.begin(Phase::Negotiation, self.bytes)
            }
            (Phase::Negotiation, Some(staging), _) if is_yes && staging.pool.is_some() => {
                let slot_bytes = staging.offer.slot_bytes();
                self.begin(Phase::Loans, slot_bytes);
            }
            (Phase::Rendezvous | Phase::Negotiation, staging, _) => {
                staging.into_iter().for_each(|it| (it.pool, it.lease) = (None, None));
                self.begin(Phase::Chunks, PINNED_SLOT_BYTES);
            }
            _ if self.envelope.direction == Direction::Send => {
                (self.state, self.staging) = (State::Flushing, None);
                peer.unflushed.push(self.id);
            }
            _ => self.succeed(peer),
        }
    }

    pub fn succeed(&mut self, peer: &mut PeerState) {
        (self.state, self.staging) = (State::Ended(Ok(())), None);
        peer.running -= 1;
    }

    /// Ends the transfer with the group's error. A receive that has all its bytes, and is copying
    /// the last ones to its GPU, may still succeed.
    pub fn fail(&mut self, group: &GroupState) {
        let needs_no_peer = |(slot, cursor): (usize, &Cursor)| match self.steps_left(slot) {
            [Step::OnDevice(DeviceStep::Copy)] => {
                cursor.has_begun && cursor.chunk + SLOTS >= self.chunks
            }
            steps => steps.is_empty(),
        };
        self.state = match self.state {
            State::Ended(_) => return,
            State::Running(_)
                if self.is_device_busy() && self.cursors.iter().enumerate().all(needs_no_peer) =>
            {
                State::Ended(Ok(()))
            }
            _ => self.failure(group),
        };
    }

    /// Ends an idle receive with an error of its own.
    pub fn cancel(&mut self, error: Error) {
        if let Owner::Task(Task { node, output: Some(output), .. }) = &self.owner {
            node.cancel(error.clone(), Box::new(output.view().clone()));
        }
        (self.state, self.staging) = (State::Ended(Err(error)), None);
    }

    fn failure(&mut self, group: &GroupState) -> State {
        // First, since making the error writes the record.
        self.log_end(group, false);
        State::Ended(Err(group.error(&self.envelope.label(group))))
    }

    /// Whether the transfer has ended, and its GPU can no longer touch its buffer.
    pub fn settle(&mut self, group: &GroupState) -> bool {
        let State::Ended(outcome) = &self.state else { return false };
        if let (Some(staging), Owner::Task(task)) = (&mut self.staging, &mut self.owner) {
            self.is_polled = true;
            let Some(has_copied) = staging.reclaim(group, task) else { return false };
            if outcome.is_ok() && !has_copied {
                self.state = self.failure(group);
            }
            self.staging = None;
        }
        self.log_end(group, matches!(self.state, State::Ended(Ok(()))));
        true
    }

    /// Brings the flight recorder up to date with a transfer that has not ended.
    pub fn log(&mut self, group: &GroupState) {
        let awaited = match self.state {
            State::Waiting | State::Staging(_) | State::Ended(_) => return,
            State::Unmatched => self.envelope.peer,
            State::Running(Phase::Eager | Phase::Rendezvous) if self.is_send() => {
                self.envelope.peer
            }
            State::Running(_) | State::Flushing => None,
        };
        if let Some(stopwatch) = &mut self.stopwatch {
            let subject = self.envelope.subject(self.id, self.bytes);
            stopwatch.run(&group.flight_recorder, subject, awaited);
        }
    }

    fn log_end(&mut self, group: &GroupState, is_ok: bool) {
        if let Some(mut stopwatch) = self.stopwatch.take() {
            let subject = self.envelope.subject(self.id, self.bytes);
            stopwatch.stop(&group.flight_recorder, subject, is_ok);
        }
    }

    /// Returns the outcome of a blocking call that has ended. That of an async one goes to its `Work`.
    #[inline(always)]
    pub fn finish(self) -> Option<Result<Status>> {
        let State::Ended(outcome) = self.state else { return None };
        let status = Status::of_call(self.envelope, self.bytes, self.number);
        let is_recv = self.envelope.direction == Direction::Recv;
        if is_recv && self.envelope.dtype == DType::Bool {
            self.owner.span().make_bools_valid();
        }
        let Owner::Task(task) = self.owner else { return Some(outcome.map(|()| status)) };
        if is_recv && outcome.is_ok() {
            let _ = task.node.received.set((status.source, status.tag));
        }
        task.finish(outcome);
        None
    }
}
