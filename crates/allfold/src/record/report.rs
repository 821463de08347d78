//! What a live member tells `allfold status`, as JSON. Unlike a record, a report is never stored.

use serde::{Deserialize, Serialize};

use super::format::Record;

/// A client sends this in place of a greeting. The answer is the same bytes, with the descriptor of
/// a file that holds the report as JSON. The number is the version of the report's format.
pub(crate) const STATUS_REQUEST: &[u8] = b"allfold report 2";

/// A member's record, and what it sees now.
#[derive(Serialize, Deserialize)]
pub struct Report {
    /// What it has done.
    pub record: Record,
    /// The current state of each group that the member has not left.
    pub groups: Vec<GroupStatus>,
}

/// What a member sees of one group.
#[derive(Serialize, Deserialize)]
pub struct GroupStatus {
    /// As in the record.
    pub group_id: String,
    /// Its oldest collective and its oldest transfer that have not ended.
    pub calls: Vec<Pending>,
    /// What it knows about the other ranks, leaving out those of which it knows nothing.
    pub peers: Vec<PeerStatus>,
}

/// A call that has not ended.
#[derive(Serialize, Deserialize)]
pub struct Pending {
    /// Such as `all_reduce`.
    pub name: String,
    /// As in the record.
    pub number: u64,
    /// False for a send or a receive.
    pub is_collective: bool,
    /// Whether a thread of the program is waiting for a call of this kind.
    pub is_blocking: bool,
    /// The ranks that hold it up.
    pub waits_for: Vec<usize>,
    /// Whether another library moves its data, and the rank's own device has not come to it.
    #[serde(default)]
    pub is_unreached: bool,
    /// How long it has been running, to within one tick of the watch thread.
    pub age_ms: u64,
}

/// What one rank knows of another.
#[derive(Serialize, Deserialize)]
pub struct PeerStatus {
    /// Whom it is about.
    pub rank: usize,
    /// If it has gone or fallen silent.
    pub absence: Option<Absence>,
    /// The last collective that it is known to have entered.
    pub entered: Option<u64>,
    /// The calls in which it says that it is blocked, for people.
    pub waits: Vec<String>,
}

/// How a rank is missing.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Absence {
    /// Its process has ended.
    Dead,
    /// It has left the group.
    Left,
    /// Its connection has closed, or its heartbeat has stopped.
    Unreachable,
}
