//! Answers `allfold status`. The watch thread only hands the question over, and the answer is one
//! short message with a descriptor, so no thread ever waits for a client.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::engine::endpoint::directory::Hub;
use crate::engine::far::census::Census;
use crate::engine::group::Engine;
use crate::engine::lane::AnyLane;
use crate::engine::team::Team;
use crate::member::{Farewell, NOTABLE_SILENCE};
use crate::record::report::{Absence, Hearsay, Pending, QUESTION, Report, Scene};
use crate::sync::Ordering;
use crate::sys::socket::Socket;
use crate::worker::Worker;

/// With this many waiting for their answers, further clients are turned away.
const MOST_CLIENTS: usize = 8;

#[derive(Default)]
pub(super) struct Desk {
    clerk: Worker,
    /// Each client that waits holds a clone.
    queue: Arc<()>,
}

impl Desk {
    pub fn take(&self, hub: &Arc<Hub>, client: &Arc<Socket>) {
        if Arc::strong_count(&self.queue) > MOST_CLIENTS {
            return;
        }
        let (hub, client, place) = (Arc::clone(hub), Arc::clone(client), Arc::clone(&self.queue));
        self.clerk.submit(Box::new(move || {
            // The client sees its connection close, and says so.
            let _ = answer(&hub, &client);
            drop(place);
        }));
    }
}

fn answer(hub: &Hub, client: &Socket) -> io::Result<()> {
    let mut engines = hub.directory.lock().engines.clone();
    engines.retain(|engine| !engine.has_left.load(Ordering::Acquire));
    let scenes = engines.into_iter().map(|engine| look_at(&engine)).collect();
    let report = Report { record: hub.home.recorder.prepare()(), scenes };
    let mut file = File::from(memfd_create("allfold-report", MemfdFlags::CLOEXEC)?);
    file.write_all(&serde_json::to_vec(&report)?)?;
    client.send(QUESTION, &[file.as_fd()]).map(drop)
}

fn look_at(engine: &Engine) -> Scene {
    let team = &*engine.team;
    let pending = |lane: &dyn AnyLane| {
        let mut stall = lane.stall(Duration::ZERO)?;
        stall.on.retain(|&rank| rank != team.rank);
        Some(Pending {
            name: stall.call.what.to_owned(),
            number: stall.id,
            is_collective: stall.call.number.is_some(),
            is_blocking: lane.has_waiters(),
            waits_for: stall.on,
            age_ms: stall.age.as_millis() as u64,
        })
    };
    Scene {
        group_id: team.logbook.id(),
        calls: engine.lanes().into_iter().filter_map(pending).collect(),
        hearsay: team.others().filter_map(|rank| hearsay(team, rank)).collect(),
    }
}

fn hearsay(team: &Team, rank: usize) -> Option<Hearsay> {
    let absence = match team.departure(rank).map(|departure| &departure.farewell) {
        Some(Farewell::Died) => Some(Absence::Dead),
        Some(Farewell::Left) => Some(Absence::Left),
        Some(Farewell::Lost(_)) => Some(Absence::Unreachable),
        None => (team.silence(rank) >= NOTABLE_SILENCE).then_some(Absence::Unreachable),
    };
    let mut waits = team.peers[rank].waits.lock().clone();
    let entered = match Census::of(team, team.finished.load(Ordering::Acquire) + 1) {
        None => Some(team.mailboxes[rank].last_entered()),
        Some(census) => census.standing(rank).map(|standing| {
            if waits.is_empty() {
                waits.clone_from(&standing.waits);
            }
            standing.entered
        }),
    };
    let waits: Vec<_> = waits.into_iter().map(|wait| wait.text).collect();
    let is_news = absence.is_some() || entered.is_some() || !waits.is_empty();
    is_news.then_some(Hearsay { rank, absence, entered, waits })
}
