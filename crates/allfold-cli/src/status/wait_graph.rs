//! Follows the waits of stuck calls, through all groups, to the ranks that wait for nobody.

use std::collections::{BTreeSet, HashMap, HashSet};

use allfold::observe::Pending;

use super::responder::{Responder, Responders};

/// A call that has waited this long is stuck.
const STUCK_MS: u64 = 1000;

/// For each member that is blocked in a stuck call, the members that it waits for.
pub struct WaitGraph<'a>(HashMap<&'a str, Vec<&'a str>>);

impl<'a> WaitGraph<'a> {
    pub fn new(groups: &[Responders<'a>]) -> Self {
        let mut waits = HashMap::<_, Vec<_>>::new();
        for (responders, responder) in
            groups.iter().flat_map(|all| all.values().map(move |it| (all, it)))
        {
            for (_, rank) in awaited(responder, responders).filter(|(call, _)| call.is_blocking) {
                let member = responder.group.members.get(rank).map(|member| member.id.as_str());
                waits.entry(responder.record.member.id.as_str()).or_default().extend(member);
            }
        }
        Self(waits)
    }

    /// The ranks of this group that stuck calls wait for, and that are not stuck themselves.
    pub fn blockers(&self, responders: &Responders<'_>) -> BTreeSet<usize> {
        let mut blockers = BTreeSet::new();
        for responder in responders.values() {
            let is_stuck = |&rank: &usize| match responders.get(&rank) {
                Some(other) => self.0.contains_key(other.record.member.id.as_str()),
                None => responder.status.peers.iter().any(|peer| {
                    peer.rank == rank && peer.absence.is_none() && !peer.waits.is_empty()
                }),
            };
            blockers
                .extend(awaited(responder, responders).map(|it| it.1).filter(|it| !is_stuck(it)));
        }
        blockers
    }

    /// Whether some rank of this group is stuck, and so is every rank that it waits for,
    /// directly or through others.
    pub fn is_deadlocked(&self, responders: &Responders<'_>) -> bool {
        let ids = responders.values().map(|responder| responder.record.member.id.as_str());
        let mut queue: Vec<_> = ids.filter(|id| self.0.contains_key(id)).collect();
        let mut seen: HashSet<_> = queue.iter().copied().collect();
        while let Some(id) = queue.pop() {
            let Some(next) = self.0.get(id) else { return false };
            queue.extend(next.iter().filter(|&&id| seen.insert(id)));
        }
        !seen.is_empty()
    }
}

/// The responder's stuck calls, each paired with every rank that has not made the matching call.
fn awaited<'a>(
    responder: &'a Responder<'_>,
    responders: &'a Responders<'_>,
) -> impl Iterator<Item = (&'a Pending, usize)> {
    // A receive may be posted long before it is needed, and one from any rank needs none of them.
    let is_stuck = |call: &&Pending| {
        call.age_ms >= STUCK_MS
            && (call.is_collective || call.is_blocking && call.waits_for.len() == 1)
    };
    let is_met = move |call: &Pending, other: &Responder<'_>| {
        other.status.calls.iter().any(|theirs| match (call.is_collective, theirs.is_collective) {
            (true, true) => theirs.number == call.number && !theirs.waits_for.is_empty(),
            (false, false) => {
                (theirs.name == "send") != (call.name == "send")
                    && theirs.waits_for == [responder.group.rank]
            }
            _ => false,
        })
    };
    let calls = responder.status.calls.iter().filter(is_stuck);
    calls
        .flat_map(|call| call.waits_for.iter().map(move |&rank| (call, rank)))
        .filter(move |(call, rank)| !responders.get(rank).is_some_and(|other| is_met(call, other)))
}
