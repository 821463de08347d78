//! Finds the cause of a hang: follows who waits for whom, across groups, to the members that wait
//! for nobody, or to a cycle.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::identity::MemberId;
use super::verdict::MOST_LINES;

/// A call in which a thread of some member is blocked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    /// Empty if every rank has come, and the call is stuck in another library.
    pub on: Vec<MemberId>,
    /// `rank 1 (host a, pid 7) waits in barrier #3 on group "tp" for rank 0`
    pub text: String,
}

pub struct Trace {
    /// The members that wait for nothing; or if no chain ends, the members on a cycle.
    pub culprits: Vec<MemberId>,
    /// The waits on the way, nearest first.
    pub waits: Vec<String>,
    pub is_cycle: bool,
}

impl Trace {
    /// A line for each wait, to follow the reason of a verdict.
    pub fn lines(&self) -> String {
        let cycle = self.is_cycle.then_some("these waits form a cycle, so none of them can end");
        let lines = self.waits.iter().take(MOST_LINES).map(String::as_str).chain(cycle);
        lines.flat_map(|line| ["\n  ", line]).collect()
    }
}

/// `waits_of` must include the caller's own waits, or a cycle through it is missed.
pub fn trace(awaited: &[MemberId], waits_of: impl Fn(MemberId) -> Vec<Wait>) -> Trace {
    let mut edges: BTreeMap<MemberId, Vec<MemberId>> = BTreeMap::new();
    let (mut texts, mut culprits) = (Vec::new(), Vec::new());
    let mut queue = std::collections::VecDeque::from(awaited.to_vec());
    while let Some(member) = queue.pop_front() {
        edges.entry(member).or_insert_with(|| {
            let waits = waits_of(member);
            let on: Vec<_> = waits.iter().flat_map(|wait| wait.on.clone()).collect();
            queue.extend(&on);
            culprits.extend(waits.is_empty().then_some(member));
            texts.extend(waits.into_iter().map(|wait| wait.text));
            on
        });
    }
    culprits.sort_unstable();
    let is_cycle = !edges.is_empty() && edges.values().all(|on| !on.is_empty());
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
