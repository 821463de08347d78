//! What members say to each other over their socket.

use serde::{Deserialize, Serialize};

use crate::member::{Card, Cause, Epoch, Verdict, Wait};
use crate::sys::cpu::Cores;

/// Changes with these messages, and with the layout of a mailbox or of an endpoint's segment.
pub(crate) const PROTOCOL: u32 = 1;

/// The first message each way. It carries the sender's segment, doorbell and pidfd.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub protocol: u32,
    pub card: Card,
    pub cores: Cores,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// Carries the sender's mailbox for a group that is forming.
    Offer {
        epoch: Epoch,
        ranks: usize,
        is_crowded: bool,
    },
    Notice(Epoch, Notice),
    /// Carries the memory of a buffer from `Group::alloc`.
    Export(u64),
    /// That buffer is gone.
    Withdraw(u64),
    /// All the calls in which the sender has been blocked for a while.
    Waits(Vec<Wait>),
    /// A call of the sender has failed. Should it go now, this is why.
    Cause(Cause),
    Goodbye,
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
}
