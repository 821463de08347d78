//! The state machine of one send or receive.
//!
//! The chunks of an accepted message go through slots from the shared-memory pool. They go through
//! the pipe itself if the pool has no room or the peer is on another host. Between GPUs, the offer
//! names the sender's device pool, and the slots are there if the receiver can use it.

use std::sync::Arc;
use std::time::Duration;

use allfold_kernels::DType;
use allfold_proto::call::describe_payload;
use allfold_proto::membership::{Verdict, VerdictKind};
use allfold_proto::shm::tuning;
use allfold_proto::shm::tuning::{CELL_BYTES, PAGE};

use super::envelope::{Direction, Envelope};
use super::frames::{ACCEPT, CHUNK, IN_BODY, OFFER, location_in_device_pool, split_location};
use super::owner::Owner;
use super::peer_state::PeerState;
use crate::error::Result;
use crate::group::GroupState;
use crate::memory::{BadRange, Span, StagingLease};
use crate::record::{Stopwatch, Subject};
use crate::transport::{DevicePool, Frame, PeerDevicePool, Pipe};

/// A small blocking call on one host spins for this many passes before its stopwatch starts.
const UNTIMED_PASSES: u32 = 32;

/// A send between two ranks of a host is pipelined through this many shared-memory slots. Up to
/// sixteen slots are no faster, and nor are shorter, longer or growing chunks.
const SLOTS: usize = 4;
const SLOT_BYTES: usize = 64 << 10;
const DEVICE_POOL_SLOT_BYTES: usize = 8 << 20;

pub(crate) enum TransferState {
    /// Held back by its stream, or by an earlier call that it competes with.
    Waiting,
    /// A send that has written no frame yet, or a receive that has no message yet.
    Open,
    /// A send that waits for the receiver's `ACCEPT`.
    Offered,
    /// A receive that owes the sender an `ACCEPT`. `device_pool` is the GPU ordinal of the pool
    /// that the sender has offered.
    Accepting {
        send_id: u64,
        device_pool: Option<usize>,
    },
    Streaming(ChunkProgress),
    Ended(Result<()>),
}

/// How far the chunks of an accepted message have got.
#[derive(Default)]
pub(crate) struct ChunkProgress {
    pub send_id: u64,
    moved: usize,
    chunks: usize,
    lease: Option<StagingLease>,
    /// The device pool that the lease is from. `None` if it is from the shared-memory pool.
    device_pool: Option<Arc<DevicePool>>,
    /// For each slot, the position in the ring that the reader must pass before it is free.
    busy_until: [u64; SLOTS],
}

impl ChunkProgress {
    pub fn of(send_id: u64) -> Self {
        Self { send_id, ..Self::default() }
    }
}

pub(crate) struct Transfer {
    pub id: u64,
    pub envelope: Envelope,
    pub owner: Owner,
    pub state: TransferState,
    /// For how long the watch thread has seen it awaited without a break.
    pub age: Option<Duration>,
    /// `None` once its end is in the flight recorder.
    stopwatch: Option<Stopwatch>,
    untimed_passes: u32,
}

impl Transfer {
    pub fn new(group: &GroupState, id: u64, envelope: Envelope, owner: Owner) -> Self {
        let is_brief = matches!(owner, Owner::Caller(_)) && owner.bytes() <= CELL_BYTES;
        let spins = !group.is_oversubscribed
            && group.multi_host.is_none()
            && !group.flight_recorder.is_detailed();
        let untimed_passes = if is_brief && spins { UNTIMED_PASSES } else { 0 };
        let (state, stopwatch) = (TransferState::Waiting, Some(Stopwatch::default()));
        Self { id, envelope, owner, state, age: None, stopwatch, untimed_passes }
    }

    fn subject(&self) -> Subject {
        self.envelope.subject(self.id, self.owner.bytes())
    }

    /// Brings the flight recorder up to date, after a pass.
    pub fn log(&mut self, group: &GroupState) {
        let awaited = match &self.state {
            TransferState::Waiting => return,
            TransferState::Ended(outcome) => return self.log_end(group, outcome.is_ok()),
            _ if self.untimed_passes > 0 => return self.untimed_passes -= 1,
            TransferState::Open | TransferState::Offered => self.envelope.peer,
            TransferState::Accepting { .. } | TransferState::Streaming(_) => None,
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
        let TransferState::Ended(outcome) = &mut self.state else { return false };
        self.owner.settle(group, || self.envelope.label(group), outcome)
    }

    pub fn is_running(&self) -> bool {
        !matches!(self.state, TransferState::Waiting | TransferState::Ended(_))
    }

    /// Whether this open receive takes a message that starts with `frame`.
    pub fn wants(&self, from: usize, frame: &Frame) -> bool {
        matches!(self.state, TransferState::Open)
            && self.envelope.direction == Direction::Recv
            && self.envelope.tag == frame.words[0]
            && self.envelope.peer.is_none_or(|peer| peer == from)
    }

    /// Matches this receive with a message that it `wants`. `read_body` consumes the frame, and
    /// copies the body of an eager one.
    pub fn take(
        &mut self,
        group: &GroupState,
        from: usize,
        (frame, pipe): (&Frame, &mut Pipe),
        read_body: impl FnOnce(&mut Pipe, Span<'_>) -> Result<(), BadRange>,
    ) -> Result<(), BadRange> {
        let [tag, length, send_id] = frame.words;
        let (device_pool, bytes) = split_location(length);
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
            self.state = TransferState::Accepting { send_id, device_pool };
            return read_body(pipe, Span::EMPTY);
        }
        // A receive that has taken nothing yet has room for any eager message.
        let is_whole =
            self.owner.incoming(group, (0, len), |to| read_body(pipe, to).map(|()| true))?;
        is_whole.then_some(()).ok_or(BadRange)?;
        pipe.add_receipt(&group.mailboxes, frame.footprint() as u64);
        self.state = TransferState::Ended(Ok(()));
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
        let TransferState::Streaming(progress) = &mut self.state else {
            return Err(BadRange);
        };
        let (owner, [location, len, _]) = (&mut self.owner, frame.words);
        let bytes = owner.bytes();
        let (device_pool, offset) = split_location(location);
        let (chunk, offset) = ((progress.moved, len as usize), offset as usize);
        let is_taken = match device_pool {
            _ if location == IN_BODY => {
                owner.incoming(group, chunk, |to| pipe.read(&group.mailboxes, to))?
            }
            None => owner.incoming(group, chunk, |to| {
                group.peers[from]
                    .memory()
                    .part(offset, to.len())?
                    .copy_slot_to_output(to, bytes)?;
                pipe.read(&group.mailboxes, Span::EMPTY)
            })?,
            Some(ordinal) => {
                pipe.local_rank().ok_or(BadRange)?;
                let PeerDevicePool::Mapped(device_pool) =
                    owner.device_pool_of(group, from, ordinal)?
                else {
                    return Err(BadRange);
                };
                owner.copy_on_device(group, chunk, (&device_pool, offset))?
                    && pipe.read(&group.mailboxes, Span::EMPTY)?
            }
        };
        if !is_taken {
            return Ok(false);
        }
        progress.moved += len as usize;
        if progress.moved == bytes {
            self.state = TransferState::Ended(Ok(()));
        }
        Ok(true)
    }

    /// Called when the receiver has accepted this send: chooses the slots for its chunks.
    pub fn start_streaming(&mut self, group: &GroupState, accept: &Frame, pipe: &Pipe) {
        let device_pool = self.device_pool_to_offer(group, pipe).filter(|_| accept.words[0] == 1);
        if let Some(progress) =
            device_pool.and_then(|device_pool| self.lease_device_slots(device_pool))
        {
            self.state = TransferState::Streaming(progress);
            return;
        }
        let want = self.owner.bytes().min(SLOTS * SLOT_BYTES);
        let ring_bytes = group.mailbox().ring_bytes();
        let lease = (want > ring_bytes / 2 && pipe.local_rank().is_some())
            .then(|| group.context.pool.lease(want + PAGE, ring_bytes / 2 + PAGE));
        self.state = TransferState::Streaming(ChunkProgress {
            lease: lease.flatten(),
            ..ChunkProgress::of(self.id)
        });
    }

    fn device_pool_to_offer(&self, group: &GroupState, pipe: &Pipe) -> Option<Arc<DevicePool>> {
        let device =
            self.owner.device().filter(|_| pipe.local_rank().is_some() && self.owner.bytes() > 0);
        let std::task::Poll::Ready(pool) = group.context.device_pool_on(device?) else {
            return None;
        };
        pool
    }

    /// The words of this send's `OFFER`.
    fn offer(&self, group: &GroupState, pipe: &Pipe) -> [u64; 3] {
        let mut length = self.owner.bytes();
        if let (Some(device_pool), Some(to)) =
            (self.device_pool_to_offer(group, pipe), self.envelope.peer)
        {
            device_pool.export_to(&group.peers[to]);
            length = location_in_device_pool(device_pool.ordinal(), length);
        }
        [self.envelope.tag, length as u64, self.id]
    }

    fn lease_device_slots(&self, device_pool: Arc<DevicePool>) -> Option<ChunkProgress> {
        let want = self.owner.bytes().min(SLOTS * DEVICE_POOL_SLOT_BYTES);
        let lease = device_pool.pool.lease(want, want.min(SLOTS * SLOT_BYTES))?;
        Some(ChunkProgress {
            lease: Some(lease),
            device_pool: Some(device_pool),
            ..ChunkProgress::of(self.id)
        })
    }

    /// Writes at most one frame that this transfer owes. Returns whether anything changed.
    pub fn write(
        &mut self,
        group: &GroupState,
        peer_state: &mut PeerState,
    ) -> Result<bool, BadRange> {
        let (bytes, mailboxes) = (self.owner.bytes(), &group.mailboxes[..]);
        let dtype = self.envelope.dtype.code();
        let frame = |kind, words| Frame { kind, dtype, body_bytes: 0, words };
        self.state = match (&mut self.state, self.envelope.direction) {
            (TransferState::Open, Direction::Send) if !peer_state.is_send_blocked => {
                let eager = peer_state.eager_frame(group, self.envelope, self.id, bytes);
                let eager = eager.filter(|eager| peer_state.has_budget_for(group, eager));
                let pipe = &mut peer_state.pipe;
                let first = match eager {
                    Some(eager) => self.owner.outgoing(group, 0, bytes)?.map(|body| (eager, body)),
                    None => Some((frame(OFFER, self.offer(group, pipe)), Span::EMPTY)),
                };
                if !first.map_or(Ok(false), |(first, body)| pipe.write(mailboxes, first, body))? {
                    peer_state.is_send_blocked = true;
                    return Ok(false);
                }
                peer_state.eager_bytes += eager.map_or(0, |eager| eager.footprint() as u64);
                match eager {
                    None => TransferState::Offered,
                    Some(_) if pipe.is_sent() => TransferState::Ended(Ok(())),
                    Some(_) => TransferState::Streaming(ChunkProgress {
                        moved: bytes,
                        chunks: 1,
                        ..ChunkProgress::of(self.id)
                    }),
                }
            }
            (&mut TransferState::Accepting { send_id, device_pool }, _) => {
                let device_pool =
                    match self.envelope.peer.zip(peer_state.pipe.local_rank().and(device_pool)) {
                        Some((from, ordinal)) => self.owner.device_pool_of(group, from, ordinal)?,
                        None => PeerDevicePool::Unusable,
                    };
                if matches!(device_pool, PeerDevicePool::Pending) {
                    return Ok(false);
                }
                let accept = frame(
                    ACCEPT,
                    [matches!(device_pool, PeerDevicePool::Mapped(_)).into(), 0, send_id],
                );
                if !peer_state.pipe.write(mailboxes, accept, Span::EMPTY)? {
                    return Ok(false);
                }
                TransferState::Streaming(ChunkProgress::of(send_id))
            }
            // Even an empty message has one chunk, which ends its receive.
            (TransferState::Streaming(progress), Direction::Send)
                if progress.moved < bytes || progress.chunks == 0 =>
            {
                return progress.write_chunk(
                    group,
                    &mut peer_state.pipe,
                    &mut self.owner,
                    frame(CHUNK, [0; 3]),
                );
            }
            (TransferState::Streaming(progress), Direction::Send) => {
                let last = progress.busy_until.into_iter().max().unwrap_or(0);
                let is_sent = match &mut peer_state.pipe {
                    Pipe::Local(rings) => rings.writer.is_read(rings.outgoing(mailboxes), last),
                    remote => remote.is_sent(),
                };
                if !is_sent {
                    return Ok(false);
                }
                TransferState::Ended(Ok(()))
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
        let state = std::mem::replace(&mut self.state, TransferState::Ended(Err(error)));
        if let TransferState::Streaming(ChunkProgress { lease: Some(lease), .. }) = state {
            self.owner.give_up_slots(group, lease);
        }
    }
}

impl ChunkProgress {
    fn write_chunk(
        &mut self,
        group: &GroupState,
        pipe: &mut Pipe,
        owner: &mut Owner,
        mut frame: Frame,
    ) -> Result<bool, BadRange> {
        let len = match (&self.lease, pipe) {
            (Some(lease), Pipe::Local(rings)) => {
                let (slot, ring) = (self.chunks % SLOTS, rings.outgoing(&group.mailboxes));
                let writer = &mut rings.writer;
                if !writer.is_read(ring, self.busy_until[slot]) || !writer.has_room(ring, &frame) {
                    return Ok(false);
                }
                let Some([location, len]) = self.fill_slot(group, owner, lease, slot)? else {
                    return Ok(false);
                };
                frame.words = [location as u64, len as u64, self.send_id];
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

    /// Copies the next chunk into a slot. Returns its location and length, once it is there.
    fn fill_slot(
        &self,
        group: &GroupState,
        owner: &mut Owner,
        lease: &StagingLease,
        slot: usize,
    ) -> Result<Option<[usize; 2]>, BadRange> {
        let (most, skipped) = match self.device_pool {
            Some(_) => (DEVICE_POOL_SLOT_BYTES, 0),
            None => (
                tuning::overlapping_piece(owner.bytes()).min(SLOT_BYTES),
                tuning::stagger(lease.offset(), owner.span().offset_in_page()),
            ),
        };
        let room = ((lease.bytes() - skipped) / SLOTS / 64 * 64).min(most);
        let offset = lease.offset() + skipped + slot * room;
        if let Some((device_pool, device)) = self.device_pool.as_ref().zip(owner.device()) {
            let len = room.min(owner.bytes() - self.moved);
            let is_there =
                owner.copy_on_device(group, (self.moved, len), (&device_pool.memory, offset))?;
            return Ok(is_there.then_some([location_in_device_pool(device.ordinal(), offset), len]));
        }
        let Some(chunk) = owner.outgoing(group, self.moved, room)? else { return Ok(None) };
        group.context.me.memory().part(offset, chunk.len())?.trade(Span::EMPTY, chunk)?;
        Ok(Some([offset, chunk.len()]))
    }
}
