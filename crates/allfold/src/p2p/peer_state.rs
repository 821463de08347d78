//! What a rank keeps for each peer: the pipe, the eager budget, and the unexpected messages.

use std::collections::VecDeque;

use super::envelope::Envelope;
use super::frames::EAGER;
use crate::group::GroupState;
use crate::memory::{BadRange, Span};
use crate::transport::{Frame, Pipe};

/// This rank's end of the pipe to one peer.
pub(crate) struct PeerState {
    pub pipe: Pipe,
    /// The bytes of all eager frames so far.
    pub eager_bytes: u64,
    /// A send could not write its first frame in this pass. Later sends wait, to keep the order.
    pub is_send_blocked: bool,
    /// At least this many of `eager_bytes` have reached their receives.
    delivered: u64,
}

impl PeerState {
    pub fn new(pipe: Pipe) -> Self {
        Self { pipe, eager_bytes: 0, is_send_blocked: false, delivered: 0 }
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

    /// Whether the eager budget allows this frame. The budget bounds the memory that the receiver
    /// needs for messages that arrive before their receives.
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

/// One peer's eager messages and offers that no receive has matched yet. They were taken out of the
/// pipe to get at the frames behind them.
pub(super) struct UnexpectedQueue {
    pub frames: VecDeque<Frame>,
    pub bodies: Vec<u8>,
}

impl UnexpectedQueue {
    /// Stores a frame's header, and returns the room for its body.
    pub fn keep(&mut self, frame: Frame, budget: usize) -> Result<Span<'_>, BadRange> {
        let start = self.bodies.len();
        if start + frame.body_bytes as usize > budget {
            return Err(BadRange);
        }
        self.bodies.resize(start + frame.body_bytes as usize, 0);
        self.frames.push_back(frame);
        Ok(Span::of_mut(&mut self.bodies[start..]))
    }
}
