//! Warns of calls that take long, and finds who is to blame for one that takes too long.

use std::collections::HashSet;
use std::fmt::Write;
use std::time::Duration;

use super::cells::Cells;
use super::directory::Hub;
use super::lane::Stall;
use super::route::Route;
use super::team::Team;
use crate::error::ErrorKind;
use crate::member::{self, Epoch, MOST_LINES, MemberId, Verdict, Wait};
use crate::plan::name_ranks;

/// How long a mismatch waits for the ranks that have not entered, so as to show their calls too.
const MISMATCH_GRACE: Duration = Duration::from_millis(500);

/// A shorter wait is not worth telling the peers of.
const NOTABLE_WAIT: Duration = Duration::from_millis(100);

/// At a call's deadline, a rank that has been silent for this long is frozen rather than late.
const SUSPECT_SILENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Deadlines {
    warned: HashSet<(Epoch, Option<u64>, u64)>,
}

impl Deadlines {
    /// Ages every call by `awake`. Returns the calls in which a thread of ours is blocked.
    pub fn tick(&mut self, hub: &Hub, awake: Duration) -> Vec<Wait> {
        let engines = hub.directory.lock().engines.clone();
        let mut stalls = Vec::new();
        let mut waits = Vec::new();
        for engine in engines.iter().filter(|engine| !engine.team.is_over()) {
            for lane in engine.lanes() {
                let Some(stall) = lane.stall(awake) else { continue };
                let team = &*engine.team;
                // A receive from any rank does not depend on any one of them.
                let is_open = stall.call.number.is_none() && stall.on.len() > 1;
                if !is_open
                    && lane.is_blocking_a_thread()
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

        let was_warned = std::mem::take(&mut self.warned);
        for (team, stall) in stalls {
            let key = (team.epoch, stall.call.number, stall.id);
            if let Some(mismatch) = early_mismatch(team, &stall) {
                team.declare(mismatch);
            } else if stall.age >= team.timeout() {
                let mut verdict = blame(hub, team, &stall);
                verdict.reason.insert_str(0, &format!("after {:?}, ", team.timeout()));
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
}

fn ids(team: &Team, ranks: &[usize]) -> Vec<MemberId> {
    ranks.iter().map(|&rank| team.peers[rank].id()).collect()
}

/// A call finds a mismatch itself once all ranks have entered. This is for when some have not.
fn early_mismatch(team: &Team, stall: &Stall) -> Option<Verdict> {
    let seq = stall.call.number.filter(|_| stall.age >= MISMATCH_GRACE)?;
    let verdict = Cells(team, seq).mismatch()?;
    // If the call has ended meanwhile, the cells may have been refilled as we read them.
    (team.mailbox().last_entered() <= seq).then_some(verdict)
}

fn blame(hub: &Hub, team: &Team, stall: &Stall) -> Verdict {
    if stall.on == [team.rank] {
        let what = "is still held up by earlier work on its own stream, or waits for itself";
        return Verdict::on_rank(ErrorKind::Late, &hub.home.me.hello.card, team.rank, what);
    }
    let silence = |rank: usize| team.peers[rank].silence();
    if let Some(&rank) = stall.on.iter().find(|&&rank| silence(rank) >= SUSPECT_SILENCE) {
        return Verdict::silent(&team.peers[rank].hello.card, rank, silence(rank));
    }

    let lines = stall.on.iter().take(MOST_LINES).map(|&rank| describe_late(team, stall, rank));
    let mut reason = lines.collect::<Vec<_>>().join(";\n  ");
    if let Some(rest) = stall.on.get(MOST_LINES..).filter(|rest| !rest.is_empty()) {
        let _ = write!(reason, ";\n  and likewise {}", name_ranks(rest));
    }
    let nearest = ids(team, &stall.on);
    let trace = member::trace(&nearest, |id| {
        hub.home.member(id).map_or(Vec::new(), |peer| peer.waits.lock().clone())
    });
    for wait in trace.waits.iter().take(MOST_LINES) {
        let _ = write!(reason, "\n  {wait}");
    }
    if trace.is_cycle {
        reason.push_str("\n  these waits form a cycle, so none of them can end");
    }
    Verdict { kind: ErrorKind::Late, culprits: trace.culprits, nearest, reason }
}

fn describe_late(team: &Team, stall: &Stall, rank: usize) -> String {
    let mailbox = &team.mailboxes[rank];
    let last = mailbox.last_entered();
    let fault = match stall.call.number {
        Some(seq) if last >= seq => {
            return format!("{} is alive, but has not done its part", team.name_of(rank));
        }
        Some(_) => "has not entered the call",
        None => "has not made the matching call",
    };
    let history = match Route::signature_in(mailbox.cell(last)).filter(|_| last > 0) {
        Some(call) => format!("its last collective in this group was #{last}, {call}"),
        None => "it has made no collective in this group".to_owned(),
    };
    format!("{} is alive, but {fault}; {history}", team.name_of(rank))
}
