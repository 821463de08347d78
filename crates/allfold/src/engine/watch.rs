//! The watch thread: it beats this endpoint's heart, listens to the peers', and keeps the time for
//! every call, so that calls themselves read no clock.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::deadlines::Deadlines;
use super::directory::Hub;
use super::switchboard::Switchboard;
use crate::link::{Message, Peer};
use crate::member::{MemberId, Wait};
use crate::sync::Ordering;

const TICK: Duration = Duration::from_millis(50);

/// While a message waits for room in a socket.
const RETRY: Duration = Duration::from_millis(2);

pub(super) fn watch(hub: &Hub, mut switchboard: Switchboard) {
    let mut deadlines = Deadlines::default();
    let mut told = HashMap::new();
    let mut last_tick = Instant::now();
    while !hub.is_closing.load(Ordering::Acquire) {
        let peers = hub.home.peers();
        let backed_up: HashSet<_> =
            peers.iter().filter(|peer| !peer.flush()).map(|peer| peer.id()).collect();
        let passed = last_tick.elapsed();
        if passed >= TICK {
            last_tick = Instant::now();
            // Any more means that this process was not running either.
            let awake = passed.min(2 * TICK);
            take_pulses(hub, &peers, awake);
            let waits = deadlines.tick(hub, awake);
            told.retain(|id, _| peers.iter().any(|peer| peer.id() == *id));
            for peer in peers.iter().filter(|peer| !backed_up.contains(&peer.id())) {
                tell_waits(peer, &waits, &mut told);
            }
            tidy_up(hub);
        }
        let is_urgent =
            peers.iter().any(|peer| backed_up.contains(&peer.id()) && peer.silence() <= 2 * TICK);
        drop(peers);
        switchboard.serve(if is_urgent { RETRY } else { TICK.saturating_sub(last_tick.elapsed()) });
    }
}

fn take_pulses(hub: &Hub, peers: &[Arc<Peer>], awake: Duration) {
    let heart = hub.home.me.heartbeat();
    heart.raise(heart.get() + 1);
    for peer in peers {
        peer.pulse.lock().observe(peer.heartbeat().get(), awake);
        if peer.silence() >= hub.home.settings.heartbeat_timeout {
            hub.directory.lock().raise_alarms(peer.id());
        }
    }
}

fn tell_waits(peer: &Peer, waits: &[Wait], told: &mut HashMap<MemberId, Vec<Wait>>) {
    let known = told.entry(peer.id()).or_default();
    if known != waits {
        *known = waits.to_vec();
        peer.send(&Message::Waits(waits.to_vec()), None);
    }
}

/// Looks after the groups that are over.
fn tidy_up(hub: &Hub) {
    let engines = hub.directory.lock().engines.clone();
    for engine in engines.iter().filter(|engine| engine.team.is_over()) {
        engine.lanes().iter().for_each(|lane| lane.stop_if_idle());
        // A failed call may be waiting for its peers to let go, which it does only for so long.
        engine.team.wake_own_lanes();
        let is_finished_with = engine.is_finished_with();
        if engine.team.release_detained() && is_finished_with {
            hub.directory.lock().engines.retain(|other| !Arc::ptr_eq(other, engine));
        }
    }
}
