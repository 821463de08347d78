//! Finds the data connections that have failed or stalled, and decides what to blame.
//!
//! A connection also ends or stalls when its peer dies, freezes or is cut off, and those have their
//! own verdicts. So the connection itself is blamed only if the peer still answers heartbeats.

use std::collections::HashMap;
use std::time::Duration;

use allfold_proto::membership::{
    DepartureKind, MemberId, NOTABLE_SILENCE, Update, Verdict, VerdictKind,
};

use super::connection_manager::ConnectionManager;
use crate::control::registry::Registry;
use crate::transport::{DataConnectionStatus, Peer, PeerMessage};

/// A data connection can end just before the notice that says why. After this long, none is coming.
const EXPLANATION_TIMEOUT: Duration = Duration::from_millis(500);

/// The record of a data connection that is not working.
struct Fault {
    /// How long the fault has lasted, counting only the time that this process was running.
    age: Duration,
    has_failed: bool,
    /// Our last heartbeat before the fault. An echo of a later one shows that the peer is still
    /// alive.
    beat: u64,
    has_asked_to_dial_back: bool,
}

#[derive(Default)]
pub(super) struct ConnectionMonitor {
    faults: HashMap<MemberId, Fault>,
}

impl ConnectionMonitor {
    pub fn tick(
        &mut self,
        registry: &Registry,
        connection_manager: &ConnectionManager,
        awake: Duration,
    ) {
        let mut earlier = std::mem::take(&mut self.faults);
        for peer in registry.context.peers() {
            let Some(remote) = peer.remote() else { continue };
            let known = earlier.remove(&peer.id());
            let status = match remote.data_connection.status() {
                Some(DataConnectionStatus::Working) => continue,
                Some(status) => status,
                None => {
                    let aged = |it: Fault| (peer.id(), Fault { age: it.age + awake, ..it });
                    self.faults.extend(known.map(aged));
                    continue;
                }
            };
            let has_failed = matches!(status, DataConnectionStatus::Failed(_));
            let mut fault = match known.filter(|known| known.has_failed == has_failed) {
                Some(known) => Fault { age: known.age + awake, ..known },
                None => Fault {
                    age: Duration::ZERO,
                    has_failed,
                    beat: registry.context.me.heartbeats(),
                    has_asked_to_dial_back: false,
                },
            };
            match status {
                DataConnectionStatus::Failed(how) => judge_failure(registry, &peer, &fault, &how),
                DataConnectionStatus::Unacknowledged(time) => {
                    fault.age = fault.age.min(time);
                    judge_stall(registry, &peer, &mut fault, |limit| {
                        format!("has delivered nothing for {limit:.1?}")
                    });
                }
                _ => judge_stall(registry, &peer, &mut fault, |limit| {
                    let attempts = connection_manager.describe_data_dial(&peer);
                    format!("could not be made within {limit:.1?} ({attempts})")
                }),
            }
            if peer.departure.get().is_none() {
                self.faults.insert(peer.id(), fault);
            }
        }
    }
}

fn judge_failure(registry: &Registry, peer: &Peer, fault: &Fault, how: &str) {
    if peer.heartbeats() > fault.beat {
        return blame_connection(registry, peer, how);
    }
    let has_control_connection = peer.outbox.lock().is_open();
    if has_control_connection && peer.silence() < registry.context.settings.heartbeat_timeout
        || fault.age < EXPLANATION_TIMEOUT
    {
        return;
    }
    let mut groups = registry.groups_with(peer.id());
    let is_needed =
        groups.any(|(rank, it)| !it.group.is_over() && it.group.departure(rank).is_none());
    if is_needed && !has_control_connection {
        registry.context.request_control_connection(peer);
    } else {
        registry.note_departure(peer, unreachable_by_data(how));
    }
}

fn judge_stall(
    registry: &Registry,
    peer: &Peer,
    fault: &mut Fault,
    describe: impl FnOnce(Duration) -> String,
) {
    let limit = registry.context.settings.heartbeat_timeout;
    if peer.silence() >= NOTABLE_SILENCE.min(limit / 2) {
        // After an outage, TCP may take as long again to retry, so the fault starts anew.
        (fault.age, fault.beat) = (Duration::ZERO, registry.context.me.heartbeats());
    } else if fault.age >= limit && peer.heartbeats() > fault.beat {
        blame_connection(registry, peer, &describe(limit));
    } else if fault.age >= limit / 4 {
        registry.context.request_control_connection(peer);
        if !std::mem::replace(&mut fault.has_asked_to_dial_back, true) {
            peer.send(&PeerMessage::DialBack, None);
        }
    }
}

fn unreachable_by_data(how: &str) -> DepartureKind {
    DepartureKind::Lost(format!("could not be reached: a data connection to it {how}"))
}

/// Fails every group that has both ends. `how` completes "the data connection ...".
fn blame_connection(registry: &Registry, peer: &Peer, how: &str) {
    for (rank, runtime) in registry.groups_with(peer.id()) {
        let group = &*runtime.group;
        let [one, other] = [group.rank.min(rank), group.rank.max(rank)].map(|it| group.name_of(it));
        let reason = format!(
            "the data connection between {one} and {other} {how}; both ranks answer heartbeats, so \
             the fault is in the network between them"
        );
        let ends = vec![registry.context.me.id(), peer.id()];
        let verdict = Verdict::against(VerdictKind::Unreachable, ends, reason);
        // The bytes that are stuck may belong to a call that has long ended here.
        let update = Update::Failed { from_seq: 1, verdict };
        peer.send(&PeerMessage::Updates(group.epoch, vec![update.clone()]), None);
        runtime.apply_update(group.rank, update);
        runtime.process_gossip(None);
    }
    // So that a group which re-forms makes new connections.
    registry.note_departure(peer, unreachable_by_data(how));
}
