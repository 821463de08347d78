//! Follows the waits of stuck calls, through all groups, to the ranks that wait for nobody.

use std::collections::{BTreeSet, HashMap, HashSet};

use allfold::observe::Pending;

use super::witness::{Witness, Witnesses};

/// A call that has waited this long is stuck.
const STUCK_MS: u64 = 1000;

/// For each member that is blocked in a stuck call, the members that it waits for.
pub struct Chains<'a>(HashMap<&'a str, Vec<&'a str>>);

impl<'a> Chains<'a> {
    pub fn new(groups: &[Witnesses<'a>]) -> Self {
        let mut waits = HashMap::<_, Vec<_>>::new();
        for (witnesses, witness) in
            groups.iter().flat_map(|all| all.values().map(move |it| (all, it)))
        {
            for (_, rank) in awaited(witness, witnesses).filter(|(call, _)| call.is_blocking) {
                let member = witness.group.members.get(rank).map(|member| member.id.as_str());
                waits.entry(witness.record.member.id.as_str()).or_default().extend(member);
            }
        }
        Self(waits)
    }

    /// The ranks of this group that stuck calls wait for, and that are not stuck themselves.
    pub fn ends(&self, witnesses: &Witnesses<'_>) -> BTreeSet<usize> {
        let mut ends = BTreeSet::new();
        for witness in witnesses.values() {
            let is_stuck = |&rank: &usize| match witnesses.get(&rank) {
                Some(other) => self.0.contains_key(other.record.member.id.as_str()),
                None => witness.scene.hearsay.iter().any(|heard| {
                    heard.rank == rank && heard.absence.is_none() && !heard.waits.is_empty()
                }),
            };
            ends.extend(awaited(witness, witnesses).map(|it| it.1).filter(|it| !is_stuck(it)));
        }
        ends
    }

    /// Whether some rank of this group is stuck, and so is everyone along its chains.
    pub fn is_deadlocked(&self, witnesses: &Witnesses<'_>) -> bool {
        let ids = witnesses.values().map(|witness| witness.record.member.id.as_str());
        let mut queue: Vec<_> = ids.filter(|id| self.0.contains_key(id)).collect();
        let mut seen: HashSet<_> = queue.iter().copied().collect();
        while let Some(id) = queue.pop() {
            let Some(next) = self.0.get(id) else { return false };
            queue.extend(next.iter().filter(|&&id| seen.insert(id)));
        }
        !seen.is_empty()
    }
}

/// The witness's stuck calls, with each rank that has not made its side of one.
fn awaited<'a>(
    witness: &'a Witness<'_>,
    witnesses: &'a Witnesses<'_>,
) -> impl Iterator<Item = (&'a Pending, usize)> {
    // A receive may be posted long before it is needed, and one from any rank needs none of them.
    let is_stuck = |call: &&Pending| {
        call.age_ms >= STUCK_MS
            && (call.is_collective || call.is_blocking && call.waits_for.len() == 1)
    };
    let is_met = move |call: &Pending, other: &Witness<'_>| {
        other.scene.calls.iter().any(|theirs| match (call.is_collective, theirs.is_collective) {
            (true, true) => theirs.number == call.number && !theirs.waits_for.is_empty(),
            (false, false) => theirs.name != call.name && theirs.waits_for == [witness.group.rank],
            _ => false,
        })
    };
    let calls = witness.scene.calls.iter().filter(is_stuck);
    calls
        .flat_map(|call| call.waits_for.iter().map(move |&rank| (call, rank)))
        .filter(move |(call, rank)| !witnesses.get(rank).is_some_and(|other| is_met(call, other)))
}
