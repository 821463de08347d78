//! One send or receive, and the frames that carry it.
//!
//! A small message is *eager*: it travels in one frame, and the sender is done. Any other is
//! *offered*, *accepted* once a receive matches it, and then streamed in chunks. Those go through
//! slots from the pool, or through the pipe itself if the pool has none or the peer is on another
//! host. Between GPUs, the offer names the sender's depot, and the slots are there if the receiver
//! finds that it can use it.

use std::sync::Arc;
use std::time::Duration;

use allfold_kernels::DType;
use allfold_proto::call::describe_payload;
use allfold_proto::membership::{Verdict, VerdictKind};
use allfold_proto::shm::tuning;
use allfold_proto::shm::tuning::{CELL_BYTES, PAGE};

use super::owner::Owner;
use crate::error::Result;
use crate::group::GroupState;
use crate::memory::{BadRange, Lease, Span};
use crate::record::{Stopwatch, Subject};
use crate::stream::Label;
use crate::transport::{DevicePool, Frame, PeerDevicePool, Pipe};

/// Words: tag, bytes.
pub(super) const EAGER: u16 = 0;
/// Words: tag, bytes and above them the sender's depot as in a place, the send's id.
pub(super) const OFFER: u16 = 1;
/// Words: one if the receiver can use that depot, zero, the send's id.
pub(super) const ACCEPT: u16 = 2;
/// Words: `IN_BODY` or a place in the sender's staging, bytes, the send's id.
pub(super) const CHUNK: u16 = 3;
const IN_BODY: u64 = u64::MAX;
/// The bits of a place that are its offset. Those above are zero for the pool, and for a depot one
/// more than its GPU's ordinal.
const DEVICE_POOL_SHIFT: u32 = 48;

fn place_in_device_pool(ordinal: usize, offset: usize) -> usize {
    (ordinal + 1) << DEVICE_POOL_SHIFT | offset
}

/// The ordinal of the depot, if it is in one, and the offset.
fn split_place(place: u64) -> (Option<usize>, u64) {
    (((place >> DEVICE_POOL_SHIFT) as usize).checked_sub(1), place % (1 << DEVICE_POOL_SHIFT))
}

/// A small blocking call on one host spins for this many passes before its stopwatch starts.
const UNTIMED_PASSES: u32 = 32;

const SLOTS: usize = 4;
const SLOT_BYTES: usize = 64 << 10;
const DEVICE_POOL_SLOT_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Recv,
}

#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub direction: Direction,
    /// `None` for a receive from any rank, until a message matches it.
    pub peer: Option<usize>,
    pub tag: u64,
    pub dtype: DType,
}

impl Envelope {
    pub fn label(&self, group: &GroupState) -> Label {
        group.label(if self.direction == Direction::Send { "send" } else { "recv" }, None)
    }

    #[inline]
    pub(super) fn subject(&self, id: u64, bytes: usize) -> Subject {
        let is_send = self.direction == Direction::Send;
        Subject::transfer(id, is_send, (self.peer, self.tag), (self.dtype, bytes))
    }

    /// Whether one message could suit both, so that their order matters.
    pub fn competes_with(&self, other: &Self) -> bool {
        (self.direction, self.tag) == (other.direction, other.tag)
            && self.peer.zip(other.peer).is_none_or(|(a, b)| a == b)
    }
}

pub(crate) enum State {
    /// Its stream, or an earlier call that it competes with, holds it back.
    Gated,
    /// A send that has written no frame yet, or a receive that has no message yet.
    Open,
    Offered,
    /// A receive that owes the sender an `ACCEPT`. `device_pool` is the ordinal of the one on offer.
    Accepting {
        send_id: u64,
        device_pool: Option<usize>,
    },
    Streaming(Flow),
    Ended(Result<()>),
}

#[derive(Default)]
pub(crate) struct Flow {
    pub send_id: u64,
    moved: usize,
    chunks: usize,
    lease: Option<Lease>,
    /// Where the lease is, unless in the pool.
    device_pool: Option<Arc<DevicePool>>,
    /// For each slot, the position in the ring that the reader must pass before it is free.
    busy_until: [u64; SLOTS],
}

impl Flow {
    pub fn of(send_id: u64) -> Self {
        Self { send_id, ..Self::default() }
    }
}

pub(super) struct Transfer {
    pub id: u64,
    pub envelope: Envelope,
    pub owner: Owner,
    pub state: State,
    /// For how long the watch thread has seen it awaited without a break.
    pub age: Option<Duration>,
    /// `None` once its end is in the logbook.
    stopwatch: Option<Stopwatch>,
    untimed_passes: u32,
}

/// This rank's end of the pipe to one peer.
pub(super) struct Outlet {
    pub pipe: Pipe,
    /// The bytes of all eager frames so far.
    pub eager_bytes: u64,
    /// A send could not write its first frame in this pass, so later sends have to wait.
    pub is_jammed: bool,
    /// At least this many of `eager_bytes` have reached their receives.
    delivered: u64,
}

impl Outlet {
    pub fn new(pipe: Pipe) -> Self {
        Self { pipe, eager_bytes: 0, is_jammed: false, delivered: 0 }
    }

    /// The one frame of a message, if it is small enough to be eager.
    #[inline]
    pub fn eager_frame(
        &self,
        group: &GroupState,
        envelope: Envelope,
        id: u64,
        bytes: usize,
    ) -> Option<Frame> {
        (bytes <= self.pipe.eager_bytes(&group.mailboxes)).then(|| Frame {
            kind: EAGER,
            dtype: envelope.dtype.code(),
            body_bytes: bytes as u32,
            words: [envelope.tag, bytes as u64, id],
        })
    }

    /// The budget bounds what the receiver has to keep for later receives.
    #[inline]
    pub fn has_budget_for(&mut self, group: &GroupState, eager: &Frame) -> bool {
        let total = self.eager_bytes + eager.footprint() as u64;
        let least = total.saturating_sub(self.pipe.budget_bytes(&group.mailboxes) as u64);
        // Looking at the receipts costs a cache miss, so one look should last for many messages.
        if self.delivered < least && self.pipe.local_rank().is_some() {
            self.delivered = self.pipe.receipts_here(&group.mailboxes);
        }
        self.delivered >= least || self.pipe.has_receipts(&group.mailboxes, least)
    }
}

impl Transfer {
    pub fn new(group: &GroupState, id: u64, envelope: Envelope, owner: Owner) -> Self {
        let is_brief = matches!(owner, Owner::Caller(_)) && owner.bytes() <= CELL_BYTES;
        let spins =
            !group.is_crowded && group.multi_host.is_none() && !group.flight_recorder.is_detailed();
        let untimed_passes = if is_brief && spins { UNTIMED_PASSES } else { 0 };
        let (state, stopwatch) = (State::Gated, Some(Stopwatch::default()));
        Self { id, envelope, owner, state, age: None, stopwatch, untimed_passes }
    }

    fn subject(&self) -> Subject {
        self.envelope.subject(self.id, self.owner.bytes())
    }

    /// Brings the logbook up to date, after a pass.
    pub fn log(&mut self, group: &GroupState) {
        let awaited = match &self.state {
            State::Gated => return,
            State::Ended(outcome) => return self.log_end(group, outcome.is_ok()),
            _ if self.untimed_passes > 0 => return self.untimed_passes -= 1,
            State::Open | State::Offered => self.envelope.peer,
            State::Accepting { .. } | State::Streaming(_) => None,
        };
        let subject = self.subject();
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.run(&group.flight_recorder, subject, awaited);
        }
    }

    fn log_end(&mut self, group: &GroupState, is_ok: bool) {
        if let Some(mut stopwatch) = self.stopwatch.take() {
            stopwatch.stop(&group.flight_recorder, self.subject(), is_ok);
        }
    }

    /// See [`Owner::settle`].
    pub fn settle(&mut self, group: &GroupState) -> bool {
        let State::Ended(outcome) = &mut self.state else { return false };
        self.owner.settle(group, || self.envelope.label(group), outcome)
    }

    pub fn is_running(&self) -> bool {
        !matches!(self.state, State::Gated | State::Ended(_))
    }

    /// Whether this open receive takes a message that starts with `frame`.
    pub fn wants(&self, from: usize, frame: &Frame) -> bool {
        matches!(self.state, State::Open)
            && self.envelope.direction == Direction::Recv
            && self.envelope.tag == frame.words[0]
            && self.envelope.peer.is_none_or(|peer| peer == from)
    }

    /// Takes a message that it `wants`. `read_body` takes the frame, and delivers an eager one.
    pub fn take(
        &mut self,
        group: &GroupState,
        from: usize,
        (frame, pipe): (&Frame, &mut Pipe),
        read_body: impl FnOnce(&mut Pipe, Span<'_>) -> Result<(), BadRange>,
    ) -> Result<(), BadRange> {
        let [tag, length, send_id] = frame.words;
        let (device_pool, bytes) = split_place(length);
        let (len, dtype) = (self.owner.bytes(), self.envelope.dtype);
        if frame.dtype != dtype.code() || bytes != len as u64 {
            let sent = DType::from_code(frame.dtype);
            let reason = format!(
                "the message with tag {tag} on group {:?} differs between ranks:\n  rank {from}  \
                 send({})\n  rank {}  recv({})",
                group.name,
                describe_payload(sent, bytes),
                group.rank,
                describe_payload(dtype, len as u64),
            );
            let culprits = vec![group.peers[from].id(), group.context.me.id()];
            group.declare(Verdict::against(VerdictKind::Mismatch, culprits, reason));
            self.fail(group);
            return Ok(());
        }
        self.envelope.peer = Some(from);
        if frame.kind == OFFER {
            self.state = State::Accepting { send_id, device_pool };
            return read_body(pipe, Span::EMPTY);
        }
        // A receive that has taken nothing yet has room for any eager message.
        let is_whole =
            self.owner.incoming(group, (0, len), |to| read_body(pipe, to).map(|()| true))?;
        is_whole.then_some(()).ok_or(BadRange)?;
        pipe.add_receipt(&group.mailboxes, frame.footprint() as u64);
        self.state = State::Ended(Ok(()));
        Ok(())
    }

    /// Takes the next chunk of the message that this receive has accepted. Returns false while some
    /// of it is missing.
    pub fn take_chunk(
        &mut self,
        group: &GroupState,
        from: usize,
        frame: &Frame,
        pipe: &mut Pipe,
    ) -> Result<bool, BadRange> {
        let State::Streaming(flow) = &mut self.state else {
            return Err(BadRange);
        };
        let (owner, [place, len, _]) = (&mut self.owner, frame.words);
        let bytes = owner.bytes();
        let (device_pool, offset) = split_place(place);
        let (chunk, offset) = ((flow.moved, len as usize), offset as usize);
        let is_taken = match device_pool {
            _ if place == IN_BODY => {
                owner.incoming(group, chunk, |to| pipe.read(&group.mailboxes, to))?
            }
            None => owner.incoming(group, chunk, |to| {
                group.peers[from].memory().part(offset, to.len())?.deliver_to(to, bytes)?;
                pipe.read(&group.mailboxes, Span::EMPTY)
            })?,
            Some(ordinal) => {
                pipe.local_rank().ok_or(BadRange)?;
                let device_pool =
                    owner.device_pool_of(group, from, ordinal)?.mapped().ok_or(BadRange)?;
                owner.cross(group, chunk, (&device_pool, offset))?
                    && pipe.read(&group.mailboxes, Span::EMPTY)?
            }
        };
        if !is_taken {
            return Ok(false);
        }
        flow.moved += len as usize;
        if flow.moved == bytes {
            self.state = State::Ended(Ok(()));
        }
        Ok(true)
    }

    /// The receiver has accepted this send.
    pub fn start_streaming(&mut self, group: &GroupState, accept: &Frame, pipe: &Pipe) {
        let device_pool = self.device_pool_to_offer(group, pipe).filter(|_| accept.words[0] == 1);
        if let Some(flow) = device_pool.and_then(|device_pool| self.flow_through(device_pool)) {
            self.state = State::Streaming(flow);
            return;
        }
        let want = self.owner.bytes().min(SLOTS * SLOT_BYTES);
        let ring_bytes = group.mailbox().ring_bytes();
        let lease = (want > ring_bytes / 2 && pipe.local_rank().is_some())
            .then(|| group.context.pool.lease(want + PAGE, ring_bytes / 2 + PAGE));
        self.state = State::Streaming(Flow { lease: lease.flatten(), ..Flow::of(self.id) });
    }

    fn device_pool_to_offer(&self, group: &GroupState, pipe: &Pipe) -> Option<Arc<DevicePool>> {
        let device =
            self.owner.device().filter(|_| pipe.local_rank().is_some() && self.owner.bytes() > 0);
        group.context.device_pool_on(device?)
    }

    /// The words of this send's `OFFER`.
    fn offer(&self, group: &GroupState, pipe: &Pipe) -> [u64; 3] {
        let mut length = self.owner.bytes();
        if let (Some(device_pool), Some(to)) =
            (self.device_pool_to_offer(group, pipe), self.envelope.peer)
        {
            device_pool.show_to(&group.peers[to]);
            length = place_in_device_pool(device_pool.ordinal(), length);
        }
        [self.envelope.tag, length as u64, self.id]
    }

    fn flow_through(&self, device_pool: Arc<DevicePool>) -> Option<Flow> {
        let want = self.owner.bytes().min(SLOTS * DEVICE_POOL_SLOT_BYTES);
        let lease = device_pool.pool.lease(want, want.min(SLOTS * SLOT_BYTES))?;
        Some(Flow { lease: Some(lease), device_pool: Some(device_pool), ..Flow::of(self.id) })
    }

    /// Writes at most one frame that this transfer owes. Returns whether anything changed.
    pub fn write(&mut self, group: &GroupState, outlet: &mut Outlet) -> Result<bool, BadRange> {
        let (bytes, mailboxes) = (self.owner.bytes(), &group.mailboxes[..]);
        let dtype = self.envelope.dtype.code();
        let frame = |kind, words| Frame { kind, dtype, body_bytes: 0, words };
        self.state = match (&mut self.state, self.envelope.direction) {
            (State::Open, Direction::Send) if !outlet.is_jammed => {
                let eager = outlet.eager_frame(group, self.envelope, self.id, bytes);
                let eager = eager.filter(|eager| outlet.has_budget_for(group, eager));
                let pipe = &mut outlet.pipe;
                let first = match eager {
                    Some(eager) => self.owner.outgoing(group, 0, bytes)?.map(|body| (eager, body)),
                    None => Some((frame(OFFER, self.offer(group, pipe)), Span::EMPTY)),
                };
                if !first.map_or(Ok(false), |(first, body)| pipe.write(mailboxes, first, body))? {
                    outlet.is_jammed = true;
                    return Ok(false);
                }
                outlet.eager_bytes += eager.map_or(0, |eager| eager.footprint() as u64);
                match eager {
                    None => State::Offered,
                    Some(_) if pipe.is_sent() => State::Ended(Ok(())),
                    Some(_) => {
                        State::Streaming(Flow { moved: bytes, chunks: 1, ..Flow::of(self.id) })
                    }
                }
            }
            (&mut State::Accepting { send_id, device_pool }, _) => {
                let device_pool =
                    match self.envelope.peer.zip(outlet.pipe.local_rank().and(device_pool)) {
                        Some((from, ordinal)) => self.owner.device_pool_of(group, from, ordinal)?,
                        None => PeerDevicePool::Unusable,
                    };
                if matches!(device_pool, PeerDevicePool::Pending) {
                    return Ok(false);
                }
                let accept = frame(ACCEPT, [device_pool.mapped().is_some().into(), 0, send_id]);
                if !outlet.pipe.write(mailboxes, accept, Span::EMPTY)? {
                    return Ok(false);
                }
                State::Streaming(Flow::of(send_id))
            }
            // Even an empty message has one chunk, which ends its receive.
            (State::Streaming(flow), Direction::Send) if flow.moved < bytes || flow.chunks == 0 => {
                return flow.write_chunk(
                    group,
                    &mut outlet.pipe,
                    &mut self.owner,
                    frame(CHUNK, [0; 3]),
                );
            }
            (State::Streaming(flow), Direction::Send) => {
                let last = flow.busy_until.into_iter().max().unwrap_or(0);
                let is_sent = match &mut outlet.pipe {
                    Pipe::Near(rings) => rings.writer.is_read(rings.outgoing(mailboxes), last),
                    far => far.is_sent(),
                };
                if !is_sent {
                    return Ok(false);
                }
                State::Ended(Ok(()))
            }
            _ => return Ok(false),
        };
        Ok(true)
    }

    /// Ends the transfer with the group's error. The receiver may still be using its slots.
    pub fn fail(&mut self, group: &GroupState) {
        // First, since making the error writes the record.
        self.log_end(group, false);
        let error = group.error(&self.envelope.label(group));
        let state = std::mem::replace(&mut self.state, State::Ended(Err(error)));
        if let State::Streaming(Flow { lease: Some(lease), .. }) = state {
            self.owner.give_up_slots(group, lease);
        }
    }
}

impl Flow {
    fn write_chunk(
        &mut self,
        group: &GroupState,
        pipe: &mut Pipe,
        owner: &mut Owner,
        mut frame: Frame,
    ) -> Result<bool, BadRange> {
        let len = match (&self.lease, pipe) {
            (Some(lease), Pipe::Near(rings)) => {
                let (slot, ring) = (self.chunks % SLOTS, rings.outgoing(&group.mailboxes));
                let writer = &mut rings.writer;
                if !writer.is_read(ring, self.busy_until[slot]) || !writer.has_room(ring, &frame) {
                    return Ok(false);
                }
                let Some([place, len]) = self.fill_slot(group, owner, lease, slot)? else {
                    return Ok(false);
                };
                frame.words = [place as u64, len as u64, self.send_id];
                writer.write(ring, frame, Span::EMPTY)?;
                self.busy_until[slot] = writer.position();
                len
            }
            (_, pipe) => {
                let most = pipe.chunk_bytes(&group.mailboxes);
                let Some(chunk) = owner.outgoing(group, self.moved, most)? else {
                    return Ok(false);
                };
                frame.words = [IN_BODY, chunk.len() as u64, self.send_id];
                if !pipe.write(&group.mailboxes, frame, chunk)? {
                    return Ok(false);
                }
                chunk.len()
            }
        };
        self.moved += len;
        self.chunks += 1;
        Ok(true)
    }

    /// Returns the chunk's place and length, once it is there.
    fn fill_slot(
        &self,
        group: &GroupState,
        owner: &mut Owner,
        lease: &Lease,
        slot: usize,
    ) -> Result<Option<[usize; 2]>, BadRange> {
        let (most, skipped) = match self.device_pool {
            Some(_) => (DEVICE_POOL_SLOT_BYTES, 0),
            None => (
                tuning::overlapping_piece(owner.bytes()).min(SLOT_BYTES),
                tuning::stagger(lease.offset(), owner.span().place_in_page()),
            ),
        };
        let room = ((lease.bytes() - skipped) / SLOTS / 64 * 64).min(most);
        let offset = lease.offset() + skipped + slot * room;
        if let Some((device_pool, device)) = self.device_pool.as_ref().zip(owner.device()) {
            let len = room.min(owner.bytes() - self.moved);
            let is_there = owner.cross(group, (self.moved, len), (&device_pool.memory, offset))?;
            return Ok(is_there.then_some([place_in_device_pool(device.ordinal(), offset), len]));
        }
        let Some(chunk) = owner.outgoing(group, self.moved, room)? else { return Ok(None) };
        group.context.me.memory().part(offset, chunk.len())?.trade(Span::EMPTY, chunk)?;
        Ok(Some([offset, chunk.len()]))
    }
}
