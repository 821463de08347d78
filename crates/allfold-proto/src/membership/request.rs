//! Describes the group that a rank is forming, so that ranks that form different groups get an
//! error.

use serde::{Deserialize, Serialize};

use super::identity::{Epoch, PeerInfo};
use super::verdict::{Verdict, VerdictKind};

/// Errors show this many characters of a name, and this many members.
const MOST_SHOWN: usize = 200;

/// A group's epoch is a hash of all that the user said about the group, so groups that differ never
/// exchange data. Without this request, their members would wait for each other until the time-out.
#[derive(Clone, Serialize, Deserialize)]
pub struct GroupRequest {
    /// The same on all ranks that are forming their next group together, whatever they call it and
    /// however they order its members. One key with two epochs is a mismatch.
    pub key: Epoch,
    description: String,
}

impl GroupRequest {
    /// `ranks` are the members as the user listed them, or empty.
    pub fn new(key: Epoch, name: &str, ranks: &[usize]) -> Self {
        let name: String = name.chars().take(MOST_SHOWN).collect();
        let description = match ranks.split_at_checked(MOST_SHOWN) {
            _ if ranks.is_empty() => format!("group {name:?}"),
            Some((shown, [_, ..])) => format!("group {name:?} of ranks {shown:?} and more"),
            _ => format!("group {name:?} of ranks {ranks:?}"),
        };
        Self { key, description }
    }

    /// The verdict on two members with this key that ask for different groups.
    pub fn mismatch(mut sides: [(&PeerInfo, &Self); 2]) -> Verdict {
        sides.sort_by_key(|(_, request)| &request.description);
        let lines = sides.map(|(info, request)| format!("\n  {} ({info})", request.description));
        let reason = format!(
            "the ranks are forming different groups; all must make their groups in one order, \
             with the same names and member lists:{}",
            lines.concat()
        );
        Verdict::against(VerdictKind::Mismatch, sides.map(|(info, _)| info.id).to_vec(), reason)
    }
}
