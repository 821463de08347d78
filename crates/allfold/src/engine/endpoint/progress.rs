//! The progress thread: it runs the async calls that nobody is waiting for, and wakes the threads
//! that sleep on a socket.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::directory::Hub;
use crate::engine::group::Engine;
use crate::engine::lane::Advance;
use crate::sync::{Ordering, fence};

/// While the program makes async calls and waits for each at once, this thread is not woken for
/// them. It looks this often for one that was not waited for after all.
const DOZE: Duration = Duration::from_millis(1);

/// Dozes in a row without news, after which it sleeps until it is woken.
const DOZES: u32 = 8;

/// How long it keeps looking at a stuck call. Short, as the core is probably wanted for computing.
const PATIENCE: Duration = Duration::from_micros(20);

pub(crate) fn progress(hub: &Hub) {
    let home = &*hub.home;
    let Some(doorbell) = home.me.doorbell() else { return };
    let mut engines = Vec::new();
    let (mut last_move, mut dozes_left) = (Instant::now(), 0);
    while !hub.is_closing.load(Ordering::Acquire) {
        if home.has_news.swap(false, Ordering::SeqCst) {
            dozes_left = DOZES;
        }
        home.antenna.sweep();
        engines.clone_from(&hub.directory.lock().engines);
        match advance_all(&engines) {
            Advance::Moved => {
                last_move = Instant::now();
                continue;
            }
            Advance::Stuck if last_move.elapsed() < PATIENCE.min(home.settings.spin) => {
                std::thread::yield_now();
                continue;
            }
            _ => {}
        }
        engines
            .iter()
            .flat_map(|engine| engine.lanes())
            .for_each(|lane| lane.listen_in_background());
        if advance_all(&engines) == Advance::Moved {
            continue;
        }
        let lanes = engines.iter().flat_map(|engine| engine.lanes());
        if lanes.filter(|lane| lane.listen_to_sockets()).count() > 0 {
            dozes_left = dozes_left.max(1);
        }
        let polls =
            engines.iter().flat_map(|engine| engine.lanes()).any(|lane| lane.awaits_device());
        engines.clear();
        if polls {
            doorbell.wait(&home.antenna, Some((last_move.elapsed() / 32).clamp(PATIENCE, DOZE)));
            continue;
        }
        if dozes_left > 0 {
            dozes_left -= 1;
            doorbell.wait(&home.antenna, Some(DOZE));
            continue;
        }
        home.is_asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if !home.has_news.load(Ordering::Relaxed) {
            doorbell.wait(&home.antenna, None);
        }
        home.is_asleep.store(false, Ordering::Relaxed);
    }
}

fn advance_all(engines: &[Arc<Engine>]) -> Advance {
    let lanes = engines.iter().flat_map(|engine| engine.lanes());
    lanes.fold(Advance::Done, |all, lane| match (all, lane.advance_in_background()) {
        (Advance::Moved, _) | (_, Advance::Done) => all,
        (_, one) => one,
    })
}
