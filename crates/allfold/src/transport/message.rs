//! What members say to each other over their socket or their line.

use allfold_proto::consensus::ConsensusMessage;
use allfold_proto::membership::{
    Cause, Epoch, GroupRequest, MemberId, PeerInfo, Update, Verdict, Wait,
};
use serde::{Deserialize, Serialize};

use super::device_pool::DevicePoolInfo;

/// Changes with these messages, and with the layout of a mailbox or of an endpoint's segment.
pub(crate) const PROTOCOL: u32 = 5;

/// The first message on a Unix socket.
#[derive(Serialize, Deserialize)]
pub(crate) enum FirstMessage {
    /// Each way. It carries the sender's segment, doorbell and exit notifier.
    Hello { protocol: u32, info: Box<PeerInfo> },
    /// Why the sender could not form this group. It then closes the socket, so that it needs only
    /// one descriptor to tell any number of members.
    FormingFailed(Epoch, Verdict),
}

/// What a member that dials another host says in the handshake.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Note {
    pub protocol: u32,
    pub from: MemberId,
    /// A store could hand out one member's address on another's card.
    pub to: MemberId,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Line,
    Strand(usize),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// For a group that is forming. On one host, it carries the sender's mailbox.
    Offer {
        epoch: Epoch,
        request: GroupRequest,
        local_ranks: usize,
        spans_hosts: bool,
        is_crowded: bool,
    },
    Notice(Epoch, Notice),
    /// Carries the memory of a buffer from `Group::alloc`.
    Export(u64),
    /// That buffer is gone.
    Withdraw(u64),
    /// Carries the sender's staging memory on one GPU.
    DevicePool(DevicePoolInfo),
    /// All the calls in which the sender has been blocked for a while.
    Waits(Vec<Wait>),
    /// A call of the sender has failed. Should it go now, this is why. `None` once it has recovered.
    Cause(Option<Cause>),
    Goodbye,
    /// Between hosts: the count of a heartbeat, which the receiver echoes.
    Beat(u64),
    Echo(u64),
    /// The sender's data connection gets no answer. The receiver is to dial its own, which shows
    /// whether it is out of descriptors.
    DialBack,
    Consensus(Box<Dispatch>),
}

/// A letter of an epoch's council. A request says why the epoch is over, as `Notice::Failed` does.
#[derive(Serialize, Deserialize)]
pub(crate) struct Dispatch {
    pub epoch: Epoch,
    pub cause: Option<(u64, Verdict)>,
    pub consensus_message: ConsensusMessage,
}

impl Message {
    pub fn consensus(
        epoch: Epoch,
        cause: Option<(u64, Verdict)>,
        consensus_message: ConsensusMessage,
    ) -> Self {
        Self::Consensus(Box::new(Dispatch { epoch, cause, consensus_message }))
    }
}

/// News about one group.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The sender has done its part of all collectives before `from_seq`, and will do no more.
    Failed {
        from_seq: u64,
        verdict: Verdict,
    },
    Left,
    /// In a group that spans hosts, once it has formed, these stand for the others.
    Updates(Vec<Update>),
}

impl Notice {
    /// The verdict that it announces, if any.
    pub fn verdict(&self) -> Option<&Verdict> {
        match self {
            Self::Failed { verdict, .. } => Some(verdict),
            Self::Left => None,
            Self::Updates(updates) => updates.iter().find_map(|update| match update {
                Update::Failed { verdict, .. } => Some(verdict),
                _ => None,
            }),
        }
    }
}
