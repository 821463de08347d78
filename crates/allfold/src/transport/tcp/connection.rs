//! The data connection to one member on another host: the operations of its channels, and the
//! management of its sockets. No method blocks on the network.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use allfold_proto::membership::MemberId;

use super::channel::{ChannelId, ChannelState};
use super::direction::{FIRST_IN, FIRST_OUT, is_dialled_here, renumber};
use super::retired::RetiredGroups;
use super::socket::DataSocket;
use super::socket_set::SocketSet;
use super::state::{MAX_SOCKETS, State};
use crate::memory::{BadRange, Span};
use crate::net::AuthStream;
use crate::sync::Mutex;
use crate::transport::framing::Frame;
use crate::transport::interface::Waker;
use crate::transport::message::Purpose;

/// A connection that has been idle for this many ticks is read into the stashes. That way, a sender
/// is not blocked for long because its data arrived before the receiver's call.
const IDLE_TICKS: u32 = 5;

/// Whether what this end writes on a data connection reaches the other end.
pub(crate) enum DataConnectionStatus {
    Working,
    /// This end has no socket to write on yet.
    Connecting,
    /// The kernel is waiting for an acknowledgement, and got its last one this long ago.
    Unacknowledged(Duration),
    /// The text completes "the data connection ...".
    Failed(String),
}

/// All the TCP sockets that carry data between this endpoint and one member on another host.
pub(crate) struct DataConnection {
    peer: MemberId,
    socket_set: Arc<SocketSet>,
    pub(super) state: Mutex<State>,
}

impl DataConnection {
    pub(super) fn new(peer: MemberId, socket_set: Arc<SocketSet>) -> Arc<Self> {
        let state = State { reading: FIRST_IN, writing: FIRST_OUT, ..State::default() };
        Arc::new(Self { peer, socket_set, state: Mutex::new(state) })
    }

    /// Identifies this connection in the poller's events.
    pub(super) fn token(self: &Arc<Self>) -> u64 {
        Arc::as_ptr(self).addr() as u64
    }

    /// Runs one operation of a channel, and wakes the others if it changed anything.
    pub(super) fn with<T>(&self, id: ChannelId, operation: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state.lock();
        let changes = state.changes;
        state.flush();
        let outcome = operation(state);
        if state.changes != changes {
            state.wake_sleepers(Some(id));
        }
        self.request_sockets(state);
        outcome
    }

    fn request_sockets(&self, state: &mut State) {
        while state.requested < state.wanted.min(self.socket_set.most_sockets) {
            self.socket_set.request(self.peer, Purpose::Data(2 * state.requested));
            state.requested += 1;
        }
    }

    /// Writes a whole frame. Returns false, and writes nothing, if there is no credit or no room.
    pub fn write(&self, id: ChannelId, frame: Frame, body: Span<'_>) -> Result<bool, BadRange> {
        self.with(id, |state| state.write(id, frame, body, false))
    }

    /// Like `write`, but a short frame waits for the next one, to share its packet, or for `flush`.
    pub fn write_corked(
        &self,
        id: ChannelId,
        frame: Frame,
        body: Span<'_>,
    ) -> Result<bool, BadRange> {
        self.with(id, |state| state.write(id, frame, body, true))
    }

    /// Sends corked frames, and continues with what is left of earlier writes.
    pub fn flush(&self, id: ChannelId) {
        self.with(id, State::uncork);
    }

    /// Whether the channel's frames have left this host, so that they arrive even if we exit.
    pub fn is_sent(&self, id: ChannelId) -> bool {
        self.with(id, |state| state.is_sent(id))
    }

    /// The channel's next frame. It stays until `read_body` has returned true.
    pub fn peek(&self, id: ChannelId) -> Option<Frame> {
        self.with(id, |state| state.peek(id))
    }

    /// Reads that frame's body. Returns false while some of it is missing, and must then be called
    /// again with the same destination.
    pub fn read_body(&self, id: ChannelId, to: Span<'_>) -> Result<bool, BadRange> {
        self.with(id, |state| state.read_body(id, to))
    }

    /// Adds to the channel's count of receipts, which the other end learns within a tick.
    pub fn add_receipt(&self, id: ChannelId, bytes: u64) {
        self.with(id, |state| {
            state.channel(id).own.receipts += bytes;
            state.report_if(id, ChannelState::is_report_due);
        });
    }

    /// Whether the other end's count of receipts has reached `least`.
    pub fn has_receipts(&self, id: ChannelId, least: u64) -> bool {
        self.with(id, |state| state.read_until(id, |channel| channel.theirs.receipts >= least))
    }

    /// How many frames the channel has written, and read.
    pub fn frames(&self, id: ChannelId) -> [u64; 2] {
        self.state.lock().channels.get(&id).map_or([0; 2], |channel| channel.frames)
    }

    /// Arranges for `waker` to be called once the channel's last operations may succeed. Returns
    /// true if the caller must also wake by a timer, because the channel waits for the kernel to
    /// send its bytes, and no event reports that.
    pub fn register_waker(&self, id: ChannelId, waker: &Waker) -> bool {
        let state = &mut *self.state.lock();
        let (changes, reading, writing) = (state.changes, state.reading, state.writing);
        let awaits = state.channel(id).awaits;
        // The state may have changed since one of the last operations, so have the caller retry.
        if std::mem::replace(&mut state.channel(id).seen, changes) != changes {
            waker();
            return false;
        }
        if !state.sleepers.iter().any(|sleeper| sleeper.0 == id) {
            state.sleepers.push((id, Arc::clone(waker)));
        }
        let (may_read, may_write) = (!state.is_closed, state.failure.is_none());
        for (index, socket) in state.sockets.iter_mut().enumerate() {
            if let Some(socket) = socket {
                let input = may_read && (awaits.input || awaits.credit) && index == reading;
                let room = may_write && (socket.is_blocked() || awaits.room && index == writing);
                socket.arm(&self.socket_set.poller, input, room);
            }
        }
        awaits.transmission
    }

    /// Called by the reactor when an armed socket is ready.
    pub(super) fn on_ready(&self) {
        let state = &mut *self.state.lock();
        state.sockets.iter_mut().flatten().for_each(DataSocket::disarm);
        state.wake_sleepers(None);
    }

    /// Whether nothing more can arrive from a peer that has left or died. The peer cannot have
    /// written anything before this end accepted its first socket.
    pub fn is_drained(&self) -> bool {
        let state = self.state.lock();
        state.is_closed || !state.has_socket(FIRST_IN)
    }

    /// Whether neither end has ever had anything to send.
    pub fn is_unused(&self) -> bool {
        self.state.lock().wanted == 0
    }

    /// For a peer that has left or died: makes this end notice a reset that only the peer's host
    /// has seen, so that `is_drained` can become true.
    pub fn probe(&self) {
        self.state.lock().sockets.iter().flatten().for_each(DataSocket::probe);
    }

    /// Asks for this end's first socket, even if there is nothing to write yet.
    pub fn connect(&self) {
        let state = &mut *self.state.lock();
        state.wanted = state.wanted.max(1);
        self.request_sockets(state);
    }

    /// Adds a socket that the other end has dialled. `index` is the other end's index for it.
    pub fn add_accepted(self: &Arc<Self>, index: usize, auth_stream: AuthStream) -> io::Result<()> {
        if is_dialled_here(index) {
            self.install(renumber(index), auth_stream)?;
            // Even an end that only receives needs a socket, to send credit and receipts.
            self.connect();
        }
        Ok(())
    }

    /// Adds a socket. `index` is this end's index for it.
    pub fn install(self: &Arc<Self>, index: usize, auth_stream: AuthStream) -> io::Result<()> {
        let state = &mut *self.state.lock();
        if index >= MAX_SOCKETS || state.has_socket(index) {
            return Ok(());
        }
        let token = self.token();
        self.socket_set.add(&auth_stream, token)?;
        let len = state.sockets.len().max(index + 1);
        state.sockets.resize_with(len, || None);
        state.sockets[index] = Some(DataSocket::new(auth_stream, token, is_dialled_here(index)));
        state.send_due_reports();
        state.changes += 1;
        state.wake_sleepers(None);
        Ok(())
    }

    /// Records that this end's first socket could not be connected.
    pub fn fail_to_connect(&self, reason: &str) {
        let mut state = self.state.lock();
        state.fail(format!("could not be made ({reason})"));
        state.wake_sleepers(None);
    }

    /// The status, for the watch thread. `None` while another thread is using the connection.
    pub fn status(&self) -> Option<DataConnectionStatus> {
        let state = &mut *self.state.try_lock()?;
        let mut sockets = state.sockets.iter_mut().flatten();
        let longest = sockets.try_fold(None, |longest, socket| {
            socket.unacknowledged_for().map(|time| time.max(longest))
        });
        let longest = longest.inspect_err(|cause| state.note_broken(cause)).ok().flatten();
        Some(match &state.failure {
            Some(how) => DataConnectionStatus::Failed(how.clone()),
            None if state.wanted > 0 && !state.has_socket(FIRST_OUT) => {
                DataConnectionStatus::Connecting
            }
            None => {
                longest.map_or(DataConnectionStatus::Working, DataConnectionStatus::Unacknowledged)
            }
        })
    }

    /// The watch thread calls this once a tick. It continues unfinished writes, reads an idle
    /// connection, drops the channels of ended groups and sends reports that are due. Returns false
    /// if another thread is using the connection.
    pub(super) fn maintain(&self, retired: &RetiredGroups) -> bool {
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
        state.channels.values_mut().for_each(ChannelState::free_stash);
        state.send_due_reports();
        if state.changes != changes {
            state.wake_sleepers(None);
        }
        true
    }

    /// Whether the other host has all that we wrote. An endpoint waits for that before it closes:
    /// the kernel would go on sending, but a container's network may end with this process.
    pub(super) fn is_delivered(&self) -> bool {
        let state = &mut *self.state.lock();
        state.flush();
        let sockets = state.sockets.iter_mut().flatten();
        state.failure.is_some() || sockets.into_iter().all(DataSocket::is_delivered)
    }
}

impl Drop for DataConnection {
    fn drop(&mut self) {
        self.socket_set.note_closed(self.state.lock().sockets.iter().flatten().count());
    }
}
