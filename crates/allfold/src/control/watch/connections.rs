//! Finds the data connections that have failed or stalled, and tells whose fault that is.
//!
//! A connection also ends or stalls when its peer dies, freezes or is cut off, and those have their
//! own verdicts. So the connection itself is blamed only if the peer still answers heartbeats.

use std::collections::HashMap;
use std::time::Duration;

use allfold_proto::membership::{DepartureKind, MemberId, NOTABLE_SILENCE, Verdict, VerdictKind};

use super::connection_manager::ConnectionManager;
use crate::control::registry::Registry;
use crate::runtime::group::GroupRuntime;
use crate::transport::{Message, Notice, Peer, WireStatus};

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
    pub fn tick(
        &mut self,
        registry: &Registry,
        connection_manager: &ConnectionManager,
        awake: Duration,
    ) {
        let mut earlier = std::mem::take(&mut self.troubles);
        for peer in registry.context.peers() {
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
                    beat: registry.context.me.beats(),
                    has_asked_to_dial_back: false,
                },
            };
            match status {
                WireStatus::Failed(how) => judge_failure(registry, &peer, &trouble, &how),
                WireStatus::Unacknowledged(time) => {
                    trouble.age = trouble.age.min(time);
                    judge_stall(registry, &peer, &mut trouble, |limit| {
                        format!("has delivered nothing for {limit:.1?}")
                    });
                }
                _ => judge_stall(registry, &peer, &mut trouble, |limit| {
                    let attempts = connection_manager.describe_data_dial(&peer);
                    format!("could not be made within {limit:.1?} ({attempts})")
                }),
            }
            if peer.departure.get().is_none() {
                self.troubles.insert(peer.id(), trouble);
            }
        }
    }
}

fn judge_failure(registry: &Registry, peer: &Peer, trouble: &Trouble, how: &str) {
    if peer.beats() > trouble.beat {
        return blame_connection(registry, peer, how);
    }
    let has_line = peer.outbox.lock().is_open();
    if has_line && peer.silence() < registry.context.settings.heartbeat_timeout
        || trouble.age < UNEXPLAINED
    {
        return;
    }
    let counts_on_it = |runtime: &GroupRuntime| {
        let is_there = |rank| runtime.group.departure(rank).is_none();
        !runtime.group.is_over() && runtime.rank_of(peer.id()).is_some_and(is_there)
    };
    if !has_line && registry.table.lock().runtimes.iter().any(|runtime| counts_on_it(runtime)) {
        registry.context.ask_for_line(peer);
    } else {
        registry.see_off(peer, unreachable_by_data(how));
    }
}

fn judge_stall(
    registry: &Registry,
    peer: &Peer,
    trouble: &mut Trouble,
    describe: impl FnOnce(Duration) -> String,
) {
    let limit = registry.context.settings.heartbeat_timeout;
    if peer.silence() >= NOTABLE_SILENCE.min(limit / 2) {
        // After an outage, TCP may take as long again to retry. So the connection's time starts anew.
        (trouble.age, trouble.beat) = (Duration::ZERO, registry.context.me.beats());
    } else if trouble.age >= limit && peer.beats() > trouble.beat {
        blame_connection(registry, peer, &describe(limit));
    } else if trouble.age >= limit / 4 {
        registry.context.ask_for_line(peer);
        if !std::mem::replace(&mut trouble.has_asked_to_dial_back, true) {
            peer.send(&Message::DialBack, None);
        }
    }
}

fn unreachable_by_data(how: &str) -> DepartureKind {
    DepartureKind::Lost(format!("could not be reached: a data connection to it {how}"))
}

/// Fails every group that has both ends. `how` completes "the data connection ...".
fn blame_connection(registry: &Registry, peer: &Peer, how: &str) {
    let runtimes = registry.table.lock().runtimes.clone();
    for runtime in &runtimes {
        let (group, Some(rank)) = (&*runtime.group, runtime.rank_of(peer.id())) else { continue };
        let [one, other] = [group.rank.min(rank), group.rank.max(rank)].map(|it| group.name_of(it));
        let reason = format!(
            "the data connection between {one} and {other} {how}; both ranks answer heartbeats, so \
             the fault is in the network between them"
        );
        let ends = vec![registry.context.me.id(), peer.id()];
        let verdict = Verdict::against(VerdictKind::Unreachable, ends, reason);
        // The bytes that are stuck may belong to a call that has long ended here.
        let notice = Notice::Failed { from_seq: 1, verdict };
        peer.send(&Message::Notice(group.epoch, notice.clone()), None);
        runtime.hear(group.rank, notice, None);
        runtime.tend_gossip(None);
    }
    // So that a group which re-forms makes new connections.
    registry.see_off(peer, unreachable_by_data(how));
}
