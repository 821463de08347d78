//! The updates that the ranks of a group send each other. On one host there are only `Failed` and
//! `Gone`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::verdict::{Cause, Departure, DepartureKind, Verdict};
use super::wait_graph::Wait;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Update {
    /// Some rank has done its part of all collectives before `from_seq`, and will do no more.
    Failed {
        from_seq: u64,
        verdict: Verdict,
    },
    /// The rank has gone. There is a leave notice if the rank announced that itself, and has not
    /// moved on to another epoch.
    Gone {
        rank: usize,
        departure: Departure,
        leave_notice: Option<LeaveNotice>,
    },
    /// How long `observer` has had no heartbeat from `rank`. Zero retracts the report.
    Silent {
        rank: usize,
        observer: usize,
        version: u64,
        silence: Duration,
    },
    /// A status query: some rank is stuck in this collective, and wants every rank's
    /// [`CallStatus`].
    Ask {
        seq: u64,
    },
    CallStatus {
        rank: usize,
        version: u64,
        call_status: CallStatus,
    },
}

/// What a rank had sent when it left. This notice can arrive before that data, so a call fails only
/// after it has read all that the rank sent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LeaveNotice {
    /// Its last collective.
    pub finished: u64,
    /// How many frames of sends and receives it wrote to each rank on another host.
    pub frames: Vec<(usize, u64)>,
}

/// A rank's answer to a status query about collective number `asked`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallStatus {
    pub asked: u64,
    /// The collective asked about if the rank has entered it, or else the last that it has.
    pub entered: u64,
    /// That call's signature and tables, unless it is long past.
    pub call: Option<([u64; 3], Vec<u64>)>,
    /// The last external collective that its device has reached, up to the one asked about.
    pub reached: u64,
    pub waits: Vec<Wait>,
}

/// What an update is about. Of the updates on one topic, only the one with the highest version
/// counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Failed,
    Gone(usize),
    Silent(usize, usize),
    Ask,
    CallStatus(usize),
}

impl Update {
    /// A rank's own announcement that it is leaving.
    pub fn left(
        rank: usize,
        cause: Option<(Cause, Duration)>,
        leave_notice: Option<LeaveNotice>,
    ) -> Self {
        Self::Gone { rank, departure: Departure { kind: DepartureKind::Left, cause }, leave_notice }
    }

    /// The verdict that it announces, if any.
    pub fn verdict(&self) -> Option<&Verdict> {
        if let Self::Failed { verdict, .. } = self { Some(verdict) } else { None }
    }

    pub fn topic(&self) -> Topic {
        match *self {
            Self::Failed { .. } => Topic::Failed,
            Self::Gone { rank, .. } => Topic::Gone(rank),
            Self::Silent { rank, observer, .. } => Topic::Silent(rank, observer),
            Self::Ask { .. } => Topic::Ask,
            Self::CallStatus { rank, .. } => Topic::CallStatus(rank),
        }
    }

    pub fn version(&self) -> u64 {
        match self {
            Self::Failed { from_seq, .. } => u64::MAX - from_seq,
            Self::Gone { departure, leave_notice, .. } => {
                let certainty = match departure.kind {
                    _ if leave_notice.is_some() => 3,
                    DepartureKind::Left => 2,
                    DepartureKind::Died => 1,
                    DepartureKind::Lost(_) => 0,
                };
                // An observer that had no connection to the rank has not heard why it gave up.
                2 * certainty + u64::from(departure.cause.is_some())
            }
            Self::Ask { seq: version }
            | Self::Silent { version, .. }
            | Self::CallStatus { version, .. } => *version,
        }
    }

    /// Whether the ranks that it names exist.
    pub fn fits(&self, size: usize) -> bool {
        match self.topic() {
            Topic::Failed | Topic::Ask => true,
            Topic::Gone(rank) | Topic::CallStatus(rank) => rank < size,
            Topic::Silent(rank, observer) => rank.max(observer) < size,
        }
    }
}
