//! What the ranks of a group that spans hosts tell each other, by way of their neighbours.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cause, Departure, DepartureKind, Verdict, Wait};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Update {
    /// Some rank has done its part of all collectives before `from_seq`, and will do no more.
    Failed {
        from_seq: u64,
        verdict: Verdict,
    },
    /// It has a will if the rank itself is the source, and has not gone on to another epoch.
    Gone {
        rank: usize,
        departure: Departure,
        leave_notice: Option<LeaveNotice>,
    },
    /// How long `witness` had not heard from `rank`. Zero takes it back.
    Silent {
        rank: usize,
        witness: usize,
        version: u64,
        silence: Duration,
    },
    /// Some rank is stuck in this collective, and wants every rank's standing.
    Ask {
        seq: u64,
    },
    Standing {
        rank: usize,
        version: u64,
        standing: Standing,
    },
}

/// What a rank had sent when it left. The news can overtake that data.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LeaveNotice {
    /// Its last collective.
    pub finished: u64,
    /// How many frames of sends and receives it wrote to each rank on another host.
    pub frames: Vec<(usize, u64)>,
}

/// Where a rank stands with the collective that was asked about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub asked: u64,
    /// The collective asked about if the rank has entered it, or else the last that it has.
    pub entered: u64,
    /// That call's signature and tables, unless it is long past.
    pub call: Option<([u64; 3], Vec<u64>)>,
    pub waits: Vec<Wait>,
}

/// Of the facts about one topic, only the one with the highest version counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Failed,
    Gone(usize),
    Silent(usize, usize),
    Ask,
    Standing(usize),
}

impl Update {
    /// In the rank's own words.
    pub fn left(
        rank: usize,
        cause: Option<(Cause, Duration)>,
        leave_notice: Option<LeaveNotice>,
    ) -> Self {
        Self::Gone {
            rank,
            departure: Departure { departure_kind: DepartureKind::Left, cause },
            leave_notice,
        }
    }

    pub fn topic(&self) -> Topic {
        match *self {
            Self::Failed { .. } => Topic::Failed,
            Self::Gone { rank, .. } => Topic::Gone(rank),
            Self::Silent { rank, witness, .. } => Topic::Silent(rank, witness),
            Self::Ask { .. } => Topic::Ask,
            Self::Standing { rank, .. } => Topic::Standing(rank),
        }
    }

    pub fn version(&self) -> u64 {
        match self {
            Self::Failed { from_seq, .. } => u64::MAX - from_seq,
            Self::Gone { departure, leave_notice, .. } => {
                let certainty = match departure.departure_kind {
                    _ if leave_notice.is_some() => 3,
                    DepartureKind::Left => 2,
                    DepartureKind::Died => 1,
                    DepartureKind::Lost(_) => 0,
                };
                // A witness that had no connection to the rank has not heard why it gave up.
                2 * certainty + u64::from(departure.cause.is_some())
            }
            Self::Ask { seq: version }
            | Self::Silent { version, .. }
            | Self::Standing { version, .. } => *version,
        }
    }

    /// Whether the ranks that it names exist.
    pub fn fits(&self, size: usize) -> bool {
        match self.topic() {
            Topic::Failed | Topic::Ask => true,
            Topic::Gone(rank) | Topic::Standing(rank) => rank < size,
            Topic::Silent(rank, witness) => rank.max(witness) < size,
        }
    }
}
