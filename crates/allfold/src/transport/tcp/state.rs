//! The state of a data connection, behind its lock. `inbound`, `outbound` and `direction` add the
//! methods that read, write and choose sockets.

use std::collections::BTreeMap;
use std::io;

use super::channel::{ChannelId, ChannelState};
use super::socket::DataSocket;
use crate::settings::MAX_CONNECTIONS;
use crate::transport::interface::Waker;

/// The most sockets in one data connection. Each end dials up to half of them.
pub(super) const MAX_SOCKETS: usize = 2 * MAX_CONNECTIONS;

#[derive(Default)]
pub(super) struct State {
    pub sockets: Vec<Option<DataSocket>>,
    /// How many sockets this end wants to dial, and how many it has asked the watch thread for.
    pub wanted: usize,
    pub requested: usize,
    pub channels: BTreeMap<ChannelId, ChannelState>,
    /// The indices of the socket that is being read, and of the one for the next write.
    pub reading: usize,
    pub writing: usize,
    pub traffic: Traffic,
    pub arriving: Option<Arriving>,
    /// The bytes of consecutive long frames that found earlier data still unsent on their socket.
    pub backlog_bytes: usize,
    /// Counts every event that may have unblocked a channel.
    pub changes: u64,
    pub sleepers: Vec<(ChannelId, Waker)>,
    /// The value of `changes` at the last tick, and for how many ticks it has had that value.
    pub idle: (u64, u32),
    /// Nothing more can be read.
    pub is_closed: bool,
    /// How connecting, reading or writing first failed.
    pub failure: Option<String>,
}

/// The statistics from which the next socket is chosen.
#[derive(Default)]
pub(super) struct Traffic {
    /// How many frames have been written, and how many read.
    pub frames: [u64; 2],
    /// How many more sockets this end has handed over than it has been handed.
    pub handovers: i64,
}

/// The frame whose body is next in the socket.
#[derive(Clone, Copy)]
pub(super) struct Arriving {
    pub channel: ChannelId,
    /// How many bytes of the body are still unread.
    pub left: usize,
    pub next_socket: usize,
    pub is_handed_over: bool,
}

impl State {
    pub fn has_socket(&self, index: usize) -> bool {
        self.sockets.get(index).is_some_and(Option::is_some)
    }

    pub fn channel(&mut self, id: ChannelId) -> &mut ChannelState {
        self.channels.entry(id).or_default()
    }

    pub fn wake_sleepers(&mut self, but: Option<ChannelId>) {
        for (_, waker) in self.sleepers.extract_if(.., |sleeper| Some(sleeper.0) != but) {
            waker();
        }
    }

    pub fn note_broken(&mut self, cause: &io::Error) {
        self.fail(format!("has failed ({cause})"));
    }

    pub fn fail(&mut self, how: String) {
        self.failure.get_or_insert(how);
        self.changes += 1;
    }
}
