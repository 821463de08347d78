//! The messages between a send and its receive, and the steps that each of the two takes.
//!
//! A transfer goes through one of these sequences of phases:
//!
//! | Message | Phases |
//! |---|---|
//! | Small | `Eager` |
//! | Any other | `Rendezvous`, `Chunks` |
//! | Between two GPUs of one host | `Rendezvous`, `Negotiation`, and `Loans` or else `Chunks` |

use allfold_kernels::DType;

use super::envelope::Direction;
use crate::transport::Tag;

/// The kinds of message. The first three *announce* a send: they are matched by the user's tag,
/// which is their first word. The words of the others are the number of the request that they
/// follow, and the index of their chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// All the bytes of a small send.
    Eager,
    /// A request to send, whose second word is the length. Both ends number a pair's requests.
    Request,
    /// The same, for bytes on a GPU.
    RequestFromDevice,
    /// Says that a receive has matched, and whether its buffer is on a GPU.
    ClearToSend,
    /// Offers slots in the sender's device pool.
    Offer,
    /// Says whether the receiver can read those.
    Answer,
    /// The bytes. They are cut into chunks only if they pass through pinned memory at either end.
    Chunk,
    /// Says that a chunk is in its slot.
    Loan,
    /// Says that the receiver has copied it.
    Return,
}

impl Kind {
    #[inline]
    pub fn tag(self, dtype: DType, words: [u64; 2]) -> Tag {
        Tag { kind: (self as u32) << DType::CODE_BITS | dtype.code(), words }
    }
}

/// What a receiver learns from the first message of a send.
#[derive(Clone, Copy)]
pub(super) struct Announcement {
    pub kind: Kind,
    pub tag: u64,
    pub dtype: DType,
    pub bytes: u64,
    /// A request's number, or the key under which an eager message's bytes are stored.
    pub number: u64,
    /// Grows with the order in which messages arrive.
    pub arrival: u64,
}

impl Announcement {
    /// `None` if the message is of another kind.
    pub fn of(Tag { kind, words: [tag, length] }: Tag, bytes: usize) -> Option<Self> {
        let dtype = DType::from_code(kind.into());
        let kinds = [Kind::Eager, Kind::Request, Kind::RequestFromDevice];
        let kind = kinds.into_iter().find(|&it| it as u32 == kind >> DType::CODE_BITS)?;
        let bytes = if kind == Kind::Eager { bytes as u64 } else { length };
        Some(Self { kind, tag, dtype, bytes, number: 0, arrival: 0 })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Eager,
    Rendezvous,
    Negotiation,
    Chunks,
    Loans,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Send(Kind),
    Recv(Kind),
    /// A transfer of host memory skips it.
    OnDevice(DeviceStep),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeviceStep {
    /// Gets pinned memory for the chunk.
    Pin,
    /// Copies the chunk between the user's buffer and its slot.
    Copy,
    /// Leases slots in this rank's device pool.
    Lease,
    /// Maps the pool that the sender has offered.
    Map,
}

impl Phase {
    /// The steps of this phase. `Chunks` and `Loans` repeat theirs for each chunk.
    pub fn steps(self, direction: Direction) -> &'static [Step] {
        use DeviceStep::*;
        use Kind::*;
        use Step::*;
        match (self, direction) {
            (Self::Eager, Direction::Send) => &[Send(Eager)],
            (Self::Eager, Direction::Recv) => &[Recv(Eager), OnDevice(Copy)],
            (Self::Rendezvous, Direction::Send) => &[Send(Request), Recv(ClearToSend)],
            (Self::Rendezvous, Direction::Recv) => &[Send(ClearToSend)],
            (Self::Negotiation, Direction::Send) => &[OnDevice(Lease), Send(Offer), Recv(Answer)],
            (Self::Negotiation, Direction::Recv) => &[Recv(Offer), OnDevice(Map), Send(Answer)],
            (Self::Chunks, Direction::Send) => &[OnDevice(Pin), OnDevice(Copy), Send(Chunk)],
            (Self::Chunks, Direction::Recv) => &[OnDevice(Pin), Recv(Chunk), OnDevice(Copy)],
            (Self::Loans, Direction::Send) => &[OnDevice(Copy), Send(Loan), Recv(Return)],
            (Self::Loans, Direction::Recv) => &[Recv(Loan), OnDevice(Copy), Send(Return)],
        }
    }
}
