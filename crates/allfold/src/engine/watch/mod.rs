//! The watch thread: it beats this endpoint's heart, listens to the peers', and keeps the time for
//! every call, so that calls themselves read no clock.

mod connections;
mod deadlines;
mod desk;
pub(super) mod greeting;
mod news;
pub(super) mod operator;
pub(super) mod switchboard;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::endpoint::directory::Hub;
use super::group::Engine;
use crate::link::{Message, Outbox, Peer};
use crate::member::{MemberId, NOTABLE_SILENCE, Wait};
use crate::sync::Ordering;
use connections::ConnectionMonitor;
use deadlines::Deadlines;
use operator::Operator;
use switchboard::Switchboard;

const TICK: Duration = Duration::from_millis(50);

/// While messages wait for room in sockets: this long for each socket, up to ten.
const RETRY: Duration = Duration::from_millis(2);

pub(super) fn watch(hub: &Hub, mut switchboard: Switchboard, mut operator: Operator) {
    let mut deadlines = Deadlines::default();
    let mut connections = ConnectionMonitor::default();
    let mut told = HashMap::new();
    let mut last_tick = Instant::now();
    while !hub.is_closing.load(Ordering::Acquire) {
        let mut peers = hub.home.peers();
        peers.retain(|peer| peer.outbox.lock().is_open());
        let backed_up: HashSet<_> =
            peers.iter().filter(|peer| !peer.flush()).map(|peer| peer.id()).collect();
        let passed = last_tick.elapsed();
        // Any more than two ticks means that this process was not running either.
        let awake = (passed >= TICK).then_some(passed.min(2 * TICK));
        if let Some(awake) = awake {
            take_pulses(hub, &peers, awake);
        }
        let engines = hub.directory.lock().engines.clone();
        engines.iter().for_each(|engine| engine.tend_board(awake));
        hub.tend_sessions(&engines, awake.unwrap_or_default());
        if let Some(awake) = awake {
            last_tick += passed;
            engines.iter().for_each(|engine| _ = engine.team.logbook.read_clock());
            let waits = deadlines.tick(hub, &engines, awake);
            told.retain(|id, _| peers.iter().any(|peer| peer.id() == *id));
            // A frozen rank's socket has to keep room for the decree that may leave it out.
            let is_reading = |peer: &&Arc<Peer>| {
                !backed_up.contains(&peer.id()) && peer.silence() < NOTABLE_SILENCE
            };
            for peer in peers.iter().filter(is_reading) {
                tell_waits(peer, &waits, &mut told);
            }
            tidy_groups(hub, &engines);
        }
        let is_urgent =
            peers.iter().any(|peer| backed_up.contains(&peer.id()) && peer.silence() <= 2 * TICK);
        drop((peers, engines));
        if let Some(awake) = awake {
            hub.home.antenna.tidy(awake);
            connections.tick(hub, &operator, awake);
            forget_unused_peers(hub);
        }
        let retry = RETRY * backed_up.len().min(10) as u32;
        let limit = if is_urgent { retry } else { TICK.saturating_sub(last_tick.elapsed()) };
        let has_news = switchboard.serve(limit, operator.poll_fds());
        operator.serve();
        if has_news {
            hub.changed.notify_all();
        }
    }
}

fn take_pulses(hub: &Hub, peers: &[Arc<Peer>], awake: Duration) {
    let (me, timeout) = (&hub.home.me, hub.home.settings.heartbeat_timeout);
    me.beat();
    // Beats cross the network up to four times a second, and more often under a tight limit.
    let ticks_apart = (timeout.as_millis() / 16 / TICK.as_millis()).clamp(1, 5) as u64;
    for peer in peers {
        if me.beats().is_multiple_of(ticks_apart)
            && matches!(*peer.outbox.lock(), Outbox::Line(_))
            && peer.flush()
        {
            peer.send(&Message::Beat(me.beats()), None);
        }
        peer.pulse.lock().observe(peer.beats(), awake);
        if peer.silence() >= timeout {
            hub.directory.lock().raise_alarms(peer.id());
        }
    }
}

fn forget_unused_peers(hub: &Hub) {
    let is_unused = |peer: &Arc<Peer>| {
        let Some(far) = peer.far().filter(|_| Arc::strong_count(peer) == 1) else { return false };
        !peer.outbox.lock().is_open() && far.wire.is_unused()
            || peer.silence() >= hub.home.settings.heartbeat_timeout
    };
    hub.home.peers.lock().retain(|_, peer| !is_unused(peer));
}

fn tell_waits(peer: &Peer, waits: &[Wait], told: &mut HashMap<MemberId, Vec<Wait>>) {
    let known = told.entry(peer.id()).or_default();
    if known != waits {
        *known = waits.to_vec();
        peer.send(&Message::Waits(waits.to_vec()), None);
    }
}

/// Looks after the groups that are over.
fn tidy_groups(hub: &Hub, engines: &[Arc<Engine>]) {
    for engine in engines.iter().filter(|engine| engine.team.is_over()) {
        engine.lanes().iter().for_each(|lane| lane.stop_if_idle());
        // The rank at fault may never make a call that fails, and its record says the most.
        if engine.team.log_verdict() {
            hub.home.recorder.write(&engine.team.logbook);
        }
        // A failed call may be waiting for its peers to let go, which it does only for so long.
        engine.team.wake_own_lanes();
        let is_finished_with = engine.is_finished_with();
        if engine.team.release_detained() && is_finished_with {
            hub.directory.lock().engines.retain(|other| !Arc::ptr_eq(other, engine));
            engine.heed_session(hub);
            if engine.team.spread.is_some() {
                hub.home.antenna.retire(engine.team.epoch);
            }
        }
    }
}
