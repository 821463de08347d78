//! [`Source`] and [`Tag`], which say what a receive matches, and the checks of a transfer's peer.

use allfold_kernels::DType;

use super::Group;
use crate::error::{Error, Result};
use crate::p2p::{Direction, Envelope, Probe, Selector};

/// Whom to receive from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Whichever rank has a message with the tag. Any rank's death fails the wait, since that
    /// rank may have been the one to send; ranks that have left the group are passed over.
    Any,
    /// This rank.
    Rank(usize),
}

impl From<usize> for Source {
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// Which of a sender's messages to receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tag {
    /// Its oldest, whatever the tag.
    Any,
    /// Its oldest with this tag.
    Is(u64),
}

impl From<u64> for Tag {
    fn from(tag: u64) -> Self {
        Self::Is(tag)
    }
}

impl Group {
    #[inline]
    pub(super) fn send_envelope(&self, dtype: DType, to: usize, tag: u64) -> Result<Envelope> {
        let (peer, tag) = (Some(to), Selector::Tag(tag));
        self.checked(Envelope { direction: Direction::Send, peer, tag, dtype, probe: None })
    }

    #[inline]
    pub(super) fn recv_envelope(&self, dtype: DType, from: Source, tag: Tag) -> Result<Envelope> {
        self.checked(incoming(dtype, from, tag))
    }

    pub(super) fn probe_envelope(&self, probe: Probe, from: Source, tag: Tag) -> Result<Envelope> {
        self.checked(Envelope { probe: Some(probe), ..incoming(DType::U8, from, tag) })
    }

    #[inline]
    fn checked(&self, envelope: Envelope) -> Result<Envelope> {
        self.0.endpoint.fork_guard().check()?;
        if self.0.runtime.group.is_over() || envelope.peer.is_some_and(|rank| rank >= self.size()) {
            self.check_slowly(envelope)?;
        }
        Ok(envelope)
    }

    #[cold]
    fn check_slowly(&self, envelope: Envelope) -> Result<()> {
        let group = &self.0.runtime.group;
        if group.is_over() {
            return Err(group.error(&envelope.label(group))).inspect_err(Error::await_record);
        }
        let refused =
            |error: Error| error.within(format_args!("{} was refused", envelope.label(group)));
        self.check_rank(envelope.peer.unwrap_or(0)).map_err(refused)
    }
}

#[inline]
fn incoming(dtype: DType, from: Source, tag: Tag) -> Envelope {
    let peer = match from {
        Source::Any => None,
        Source::Rank(rank) => Some(rank),
    };
    let tag = match tag {
        Tag::Any => Selector::AnyTag,
        Tag::Is(tag) => Selector::Tag(tag),
    };
    Envelope { direction: Direction::Recv, peer, tag, dtype, probe: None }
}
