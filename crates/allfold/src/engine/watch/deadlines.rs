//! Warns of calls that take long, and finds who is to blame for one that takes too long.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use crate::engine::endpoint::directory::Hub;
use crate::engine::far::census::Census;
use crate::engine::group::Engine;
use crate::engine::lane::Stall;
use crate::engine::near::cells::Cells;
use crate::engine::near::route::Route;
use crate::engine::team::Team;
use crate::error::ErrorKind;
use crate::member::{self, Epoch, MOST_LINES, MemberId, NOTABLE_SILENCE, Verdict, Wait};
use crate::plan::{Signature, name_ranks};
use crate::sync::Ordering;

/// How long a mismatch waits for the ranks that have not entered, so as to show their calls too.
const MISMATCH_GRACE: Duration = Duration::from_millis(500);

/// A shorter wait is not worth telling the peers of.
const NOTABLE_WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Deadlines {
    warned: HashSet<(Epoch, Option<u64>, u64)>,
    /// For a collective across hosts and a rank that it waits for: its age when that wait began.
    awaited_since: HashMap<(Epoch, u64, usize), Duration>,
}

impl Deadlines {
    /// Ages every call by `awake`. Returns the calls in which a thread of ours is blocked.
    pub fn tick(&mut self, hub: &Hub, engines: &[Arc<Engine>], awake: Duration) -> Vec<Wait> {
        let mut stalls = Vec::new();
        let mut waits = Vec::new();
        for engine in engines {
            for lane in engine.lanes() {
                let Some(stall) = lane.stall(awake) else { continue };
                let team = &*engine.team;
                lane.hand_over_if_suspended();
                // A verdict spares earlier collectives, and those keep their deadlines.
                if stall.call.number.map_or(team.is_over(), |seq| team.dooms(seq)) {
                    continue;
                }
                // A receive from any rank does not depend on any one of them.
                let is_open = stall.call.number.is_none() && stall.on.len() > 1;
                if !is_open
                    && lane.has_waiters()
                    && stall.age >= NOTABLE_WAIT
                    && stall.on != [team.rank]
                {
                    let me = team.name_of(team.rank);
                    // The reader may be in another group, where a rank's number means nothing.
                    let on = match stall.on[..] {
                        [rank] => team.name_of(rank),
                        _ => name_ranks(&stall.on),
                    };
                    let text = format!("{me} waits in {} for its {on}", stall.call);
                    waits.push(Wait { on: ids(team, &stall.on), text });
                }
                stalls.push((team, stall));
            }
        }
        waits.truncate(MOST_LINES);
        hub.home.me.waits.lock().clone_from(&waits);

        self.watch_overdue_ranks(&stalls);
        let was_warned = std::mem::take(&mut self.warned);
        for (team, stall) in stalls {
            let key = (team.epoch, stall.call.number, stall.id);
            if let Some(verdict) = early_verdict(team, &stall) {
                team.declare(verdict);
            } else if stall.age >= stall.timeout {
                let mut verdict = blame(hub, team, &stall);
                verdict.reason.insert_str(0, &format!("after {:?}, ", stall.timeout));
                team.declare(verdict);
            } else if stall.age >= hub.home.settings.warn_after {
                if !was_warned.contains(&key) {
                    let (me, call) = (team.name_of(team.rank), &stall.call);
                    let (time, reason) =
                        (hub.home.settings.warn_after, blame(hub, team, &stall).reason);
                    hub.home.warn(format!("{me} has waited {time:?} in {call}: {reason}"));
                }
                self.warned.insert(key);
            }
        }
        waits
    }

    fn watch_overdue_ranks(&mut self, stalls: &[(&Team, Stall)]) {
        let before = std::mem::take(&mut self.awaited_since);
        for (team, stall) in stalls {
            let Some(seq) = stall.call.number else { continue };
            // Not a rank that has yet to enter, or the whole group would watch each straggler.
            let is_in = |rank| Census::of(team, seq).is_some_and(|it| !it.is_known_to_be_out(rank));
            for &rank in stall.on.iter().filter(|&&rank| is_in(rank)) {
                let key = (team.epoch, seq, rank);
                let since = before.get(&key).copied().unwrap_or(stall.age);
                self.awaited_since.insert(key, since);
                team.watch_if_overdue(rank, stall.age.saturating_sub(since));
            }
        }
    }
}

fn ids(team: &Team, ranks: &[usize]) -> Vec<MemberId> {
    ranks.iter().map(|&rank| team.peers[rank].id()).collect()
}

/// The collective that a stall is about: its own, or for a transfer the group's next.
fn seq_of(team: &Team, stall: &Stall) -> u64 {
    stall.call.number.unwrap_or_else(|| team.finished.load(Ordering::Acquire) + 1)
}

/// A verdict that need not wait for the deadline, and that the call cannot reach by itself.
fn early_verdict(team: &Team, stall: &Stall) -> Option<Verdict> {
    let Some(mut census) = Census::of(team, seq_of(team, stall)) else {
        return early_mismatch(team, stall);
    };
    census.ask_if_due(stall.age);
    stall.call.number?;
    let has_waited = stall.age >= MISMATCH_GRACE || census.have_all_entered();
    let mismatch = has_waited.then(|| census.mismatch()).flatten();
    let unexplained = || census.unexplained_mismatch().filter(|_| stall.age >= 3 * MISMATCH_GRACE);
    let (mismatch, missed) = (mismatch.or_else(unexplained), census.missed_rank());
    drop(census);
    mismatch.or_else(|| Some(team.verdict_on(missed?)))
}

/// On one host, a call finds a mismatch itself once all ranks have entered. This is for when some have not.
fn early_mismatch(team: &Team, stall: &Stall) -> Option<Verdict> {
    let seq = stall.call.number.filter(|_| stall.age >= MISMATCH_GRACE)?;
    let verdict = team.mismatch(seq, &Cells(team, seq))?;
    // If the call has ended meanwhile, the cells may have been refilled as we read them.
    (team.mailbox().last_entered() <= seq).then_some(verdict)
}

fn blame(hub: &Hub, team: &Team, stall: &Stall) -> Verdict {
    if stall.on == [team.rank] {
        let what = "is still held up by earlier work on its own stream or GPU, or waits for itself";
        return Verdict::on_rank(ErrorKind::Late, &hub.home.me.card, team.rank, what);
    }
    // Such a rank is frozen rather than late.
    if let Some(&rank) = stall.on.iter().find(|&&rank| team.silence(rank) >= NOTABLE_SILENCE) {
        return team.verdict_on(rank);
    }

    let lines = stall.on.iter().take(MOST_LINES).map(|&rank| describe_late(team, stall, rank));
    let mut reason = lines.collect::<Vec<_>>().join(";\n  ");
    if let Some(rest) = stall.on.get(MOST_LINES..).filter(|rest| !rest.is_empty()) {
        let _ = write!(reason, ";\n  and likewise {}", name_ranks(rest));
    }
    let trace = member::trace(&ids(team, &stall.on), |id| waits_of(hub, team, id));
    for wait in trace.waits.iter().take(MOST_LINES) {
        let _ = write!(reason, "\n  {wait}");
    }
    if trace.is_cycle {
        reason.push_str("\n  these waits form a cycle, so none of them can end");
    }
    Verdict { kind: ErrorKind::Late, culprits: trace.culprits, reason }
}

/// A member tells its neighbours of its waits, and the rest of a group when it is asked.
fn waits_of(hub: &Hub, team: &Team, id: MemberId) -> Vec<Wait> {
    let told = hub.home.member(id).map(|peer| peer.waits.lock().clone());
    let answered = || {
        let rank = team.peers.iter().position(|peer| peer.id() == id)?;
        Some(Census::of(team, 0)?.standing(rank)?.waits.clone())
    };
    told.filter(|waits| !waits.is_empty()).or_else(answered).unwrap_or_default()
}

/// The number and signature of the last collective that a rank has entered, if it has said.
fn last_call(team: &Team, stall: &Stall, rank: usize) -> Option<(u64, Option<Signature>)> {
    let Some(census) = Census::of(team, seq_of(team, stall)) else {
        let last = team.mailboxes[rank].last_entered();
        return Some((last, Route::signature_in(team.mailboxes[rank].cell(last))));
    };
    let standing = census.standing(rank)?;
    Some((standing.entered, standing.call.as_ref().map(|call| Signature::from_words(call.0))))
}

fn describe_late(team: &Team, stall: &Stall, rank: usize) -> String {
    let Some((last, call)) = last_call(team, stall, rank) else {
        return format!("{} has not done its part, and has not said why", team.name_of(rank));
    };
    let fault = match stall.call.number {
        Some(seq) if last >= seq => {
            return format!("{} is alive, but has not done its part", team.name_of(rank));
        }
        Some(_) => "has not entered the call",
        None => "has not made the matching call",
    };
    let history = match call.filter(|_| last > 0) {
        Some(call) => format!("its last collective in this group was #{last}, {call}"),
        None => "it has made no collective in this group".to_owned(),
    };
    format!("{} is alive, but {fault}; {history}", team.name_of(rank))
}
