//! Finds the cause of a hang: follows who waits for whom, across groups, to the members that wait
//! for nobody, or to a cycle.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::identity::MemberId;

/// A call in which a thread of some member is blocked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub on: Vec<MemberId>,
    /// `rank 1 (host a, pid 7) waits in barrier #3 on group "tp" for rank 0`
    pub text: String,
}

pub struct Trace {
    /// The ends of the chains; or if they have none, the members on a cycle.
    pub culprits: Vec<MemberId>,
    /// The waits on the way, nearest first.
    pub waits: Vec<String>,
    pub is_cycle: bool,
}

/// `waits_of` must include the caller's own waits, or a cycle through it is missed.
pub fn trace(awaited: &[MemberId], waits_of: impl Fn(MemberId) -> Vec<Wait>) -> Trace {
    let mut edges: BTreeMap<MemberId, Vec<MemberId>> = BTreeMap::new();
    let mut texts = Vec::new();
    let mut queue = std::collections::VecDeque::from(awaited.to_vec());
    while let Some(member) = queue.pop_front() {
        edges.entry(member).or_insert_with(|| {
            let waits = waits_of(member);
            let on: Vec<_> = waits.iter().flat_map(|wait| wait.on.clone()).collect();
            queue.extend(&on);
            texts.extend(waits.into_iter().map(|wait| wait.text));
            on
        });
    }
    let ends = edges.iter().filter(|(_, on)| on.is_empty());
    let mut culprits: Vec<_> = ends.map(|(&member, _)| member).collect();
    let is_cycle = culprits.is_empty() && !edges.is_empty();
    if is_cycle {
        // Peel off the members that only lead into the cycle.
        culprits = edges.keys().copied().collect();
        loop {
            let before = culprits.clone();
            culprits.retain(|member| before.iter().any(|other| edges[other].contains(member)));
            if culprits.len() == before.len() {
                break;
            }
        }
    }
    Trace { culprits, waits: texts, is_cycle }
}
