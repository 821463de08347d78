//! Who is in a job, and who is to blame when it stops. Pure: it is handed what was seen and the
//! time that has passed.

pub mod contact;
mod cores;
mod gossip;
mod heartbeat;
mod overlay;
mod request;
mod update;
mod verdict;
mod wait_graph;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use contact::{Contact, PublicKey};
pub use cores::{Cores, MAX_CORES};
pub use gossip::Gossip;
pub use heartbeat::{HeartbeatAge, NOTABLE_SILENCE};
pub use request::GroupRequest;
pub use update::{LeaveNotice, Standing, Update};
pub use verdict::{Cause, Departure, DepartureKind, MOST_LINES, Verdict, VerdictKind};
pub use wait_graph::{Wait, trace};

/// Names an endpoint for its whole life, whatever its rank in any group.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct MemberId(pub u64);

/// Names one forming of one group. Every message about a group carries it, so none from an
/// earlier membership can be taken for a current one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Epoch(pub u128);

impl Epoch {
    /// The same on every member that passes the same facts.
    pub fn hash_of(updates: &impl Serialize) -> Self {
        let bytes = postcard::to_stdvec(updates).unwrap_or_default();
        Self(xxhash_rust::xxh3::xxh3_128(&bytes))
    }
}

/// How to reach a member, and how people can find its process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerInfo {
    pub id: MemberId,
    pub host: String,
    pub pid: u32,
    /// The rank that it started with in the whole job, if that is known. Re-forming keeps it.
    pub job_rank: Option<usize>,
    /// Differs each time the member hands its card out, and with it the group's epoch.
    pub ticket: u64,
    pub site: Site,
    pub cores: Cores,
    pub staging_bytes: usize,
    pub cuda_staging_bytes: usize,
    pub slice_bytes: Option<usize>,
    /// How to reach it from another host. Only in a group that spans hosts.
    pub contact: Option<Contact>,
}

/// Where a member is, as hashes that are equal for members in the same place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    /// They compete for cores.
    pub machine: u64,
    /// They share a network namespace.
    pub network: u64,
    /// They can share memory, which they go on to prove by passing some.
    pub host: u64,
}

impl PeerInfo {
    /// The name of the member's listener.
    pub fn address(&self) -> String {
        format!("member/{:016x}", self.id.0)
    }

    /// `rank 2 (host b, pid 4711)`, or `rank 2 (job rank 5, host b, pid 4711)`.
    pub fn as_rank(&self, rank: usize) -> String {
        match self.job_rank_unless(rank) {
            Some(job_rank) => format!("rank {rank} (job rank {job_rank}, {self})"),
            None => format!("rank {rank} ({self})"),
        }
    }

    /// Its rank in the job, if that is known and is not `rank`.
    pub fn job_rank_unless(&self, rank: usize) -> Option<usize> {
        self.job_rank.filter(|&job_rank| job_rank != rank)
    }
}

impl fmt::Display for PeerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, pid {}", self.host, self.pid)
    }
}
