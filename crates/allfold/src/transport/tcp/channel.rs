//! One stream of frames on a wire, and the header that carries each.

use std::collections::VecDeque;

use allfold_proto::membership::Epoch;
use bytemuck::{Pod, Zeroable};

use crate::transport::shm::ring::Frame;

/// The most that a channel may have written and its reader not yet taken. It bounds the stash.
pub(super) const WINDOW_BYTES: u64 = 4 << 20;

/// Receipts for this much are reported at once.
const MUCH_RECEIVED: u64 = 16 << 10;

/// A group's epoch, with its last two bits for the track.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct ChannelId(u64);

impl ChannelId {
    pub fn new(epoch: Epoch, track: usize) -> Self {
        Self(epoch.0 as u64 & !3 | track as u64)
    }

    /// The same for all channels of a group.
    pub(super) fn group(self) -> Self {
        Self(self.0 & !3)
    }
}

/// What a channel's reader has done, from its beginning.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Counts {
    pub taken_bytes: u64,
    pub receipts: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub channel: ChannelId,
    pub counts: Counts,
    /// As the sender numbers its strands.
    pub next_strand: u16,
    /// Not zero if the receiver may write on this strand once it has read the frame.
    pub hands_over: u16,
    /// Zero if the header only reports the counts.
    pub has_frame: u32,
    pub frame: Frame,
}

/// Why the channel's last operations did not succeed.
#[derive(Clone, Copy, Default)]
pub(super) struct Awaits {
    pub input: bool,
    pub credit: bool,
    pub room: bool,
    /// The kernel has yet to send its bytes.
    pub departure: bool,
}

#[derive(Default)]
pub(super) struct Channel {
    /// Frames whose headers have been read, and as much of their bodies as was in someone's way.
    pub frames_in: VecDeque<Frame>,
    pub stash: VecDeque<u8>,
    /// How much of the first frame's body has been read.
    pub body_read: usize,
    pub arrived_bytes: u64,
    pub own: Counts,
    pub reported: Counts,

    pub written_bytes: u64,
    pub theirs: Counts,
    /// Where its last frame ends on each strand, until all have been sent.
    pub ends: Vec<u64>,

    /// Written, and read.
    pub frames: [u64; 2],
    pub awaits: Awaits,
    /// The wire's count of changes when the channel last went to sleep.
    pub seen: u64,
}

/// What a frame counts against the window.
pub(super) fn cost(frame: &Frame) -> u64 {
    (size_of::<Frame>() + frame.body_bytes as usize) as u64
}

impl Channel {
    pub fn has_credit(&self, frame: &Frame) -> bool {
        self.written_bytes + cost(frame) <= self.theirs.taken_bytes.saturating_add(WINDOW_BYTES)
    }

    pub fn has_body(&self) -> bool {
        let has = |frame: &Frame| self.body_read + self.stash.len() >= frame.body_bytes as usize;
        self.frames_in.front().is_some_and(has)
    }

    pub fn owes_much(&self) -> bool {
        self.own.taken_bytes - self.reported.taken_bytes >= WINDOW_BYTES / 2
            || self.own.receipts - self.reported.receipts >= MUCH_RECEIVED
    }

    pub fn owes_receipts(&self) -> bool {
        self.own.receipts != self.reported.receipts
    }

    pub fn free_stash(&mut self) {
        if self.stash.is_empty() {
            self.stash.shrink_to(64 << 10);
        }
    }
}
