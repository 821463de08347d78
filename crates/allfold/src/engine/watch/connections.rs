//! Finds the data connections that have failed or stalled, and tells whose fault that is.
//!
//! A connection also ends or stalls when its peer dies, freezes or is cut off, and those have their
//! own verdicts. So the connection itself is blamed only if the peer still answers heartbeats.

use std::collections::HashMap;
use std::time::Duration;

use super::operator::Operator;
use crate::engine::endpoint::directory::Hub;
use crate::engine::group::Engine;
use crate::error::ErrorKind;
use crate::link::{Message, Notice, Peer, WireStatus};
use crate::member::{Farewell, MemberId, NOTABLE_SILENCE, Verdict};

/// A data connection ends just before the news of why. After this long, none is coming.
const UNEXPLAINED: Duration = Duration::from_millis(500);

/// A wire that is not working.
struct Trouble {
    /// For how long, while this process was running.
    age: Duration,
    has_failed: bool,
    /// Our last heartbeat before it began. An echo of a later one shows that the peer outlived it.
    beat: u64,
    has_asked_to_dial_back: bool,
}

#[derive(Default)]
pub(super) struct ConnectionMonitor {
    troubles: HashMap<MemberId, Trouble>,
}

impl ConnectionMonitor {
    pub fn tick(&mut self, hub: &Hub, operator: &Operator, awake: Duration) {
        let mut earlier = std::mem::take(&mut self.troubles);
        for peer in hub.home.peers() {
            let Some(far) = peer.far() else { continue };
            let known = earlier.remove(&peer.id());
            let status = match far.wire.status() {
                Some(WireStatus::Working) => continue,
                Some(status) => status,
                None => {
                    let aged = |it: Trouble| (peer.id(), Trouble { age: it.age + awake, ..it });
                    self.troubles.extend(known.map(aged));
                    continue;
                }
            };
            let has_failed = matches!(status, WireStatus::Failed(_));
            let mut trouble = match known.filter(|known| known.has_failed == has_failed) {
                Some(known) => Trouble { age: known.age + awake, ..known },
                None => Trouble {
                    age: Duration::ZERO,
                    has_failed,
                    beat: hub.home.me.beats(),
                    has_asked_to_dial_back: false,
                },
            };
            match status {
                WireStatus::Failed(how) => judge_failure(hub, &peer, &trouble, &how),
                WireStatus::Unacknowledged(time) => {
                    trouble.age = trouble.age.min(time);
                    judge_stall(hub, &peer, &mut trouble, |limit| {
                        format!("has delivered nothing for {limit:.1?}")
                    });
                }
                _ => judge_stall(hub, &peer, &mut trouble, |limit| {
                    let attempts = operator.describe_data_dial(&peer);
                    format!("could not be made within {limit:.1?} ({attempts})")
                }),
            }
            if peer.departure.get().is_none() {
                self.troubles.insert(peer.id(), trouble);
            }
        }
    }
}

fn judge_failure(hub: &Hub, peer: &Peer, trouble: &Trouble, how: &str) {
    if peer.beats() > trouble.beat {
        return blame_connection(hub, peer, how);
    }
    let has_line = peer.outbox.lock().is_open();
    if has_line && peer.silence() < hub.home.settings.heartbeat_timeout || trouble.age < UNEXPLAINED
    {
        return;
    }
    let counts_on_it = |engine: &Engine| {
        let is_there = |rank| engine.team.departure(rank).is_none();
        !engine.team.is_over() && engine.rank_of(peer.id()).is_some_and(is_there)
    };
    if !has_line && hub.directory.lock().engines.iter().any(|engine| counts_on_it(engine)) {
        hub.home.ask_for_line(peer);
    } else {
        hub.see_off(peer, unreachable_by_data(how));
    }
}

fn judge_stall(
    hub: &Hub,
    peer: &Peer,
    trouble: &mut Trouble,
    describe: impl FnOnce(Duration) -> String,
) {
    let limit = hub.home.settings.heartbeat_timeout;
    if peer.silence() >= NOTABLE_SILENCE.min(limit / 2) {
        // After an outage, TCP may take as long again to retry. So the connection's time starts anew.
        (trouble.age, trouble.beat) = (Duration::ZERO, hub.home.me.beats());
    } else if trouble.age >= limit && peer.beats() > trouble.beat {
        blame_connection(hub, peer, &describe(limit));
    } else if trouble.age >= limit / 4 {
        hub.home.ask_for_line(peer);
        if !std::mem::replace(&mut trouble.has_asked_to_dial_back, true) {
            peer.send(&Message::DialBack, None);
        }
    }
}

fn unreachable_by_data(how: &str) -> Farewell {
    Farewell::Lost(format!("could not be reached: a data connection to it {how}"))
}

/// Fails every group that has both ends. `how` completes "the data connection ...".
fn blame_connection(hub: &Hub, peer: &Peer, how: &str) {
    let engines = hub.directory.lock().engines.clone();
    for engine in &engines {
        let (team, Some(rank)) = (&*engine.team, engine.rank_of(peer.id())) else { continue };
        let [one, other] = [team.rank.min(rank), team.rank.max(rank)].map(|it| team.name_of(it));
        let reason = format!(
            "the data connection between {one} and {other} {how}; both ranks answer heartbeats, so \
             the fault is in the network between them"
        );
        let ends = vec![hub.home.me.id(), peer.id()];
        let verdict = Verdict::against(ErrorKind::Unreachable, ends, reason);
        // The bytes that are stuck may belong to a call that has long ended here.
        let notice = Notice::Failed { from_seq: 1, verdict };
        peer.send(&Message::Notice(team.epoch, notice.clone()), None);
        engine.hear(team.rank, notice, None);
        engine.tend_board(None);
    }
    // So that a group which re-forms makes new connections.
    hub.see_off(peer, unreachable_by_data(how));
}
