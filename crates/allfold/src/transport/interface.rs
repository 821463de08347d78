//! [`Transport`], the interface through which collectives, sends and receives move their bytes.

use std::sync::Arc;

use crate::memory::{BadRange, Span, StagingLease};

/// Wakes the threads that sleep on a transport. It may run under the transport's lock, so it must
/// not use the transport.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// What pairs a send with its receive. A transport only compares tags, and gives them no meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tag {
    pub kind: u32,
    pub words: [u64; 2],
}

/// A send or a receive of one message, which may have any length.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    /// The caller's own number for it, by which the transport asks for its buffer.
    pub id: u64,
    pub tag: Tag,
    pub bytes: usize,
}

/// What one poll of a [`Transport`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// Nothing can move until the peer or the network does, or until a send is posted.
    Blocked,
    /// Part of a message has moved.
    Moved,
    /// The operation with this id has ended, and the transport will not use its buffer again.
    Completed(u64),
    /// No posted receive has the tag and the length of the next message. That message holds up
    /// those behind it until one has.
    Unmatched { tag: Tag, bytes: usize },
}

/// One channel to and from one peer. No method blocks.
///
/// The caller *posts* sends and receives, and then polls until each has completed. Messages with
/// the same tag meet their receives in the order in which both were posted. Messages with different
/// tags may overtake each other, but they begin to arrive in the order of their sends.
///
/// An operation holds no pointer. A poll asks `buffer` for the operation's bytes whenever it needs
/// them, so memory that a failed call has released cannot be touched by mistake.
pub trait Transport {
    fn post_send(&mut self, send: Operation);
    fn post_recv(&mut self, recv: Operation);

    /// Does a bounded amount of work on the posted sends. Poll until it is `Blocked` before waiting
    /// for the peer, since a short message may be held back to share a packet with the next.
    fn poll_send<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange>;

    /// Does a bounded amount of work on the next message that arrives.
    fn poll_recv<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange>;

    /// Whether the completed sends would arrive even if this process ended now.
    fn is_flushed(&mut self) -> bool;

    /// Call this before sleeping. It arranges for the thread to be woken once a poll that was
    /// `Blocked` may move. Returns true if the thread must also wake by a timer.
    fn register_waker(&self, waker: &Waker) -> bool;

    /// Forgets all posted operations, after the group has failed. Returns the staging memory that
    /// the peer may still use, which the caller must quarantine.
    fn cancel(&mut self) -> Vec<StagingLease>;
}
