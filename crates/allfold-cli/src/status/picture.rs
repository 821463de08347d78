//! What the reports add up to. `--json` prints this as it is.

use std::collections::{BTreeSet, HashMap};

use allfold::observe::{self, Absence, Hearsay, Member, Pending, Verdict};
use serde::Serialize;

use super::holdups::Chains;
use super::straggler::{self, Straggler};
use super::witness::{self, Witness, Witnesses};
use crate::live::{Mute, Survey};

#[derive(Serialize)]
pub struct Picture {
    /// Within one, fields may be added, but none changes or goes.
    version: u64,
    pub groups: Vec<Group>,
    /// About members that no group above accounts for.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Group {
    pub name: String,
    pub id: String,
    pub verdict: Option<Verdict>,
    pub held_up_by: BTreeSet<usize>,
    pub is_deadlocked: bool,
    pub straggler: Option<Straggler>,
    pub ranks: Vec<Rank>,
}

#[derive(Serialize)]
pub struct Rank {
    pub rank: usize,
    pub job_rank: Option<usize>,
    pub host: String,
    pub pid: u32,
    pub state: State,
    pub calls: Vec<Current>,
    pub last_call: Option<Last>,
    /// Of a rank that gave no report, as others know it: its last collective, and its waits.
    pub entered: Option<u64>,
    pub said: Vec<String>,
    pub waited_for_share: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Calling,
    Outside,
    Frozen,
    Dead,
    Left,
    Unreachable,
    /// On another host, as a rule.
    Unseen,
}

#[derive(Serialize)]
pub struct Current {
    pub call: String,
    pub seconds: f64,
    pub waits_for: Vec<usize>,
}

#[derive(Serialize)]
pub struct Last {
    pub call: String,
    pub seconds_ago: f64,
}

pub fn draw(survey: &Survey) -> Picture {
    let groups = witness::by_group(&survey.reports);
    let chains = Chains::new(&groups);
    let is_shown = |mute: &Mute| {
        let mut firsts = groups.iter().filter_map(|witnesses| witnesses.values().next());
        mute.error.is_none()
            && firsts.any(|first| first.group.members.iter().any(|member| member.id == mute.id))
    };
    let mute = survey.mute.iter().filter(|mute| !is_shown(mute)).map(Mute::describe);
    let alone = survey.reports.iter().filter(|report| report.scenes.is_empty()).map(|report| {
        format!("pid {} is in no group: it may be forming one", report.record.member.pid)
    });
    Picture {
        version: 1,
        groups: groups.iter().filter_map(|it| draw_group(it, &chains, &survey.mute)).collect(),
        notes: mute.chain(alone).collect(),
    }
}

fn draw_group(witnesses: &Witnesses<'_>, chains: &Chains<'_>, mute: &[Mute]) -> Option<Group> {
    let first = witnesses.values().next()?.group;
    let shares = straggler::shares(witnesses);
    let mut hearsay = HashMap::<_, Vec<_>>::new();
    for heard in witnesses.values().flat_map(|witness| &witness.scene.hearsay) {
        hearsay.entry(heard.rank).or_default().push(heard);
    }
    let draw_rank = |(rank, member): (usize, &Member)| {
        let mut row = Rank {
            rank,
            job_rank: member.job_rank,
            host: member.host.clone(),
            pid: member.pid,
            state: State::Unseen,
            calls: Vec::new(),
            last_call: None,
            entered: None,
            said: Vec::new(),
            waited_for_share: shares.get(&rank).copied().unwrap_or(0.0),
        };
        match witnesses.get(&rank) {
            Some(witness) => row.hear_from(witness),
            None => hearsay.get(&rank).into_iter().flatten().for_each(|it| row.hear_of(it)),
        }
        if mute.iter().any(|mute| mute.id == member.id && mute.error.is_none()) {
            row.state = State::Frozen;
        }
        row
    };
    Some(Group {
        name: first.name.clone(),
        id: first.id.clone(),
        verdict: witnesses.values().find_map(|witness| witness.group.verdict.clone()),
        held_up_by: chains.ends(witnesses),
        is_deadlocked: chains.is_deadlocked(witnesses),
        straggler: straggler::find(witnesses),
        ranks: first.members.iter().enumerate().map(draw_rank).collect(),
    })
}

impl Rank {
    /// Its rank in the job, if that is known and is not its rank in this group.
    pub fn other_job_rank(&self) -> Option<usize> {
        self.job_rank.filter(|&job_rank| job_rank != self.rank)
    }

    fn hear_from(&mut self, witness: &Witness<'_>) {
        let Witness { record, group, scene } = *witness;
        let ago = |time_ns| record.taken_ns.saturating_sub(time_ns) as f64 / 1e9;
        let current = |pending: &Pending| {
            let calls = if pending.is_collective { &group.collectives } else { &group.transfers };
            // One that is still queued is not in the record.
            let call = calls.iter().find(|call| call.number == pending.number);
            let what = call.map_or(&pending.name, |call| &call.signature);
            let timed = call.filter(|call| call.timing.is_some());
            Current {
                call: name_call(pending.is_collective, pending.number, what),
                seconds: timed.map_or(pending.age_ms as f64 / 1e3, |call| ago(call.start_ns)),
                waits_for: pending.waits_for.clone(),
            }
        };
        self.calls = scene.calls.iter().map(current).collect();
        self.state = if self.calls.is_empty() { State::Outside } else { State::Calling };

        let last = |(is_collective, calls): (bool, &Vec<observe::Call>)| {
            let call = calls.iter().rfind(|call| call.state != observe::State::Running)?;
            Some(Last {
                call: name_call(is_collective, call.number, &call.signature),
                seconds_ago: ago(call.timing.map_or(call.start_ns, |timing| timing.end_ns)),
            })
        };
        let lasts = [(true, &group.collectives), (false, &group.transfers)].into_iter();
        self.last_call =
            lasts.filter_map(last).min_by(|a, b| a.seconds_ago.total_cmp(&b.seconds_ago));
    }

    fn hear_of(&mut self, heard: &Hearsay) {
        self.state = match (heard.absence, self.state) {
            (Some(Absence::Dead), _) => State::Dead,
            (Some(Absence::Left), _) => State::Left,
            (Some(Absence::Unreachable), State::Unseen) => State::Unreachable,
            (_, known) => known,
        };
        self.entered = self.entered.max(heard.entered);
        if self.said.is_empty() && heard.absence.is_none() {
            self.said.clone_from(&heard.waits);
        }
    }
}

fn name_call(is_collective: bool, number: u64, what: &str) -> String {
    if is_collective { format!("#{number} {what}") } else { what.to_owned() }
}
