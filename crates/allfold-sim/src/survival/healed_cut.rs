//! One host is cut off for about the silence limit, and nothing else goes wrong.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::world::{Phase, SILENCE_LIMIT, TICK_US, World};
use crate::seeds::for_each_seed;

/// After this long without a quorum, `shrink` returns an error, and the program ends.
const NO_QUORUM_US: u64 = 1_000_000;

/// Enough for every connection to recover, and for the group to re-form after that.
const RECOVERY_US: u64 = 8_000_000;

/// The first group, and those that form while a connection is not yet silent for the limit.
const MOST_EPOCHS: usize = 4;

/// Returns whether the host that was cut off is still in the job.
fn run(reports_heartbeats: bool, rng: &mut Rng) -> bool {
    let count = rng.usize(5..=8);
    let hosts: Vec<_> = (0..count).flat_map(|host| vec![host; rng.usize(1..=3)]).collect();
    let cut_host = if rng.bool() { 0 } else { rng.usize(..count) };
    let mut world = World::new(&hosts, None, rng);
    (world.is_hostile, world.reports_heartbeats) = (false, reports_heartbeats);
    world.run_for(rng.u64(..300_000));

    let limit_us = SILENCE_LIMIT.as_micros() as u64;
    let cut_ticks = rng.u64(limit_us / 2..3 * limit_us) / TICK_US;
    let inside = 1 << cut_host;
    world.cut(&[[inside, !inside], [!inside, inside]]);
    let mut without_quorum_us = vec![0; hosts.len()];
    for tick in 0..cut_ticks + RECOVERY_US / TICK_US {
        if tick == cut_ticks {
            world.heal();
        }
        world.run_for(TICK_US);
        for (id, time_us) in without_quorum_us.iter_mut().enumerate() {
            let process = &world.processes[id];
            let is_out = process.phase == Phase::Excluded;
            let has_quorum = process.instances[&process.epoch].missing().is_empty();
            *time_us = if has_quorum { 0 } else { *time_us + TICK_US };
            if world.is_alive(id) && (is_out || *time_us > NO_QUORUM_US) {
                let how = if is_out { "was left out" } else { "had no quorum" };
                assert!(hosts[id] == cut_host, "lost: process {id} was never cut off, but {how}");
                world.leave(id);
            }
        }
    }

    let steps: Vec<_> = world.processes.iter().map(|process| process.steps).collect();
    world.run_for(1_000_000);
    for id in (0..hosts.len()).filter(|&id| world.is_alive(id)) {
        assert!(world.processes[id].steps > steps[id], "process {id} is stuck");
    }
    let epochs = world.history.epochs.len();
    assert!(epochs <= MOST_EPOCHS, "the job has had {epochs} groups");
    (0..hosts.len()).all(|id| world.is_alive(id))
}

#[test]
fn only_the_host_that_was_cut_off_may_be_lost() {
    let (mut seeds, mut whole) = (0, 0);
    for_each_seed(200, |rng| {
        seeds += 1;
        whole += u32::from(run(true, rng));
    });
    println!("{whole} of {seeds} jobs kept the host that was cut off");
    assert!(seeds < 100 || whole > 0);
}

#[test]
fn a_leader_that_goes_only_by_its_own_connections_is_caught() {
    let is_caught = |&seed: &u64| {
        let run = AssertUnwindSafe(|| run(false, &mut Rng::with_seed(seed)));
        let text = catch_unwind(run).err().and_then(|panic| panic.downcast::<String>().ok());
        text.is_some_and(|text| text.starts_with("lost") && text.ends_with("left out"))
    };
    println!("caught at seed {}", (1..2000).find(is_caught).unwrap());
}
