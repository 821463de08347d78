//! The data connections to one member on another host, which all groups share.
//!
//! A wire carries the frames of many *channels*, each in order and against credit. Whichever thread
//! needs a frame reads the socket. Its own body goes straight to its destination, and frames of
//! other channels that are in the way go to their *stashes*. So no channel waits for another, and
//! no pointer to a user's buffer outlives a call to the wire.
//!
//! A wire starts with one connection, or *strand*, for each direction. It asks for more when one
//! stays backed up. Each frame names the strand on which the next one follows.

mod channel;
mod direction;
mod inbound;
mod outbound;
mod reactor;
mod retired;
mod socket;
#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use allfold_proto::membership::MemberId;

use super::message::Purpose;
use super::shm::ring::Frame;
use crate::memory::{BadRange, Span};
use crate::net::AuthStream;
use crate::settings::MAX_CONNECTIONS;
use crate::sync::Mutex;
use channel::Channel;
pub(crate) use channel::ChannelId;
use direction::{FIRST_IN, FIRST_OUT, Traffic, is_dialled_here, renumber};
pub(crate) use outbound::MAX_BODY_BYTES;
pub(crate) use reactor::Reactor;
use retired::RetiredGroups;
use socket::Strand;

/// Each end dials up to half of them.
const MAX_STRANDS: usize = 2 * MAX_CONNECTIONS;

/// A wire that nobody has read for this many ticks is read into the stashes, so that a sender is
/// not held up for long by data that came before its call.
const IDLE_TICKS: u32 = 5;

/// Wakes whoever sleeps on a channel. It must not use the wire.
pub(crate) type Waker = Arc<dyn Fn() + Send + Sync>;

/// Whether what this end writes on a wire gets through.
pub(crate) enum WireStatus {
    Working,
    /// It has no strand to write on yet.
    Connecting,
    /// The kernel is waiting for an acknowledgement, and got its last one this long ago.
    Unacknowledged(Duration),
    /// The text completes "the data connection ...".
    Failed(String),
}

pub(crate) struct DataConnection {
    peer: MemberId,
    reactor: Arc<Reactor>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    strands: Vec<Option<Strand>>,
    /// How many strands this end wants to dial, and how many it has asked for.
    wanted: usize,
    requested: usize,
    channels: BTreeMap<ChannelId, Channel>,
    /// The strands of the frame that is being read, and of the next to be written.
    reading: usize,
    writing: usize,
    traffic: Traffic,
    arriving: Option<inbound::Arriving>,
    /// The bytes of the long frames in a row that have found earlier ones unsent.
    pending: usize,
    /// Counts everything that may have unblocked a channel.
    changes: u64,
    sleepers: Vec<(ChannelId, Waker)>,
    /// `changes` at the last tick, and for how many ticks it has been that.
    idle: (u64, u32),
    /// Nothing more will come.
    is_closed: bool,
    /// How connecting, reading or writing first failed.
    failure: Option<String>,
}

impl DataConnection {
    pub fn new(peer: MemberId, reactor: Arc<Reactor>) -> Arc<Self> {
        let state = State { reading: FIRST_IN, writing: FIRST_OUT, ..State::default() };
        let wire = Arc::new(Self { peer, reactor, state: Mutex::new(state) });
        wire.reactor.add_wire(&wire);
        wire
    }

    /// Runs one operation of a channel, and wakes the others if it changed anything.
    fn with<T>(&self, id: ChannelId, operation: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state.lock();
        let changes = state.changes;
        state.flush();
        let outcome = operation(state);
        if state.changes != changes {
            state.wake_sleepers(Some(id));
        }
        self.request_strands(state);
        outcome
    }

    fn request_strands(&self, state: &mut State) {
        while state.requested < state.wanted.min(self.reactor.most_strands()) {
            self.reactor.request(self.peer, Purpose::Strand(2 * state.requested));
            state.requested += 1;
        }
    }

    /// Takes all of the frame, or nothing for now.
    pub fn write(&self, id: ChannelId, frame: Frame, body: Span<'_>) -> Result<bool, BadRange> {
        self.with(id, |state| state.write(id, frame, body, false))
    }

    /// The same, but a short frame waits to share a packet with the next one, or for a `flush`.
    pub fn hold(&self, id: ChannelId, frame: Frame, body: Span<'_>) -> Result<bool, BadRange> {
        self.with(id, |state| state.write(id, frame, body, true))
    }

    /// Goes on with what is left of earlier writes.
    pub fn flush(&self, id: ChannelId) {
        self.with(id, State::release);
    }

    /// Whether the channel's frames have left this host, so that they arrive even if we exit.
    pub fn is_sent(&self, id: ChannelId) -> bool {
        self.with(id, |state| state.is_sent(id))
    }

    /// The channel's next frame. It stays until `read_body` has returned true.
    pub fn peek(&self, id: ChannelId) -> Option<Frame> {
        self.with(id, |state| state.peek(id))
    }

    /// Whether all of that frame's body has come.
    pub fn has_body(&self, id: ChannelId) -> bool {
        self.with(id, |state| state.read_until(id, Channel::has_body))
    }

    /// Returns false while some is missing, and must then be called again with the same place.
    pub fn read_body(&self, id: ChannelId, to: Span<'_>) -> Result<bool, BadRange> {
        self.with(id, |state| state.read_body(id, to))
    }

    /// Adds to a count of the channel's user, which reaches the other end within a tick.
    pub fn add_receipt(&self, id: ChannelId, bytes: u64) {
        self.with(id, |state| {
            state.channel(id).own.receipts += bytes;
            state.report_if(id, Channel::owes_much);
        });
    }

    /// Whether the other end's count has reached `least`.
    pub fn has_receipts(&self, id: ChannelId, least: u64) -> bool {
        self.with(id, |state| state.read_until(id, |channel| channel.theirs.receipts >= least))
    }

    /// How many frames the channel has written, and read.
    pub fn frames(&self, id: ChannelId) -> [u64; 2] {
        self.state.lock().channels.get(&id).map_or([0; 2], |channel| channel.frames)
    }

    /// Has `waker` called once the channel's last operations may succeed. Returns whether that is
    /// not enough, because it waits for something that only a timer can notice.
    pub fn listen(&self, id: ChannelId, waker: &Waker) -> bool {
        let state = &mut *self.state.lock();
        let (changes, reading, writing) = (state.changes, state.reading, state.writing);
        let awaits = state.channel(id).awaits;
        // Any of the last operations may have come before a change, so the caller tries them again.
        if std::mem::replace(&mut state.channel(id).seen, changes) != changes {
            waker();
            return false;
        }
        if !state.sleepers.iter().any(|sleeper| sleeper.0 == id) {
            state.sleepers.push((id, Arc::clone(waker)));
        }
        let (may_read, may_write) = (!state.is_closed, state.failure.is_none());
        for (index, strand) in state.strands.iter_mut().enumerate() {
            if let Some(strand) = strand {
                let input = may_read && (awaits.input || awaits.credit) && index == reading;
                let room = may_write && (strand.is_jammed() || awaits.room && index == writing);
                strand.listen(&self.reactor, input, room);
            }
        }
        awaits.departure
    }

    /// A socket that someone listens to is ready.
    fn hear(&self) {
        let state = &mut *self.state.lock();
        state.strands.iter_mut().flatten().for_each(Strand::note_heard);
        state.wake_sleepers(None);
    }

    /// Whether nothing more can come from a peer that has gone. It cannot have written before this
    /// end accepted its first strand.
    pub fn is_dry(&self) -> bool {
        let state = self.state.lock();
        state.is_closed || !state.has_strand(FIRST_IN)
    }

    /// Whether neither end has ever had anything to send.
    pub fn is_unused(&self) -> bool {
        self.state.lock().wanted == 0
    }

    /// For a peer that has gone: lets the wire run dry even if only its end was reset.
    pub fn probe(&self) {
        self.state.lock().strands.iter().flatten().for_each(Strand::probe);
    }

    /// Asks for this end's first strand, though there may be nothing to write yet.
    pub fn connect(&self) {
        let state = &mut *self.state.lock();
        state.wanted = state.wanted.max(1);
        self.request_strands(state);
    }

    /// Takes a connection that the other end has dialled, under its number there.
    pub fn add_accepted(self: &Arc<Self>, index: usize, auth_stream: AuthStream) -> io::Result<()> {
        if is_dialled_here(index) {
            self.install(renumber(index), auth_stream)?;
            // An end that only receives has credit and receipts to send.
            self.connect();
        }
        Ok(())
    }

    /// Takes a connection under this end's number for it.
    pub fn install(self: &Arc<Self>, index: usize, auth_stream: AuthStream) -> io::Result<()> {
        let state = &mut *self.state.lock();
        if index >= MAX_STRANDS || state.has_strand(index) {
            return Ok(());
        }
        let token = self.reactor.enrol(self, &auth_stream)?;
        let len = state.strands.len().max(index + 1);
        state.strands.resize_with(len, || None);
        state.strands[index] = Some(Strand::new(auth_stream, token, is_dialled_here(index)));
        state.report_all_due();
        state.changes += 1;
        state.wake_sleepers(None);
        Ok(())
    }

    /// This end's first strand could not be connected.
    pub fn give_up(&self, reason: &str) {
        let mut state = self.state.lock();
        state.fail(format!("could not be made ({reason})"));
        state.wake_sleepers(None);
    }

    /// For the watch thread. `None` while another thread is using the wire.
    pub fn status(&self) -> Option<WireStatus> {
        let state = &mut *self.state.try_lock()?;
        let mut strands = state.strands.iter_mut().flatten();
        let longest = strands.try_fold(None, |longest, strand| {
            strand.unacknowledged_for().map(|time| time.max(longest))
        });
        let longest = longest.inspect_err(|cause| state.note_broken(cause)).ok().flatten();
        Some(match &state.failure {
            Some(how) => WireStatus::Failed(how.clone()),
            None if state.wanted > 0 && !state.has_strand(FIRST_OUT) => WireStatus::Connecting,
            None => longest.map_or(WireStatus::Working, WireStatus::Unacknowledged),
        })
    }

    /// What no channel's user does: for the watch thread, once a tick. Returns false if another
    /// thread is using the wire.
    fn tidy(&self, retired: &RetiredGroups) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        let state = &mut *state;
        let changes = state.changes;
        state.flush();
        state.idle =
            (changes, if state.idle.0 == changes { state.idle.1.wrapping_add(1) } else { 1 });
        if state.idle.1.is_multiple_of(IDLE_TICKS) {
            while state.stash_more() {}
        }
        state.channels.retain(|&id, _| !retired.contains(id));
        state.sleepers.retain(|sleeper| !retired.contains(sleeper.0));
        state.channels.values_mut().for_each(Channel::free_stash);
        state.report_all_due();
        if state.changes != changes {
            state.wake_sleepers(None);
        }
        true
    }

    /// Before closing: whether the other host has all that we wrote. The kernel would go on sending
    /// it, but a container's network may end with this process.
    fn is_delivered(&self) -> bool {
        let state = &mut *self.state.lock();
        state.flush();
        let strands = state.strands.iter_mut().flatten();
        state.failure.is_some() || strands.into_iter().all(Strand::is_delivered)
    }
}

impl Drop for DataConnection {
    fn drop(&mut self) {
        self.reactor.note_closed(self.state.lock().strands.iter().flatten().count());
    }
}

impl State {
    fn has_strand(&self, index: usize) -> bool {
        self.strands.get(index).is_some_and(Option::is_some)
    }

    fn channel(&mut self, id: ChannelId) -> &mut Channel {
        self.channels.entry(id).or_default()
    }

    fn wake_sleepers(&mut self, but: Option<ChannelId>) {
        for (_, waker) in self.sleepers.extract_if(.., |sleeper| Some(sleeper.0) != but) {
            waker();
        }
    }

    fn note_broken(&mut self, cause: &io::Error) {
        self.fail(format!("has failed ({cause})"));
    }

    fn fail(&mut self, how: String) {
        self.failure.get_or_insert(how);
        self.changes += 1;
    }
}
