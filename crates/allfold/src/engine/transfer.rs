//! One send or receive, and the frames that carry it.
//!
//! A small message is *eager*: it travels in one frame, and the sender is done. Any other is
//! *offered*, *accepted* once a receive matches it, and then streamed in chunks. Those go through
//! slots from the pool, or through the pipe itself if the pool has none or the peer is on another
//! host.

use std::time::Duration;

use super::task::Task;
use super::team::Team;
use crate::buffer::{BadRange, Span};
use crate::element::DType;
use crate::error::{ErrorKind, Result};
use crate::link::{Channel, Frame, Lease, Pipe};
use crate::member::Verdict;
use crate::plan::describe_payload;
use crate::plan::tuning::CELL_BYTES;
use crate::record::{Stopwatch, Subject};
use crate::stream::Label;

/// Words: tag, bytes.
pub(super) const EAGER: u16 = 0;
/// Words: tag, bytes, the send's id.
pub(super) const OFFER: u16 = 1;
/// Words: unused, unused, the send's id.
pub(super) const ACCEPT: u16 = 2;
/// Words: offset in the sender's pool or `IN_BODY`, bytes, the send's id.
pub(super) const CHUNK: u16 = 3;
const IN_BODY: u64 = u64::MAX;

/// A small blocking call on one host spins for this many passes before its stopwatch starts.
const UNTIMED_PASSES: u32 = 32;

const SLOTS: usize = 4;
const SLOT_BYTES: usize = 64 << 10;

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
    pub fn label(&self, team: &Team) -> Label {
        team.label(if self.direction == Direction::Send { "send" } else { "recv" }, None)
    }

    /// Whether one message could suit both, so that their order matters.
    pub fn competes_with(&self, other: &Self) -> bool {
        (self.direction, self.tag) == (other.direction, other.tag)
            && self.peer.zip(other.peer).is_none_or(|(a, b)| a == b)
    }
}

/// The slice of a blocking call.
pub(super) struct Lent(Span<'static>);

// SAFETY: the elements are `Send` and `Sync`, and the table's lock orders all uses of the span.
unsafe impl Send for Lent {}

impl Lent {
    /// # Safety
    /// The result must be dropped before the memory behind `span` is used otherwise.
    pub unsafe fn new(span: Span<'_>) -> Self {
        // SAFETY: only the lifetime changes, and the caller answers for that.
        Self(unsafe { std::mem::transmute::<Span<'_>, Span<'static>>(span) })
    }
}

pub(super) enum Owner {
    Caller(Lent),
    Task(Task),
}

pub(super) enum State {
    /// Its stream, or an earlier call that it competes with, holds it back.
    Gated,
    /// A send that has written no frame yet, or a receive that has no message yet.
    Open,
    Offered,
    /// A receive that owes the sender of this id an `ACCEPT`.
    Accepting(u64),
    Streaming(Flow),
    Ended(Result<()>),
}

#[derive(Default)]
pub(super) struct Flow {
    pub send_id: u64,
    moved: usize,
    chunks: usize,
    pub lease: Option<Lease>,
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
    /// The pipe had no room for a send's first frame in this pass, so later sends have to wait.
    pub is_jammed: bool,
}

impl Owner {
    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Caller(lent) => lent.0,
            Self::Task(task) if task.output.is_some() => task.output(),
            Self::Task(task) => task.input(),
        }
    }
}

impl Transfer {
    pub fn new(team: &Team, id: u64, envelope: Envelope, owner: Owner) -> Self {
        let is_brief = matches!(&owner, Owner::Caller(lent) if lent.0.len() <= CELL_BYTES);
        let spins = !team.is_crowded && team.spread.is_none() && !team.logbook.is_detailed();
        let untimed_passes = if is_brief && spins { UNTIMED_PASSES } else { 0 };
        let (state, stopwatch) = (State::Gated, Some(Stopwatch::default()));
        Self { id, envelope, owner, state, age: None, stopwatch, untimed_passes }
    }

    fn subject(&self) -> Subject {
        let Envelope { direction, peer, tag, dtype } = self.envelope;
        let payload = (dtype, self.owner.span().len());
        Subject::transfer(self.id, direction == Direction::Send, (peer, tag), payload)
    }

    /// Brings the logbook up to date, after a pass.
    pub fn log(&mut self, team: &Team) {
        let awaited = match &self.state {
            State::Gated => return,
            State::Ended(outcome) => return self.log_end(team, outcome.is_ok()),
            _ if self.untimed_passes > 0 => return self.untimed_passes -= 1,
            State::Open | State::Offered => self.envelope.peer,
            State::Accepting(_) | State::Streaming(_) => None,
        };
        let subject = self.subject();
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.run(&team.logbook, subject, awaited);
        }
    }

    fn log_end(&mut self, team: &Team, is_ok: bool) {
        if let Some(mut stopwatch) = self.stopwatch.take() {
            stopwatch.stop(&team.logbook, self.subject(), is_ok);
        }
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
        team: &Team,
        from: usize,
        (frame, pipe): (&Frame, &mut Pipe),
        read_body: impl FnOnce(&mut Pipe, Span<'_>) -> Result<(), BadRange>,
    ) -> Result<(), BadRange> {
        let [tag, bytes, send_id] = frame.words;
        let (span, dtype) = (self.owner.span(), self.envelope.dtype);
        if frame.dtype != u16::from(dtype.code()) || bytes != span.len() as u64 {
            let sent = DType::from_code(frame.dtype as u8).unwrap_or(DType::Bytes);
            let reason = format!(
                "the message with tag {tag} on group {:?} differs between ranks:\n  rank {from}  \
                 send({})\n  rank {}  recv({})",
                team.name,
                describe_payload(sent, bytes),
                team.rank,
                describe_payload(dtype, span.len() as u64),
            );
            let culprits = vec![team.peers[from].id(), team.home.me.id()];
            team.declare(Verdict::against(ErrorKind::Mismatch, culprits, reason));
            self.fail(team);
            return Ok(());
        }
        self.envelope.peer = Some(from);
        if frame.kind == OFFER {
            self.state = State::Accepting(send_id);
            return read_body(pipe, Span::EMPTY);
        }
        read_body(pipe, span)?;
        pipe.add_receipt(&team.mailboxes, frame.footprint() as u64);
        self.state = State::Ended(Ok(()));
        Ok(())
    }

    /// Takes the next chunk of the message that this receive has accepted. Returns false while some
    /// of it is missing.
    pub fn take_chunk(
        &mut self,
        team: &Team,
        from: usize,
        frame: &Frame,
        pipe: &mut Pipe,
    ) -> Result<bool, BadRange> {
        let State::Streaming(flow) = &mut self.state else {
            return Err(BadRange);
        };
        let (span, [offset, bytes, _]) = (self.owner.span(), frame.words);
        let to = span.part(flow.moved, bytes as usize)?;
        if offset != IN_BODY {
            team.peers[from].memory().part(offset as usize, to.len())?.copy_to(to)?;
        }
        if !pipe.read(&team.mailboxes, if offset == IN_BODY { to } else { Span::EMPTY })? {
            return Ok(false);
        }
        flow.moved += to.len();
        if flow.moved == span.len() {
            self.state = State::Ended(Ok(()));
        }
        Ok(true)
    }

    /// The receiver has accepted this send.
    pub fn start_streaming(&mut self, team: &Team, pipe: &Pipe) {
        let want = self.owner.span().len().min(SLOTS * SLOT_BYTES);
        let ring_bytes = team.mailbox().ring_bytes();
        let lease = (want > ring_bytes / 2 && pipe.seat().is_some())
            .then(|| team.home.pool.lease(want, ring_bytes / 2));
        self.state = State::Streaming(Flow { lease: lease.flatten(), ..Flow::of(self.id) });
    }

    /// Writes at most one frame that this transfer owes. Returns whether anything changed.
    pub fn write(&mut self, team: &Team, outlet: &mut Outlet) -> Result<bool, BadRange> {
        let (span, mailboxes, pipe) = (self.owner.span(), &team.mailboxes[..], &mut outlet.pipe);
        let dtype = u16::from(self.envelope.dtype.code());
        let frame = |kind, words| Frame { kind, dtype, body_bytes: 0, words };
        self.state = match (&mut self.state, self.envelope.direction) {
            (State::Open, Direction::Send) if !outlet.is_jammed => {
                let words = [self.envelope.tag, span.len() as u64, self.id];
                let budget = pipe.budget_bytes(mailboxes);
                let eager = (span.len() <= budget / 4)
                    .then(|| Frame { body_bytes: span.len() as u32, ..frame(EAGER, words) })
                    .filter(|eager| {
                        // The budget bounds what the receiver has to keep for later receives.
                        let total = outlet.eager_bytes + eager.footprint() as u64;
                        pipe.has_receipts(mailboxes, total.saturating_sub(budget as u64))
                    });
                let (first, body) =
                    eager.map_or((frame(OFFER, words), Span::EMPTY), |eager| (eager, span));
                if !pipe.write(mailboxes, first, body)? {
                    outlet.is_jammed = true;
                    return Ok(false);
                }
                outlet.eager_bytes += eager.map_or(0, |eager| eager.footprint() as u64);
                match eager {
                    None => State::Offered,
                    Some(_) if pipe.is_sent() => State::Ended(Ok(())),
                    Some(_) => {
                        State::Streaming(Flow { moved: span.len(), chunks: 1, ..Flow::of(self.id) })
                    }
                }
            }
            (&mut State::Accepting(send_id), _) => {
                if !pipe.write(mailboxes, frame(ACCEPT, [0, 0, send_id]), Span::EMPTY)? {
                    return Ok(false);
                }
                State::Streaming(Flow::of(send_id))
            }
            // Even an empty message has one chunk, which ends its receive.
            (State::Streaming(flow), Direction::Send)
                if flow.moved < span.len() || flow.chunks == 0 =>
            {
                return flow.write_chunk(team, pipe, span, frame(CHUNK, [0; 3]));
            }
            (State::Streaming(flow), Direction::Send) => {
                let last = flow.busy_until.into_iter().max().unwrap_or(0);
                let is_sent = match pipe {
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

    /// Ends the transfer with the group's error. The receiver may still be reading its slots.
    pub fn fail(&mut self, team: &Team) {
        // First, since making the error writes the record.
        self.log_end(team, false);
        let error = team.error(&self.envelope.label(team));
        let state = std::mem::replace(&mut self.state, State::Ended(Err(error)));
        if let State::Streaming(Flow { lease: Some(lease), .. }) = state {
            team.detain(Channel::Transfers, lease);
        }
    }
}

impl Flow {
    fn write_chunk(
        &mut self,
        team: &Team,
        pipe: &mut Pipe,
        span: Span<'_>,
        mut frame: Frame,
    ) -> Result<bool, BadRange> {
        let room = match &self.lease {
            Some(lease) => lease.bytes().min(SLOTS * SLOT_BYTES) / SLOTS,
            None => pipe.chunk_bytes(&team.mailboxes),
        };
        let chunk = span.part(self.moved, room.min(span.len() - self.moved))?;
        frame.words = [IN_BODY, chunk.len() as u64, self.send_id];
        if let (Some(lease), Pipe::Near(rings)) = (&self.lease, &mut *pipe) {
            let (slot, ring) = (self.chunks % SLOTS, rings.outgoing(&team.mailboxes));
            let writer = &mut rings.writer;
            if !writer.is_read(ring, self.busy_until[slot]) || !writer.has_room(ring, &frame) {
                return Ok(false);
            }
            let offset = lease.offset() + slot * room;
            chunk.copy_to(team.home.me.memory().part(offset, chunk.len())?)?;
            frame.words[0] = offset as u64;
            writer.write(ring, frame, Span::EMPTY)?;
            self.busy_until[slot] = writer.position();
        } else if !pipe.write(&team.mailboxes, frame, chunk)? {
            return Ok(false);
        }
        self.moved += chunk.len();
        self.chunks += 1;
        Ok(true)
    }
}
