//! Verdicts, which say why a group cannot go on and who is at fault, and the departures that cause
//! them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::identity::{MemberId, PeerInfo};

/// A process that ends this soon after a verdict is taken to have ended because of it.
const EXITING: Duration = Duration::from_secs(5);

/// Bounds the size of a verdict and of a report of waits.
pub const MOST_LINES: usize = 16;
const MOST_CHARS: usize = 16_000;

/// The kinds of error that end a group. The public `allfold::ErrorKind` says what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum VerdictKind {
    Dead,
    Unreachable,
    Late,
    Mismatch,
    Aborted,
    Excluded,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub kind: VerdictKind,
    /// Who is at fault. They need not be in the group.
    pub culprits: Vec<MemberId>,
    pub reason: String,
}

/// A verdict that failed a member's call, in any of its groups.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cause {
    pub group: String,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DepartureKind {
    /// The process has ended, as its pidfd shows.
    Died,
    /// The member announced that it was leaving.
    Left,
    /// The connection is gone, and the process may not be. The text completes "rank 2 ...".
    Lost(String),
}

impl DepartureKind {
    pub fn hung_up() -> Self {
        Self::Lost("closed its connection".to_owned())
    }
}

/// How a member stopped being part of its groups.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departure {
    pub kind: DepartureKind,
    /// The last verdict that the member had reached, and how long before its departure.
    pub cause: Option<(Cause, Duration)>,
}

impl Verdict {
    pub fn against(kind: VerdictKind, culprits: Vec<MemberId>, mut reason: String) -> Self {
        if let Some((end, _)) = reason.char_indices().nth(MOST_CHARS) {
            reason.replace_range(end.., " ...");
        }
        Self { kind, culprits, reason }
    }

    /// `what` completes "rank 2 (host b, pid 4711) ...".
    pub fn on_rank(kind: VerdictKind, info: &PeerInfo, rank: usize, what: &str) -> Self {
        Self::against(kind, vec![info.id], format!("{} {what}", info.as_rank(rank)))
    }

    pub fn silent(info: &PeerInfo, rank: usize, silence: Duration) -> Self {
        let what = format!("has sent no heartbeat for {silence:.1?}: it is frozen or cut off");
        Self::on_rank(VerdictKind::Unreachable, info, rank, &what)
    }

    /// One verdict against all of these verdicts' culprits.
    pub fn joining(kind: VerdictKind, verdicts: Vec<Self>) -> Self {
        let shown = verdicts.iter().take(MOST_LINES).map(|verdict| verdict.reason.as_str());
        let mut reason = shown.collect::<Vec<_>>().join(";\n  ");
        if verdicts.len() > MOST_LINES {
            reason += &format!(";\n  and likewise {} more", verdicts.len() - MOST_LINES);
        }
        Self::against(kind, verdicts.into_iter().flat_map(|it| it.culprits).collect(), reason)
    }

    /// The ranks at fault among `members`. A member that only passed the verdict on is not one.
    pub fn ranks(&self, members: impl Iterator<Item = MemberId>) -> Vec<usize> {
        members.enumerate().filter(|(_, id)| self.culprits.contains(id)).map(|it| it.0).collect()
    }
}

impl Departure {
    /// Whether the member left in an orderly way, and so will never touch shared memory again.
    pub fn has_left(&self) -> bool {
        matches!(self.kind, DepartureKind::Left)
    }

    /// The verdict on a call that needed the member. One that gave up because of another member
    /// passes the blame on.
    pub fn verdict(&self, info: &PeerInfo, rank: usize) -> Verdict {
        let (kind, what) = match &self.kind {
            DepartureKind::Died => (VerdictKind::Dead, "died"),
            DepartureKind::Left => (VerdictKind::Aborted, "left the group while it was needed"),
            DepartureKind::Lost(how) => (VerdictKind::Unreachable, how.as_str()),
        };
        let mut verdict = Verdict::on_rank(kind, info, rank, what);
        if let Some((Cause { group, verdict: cause }, age)) = &self.cause {
            verdict.reason += &format!(", after its group {group:?} had failed: {}", cause.reason);
            // A mismatch is that group's alone, and a much later death is a fault of its own.
            if cause.kind != VerdictKind::Mismatch && (self.has_left() || *age < EXITING) {
                verdict.kind = cause.kind;
                verdict.culprits.clone_from(&cause.culprits);
            }
        }
        verdict
    }
}
