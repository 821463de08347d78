//! Checks that a job goes on once the faults stop. The `World` itself checks agreement at every
//! step.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::world::{Phase, Quorum, World};
use crate::seeds::{any_magnitude, for_each_seed};

/// Returns whether the job has gone on.
fn run(quorum: Option<Quorum>, rng: &mut Rng) -> bool {
    let size = 1 + any_magnitude(rng, 63);
    let count = any_magnitude(rng, size);
    let hosts: Vec<_> = (0..size).map(|_| rng.usize(..count)).collect();
    let mut world = World::new(&hosts, quorum, rng);
    world.run_for(rng.u64(..300_000));
    world.inject_faults(count);
    world.heal();
    world.is_hostile = false;
    // TCP backs off for as long as the cuts lasted, and each epoch may have to wait out a silence.
    let mut seconds = 0..60;
    loop {
        let steps: Vec<_> = world.processes.iter().map(|process| process.steps).collect();
        world.run_for(1_000_000);
        let is_in = |&id: &usize| {
            let phase = world.processes[id].phase;
            world.is_alive(id) && !matches!(phase, Phase::Waiting | Phase::Excluded)
        };
        let (going, stuck): (Vec<_>, Vec<_>) =
            (0..steps.len()).filter(is_in).partition(|&id| world.processes[id].steps > steps[id]);
        let is_whole = going.iter().all(|&id| has_members(&world, id, &going));
        if is_whole && stuck.iter().all(|&id| lacks_quorum(&world, id)) {
            return !going.is_empty();
        }
        assert!(seconds.next().is_some(), "{going:?} go on, and {stuck:?} are stuck");
    }
}

fn has_members(world: &World, id: usize, sorted: &[usize]) -> bool {
    let mut members = world.members(world.processes[id].epoch).to_vec();
    members.sort_unstable();
    members == sorted
}

/// Whether a process is right to be stuck, and knows it.
fn lacks_quorum(world: &World, id: usize) -> bool {
    let epoch = world.processes[id].epoch;
    let members = world.members(epoch);
    let consensus_of = |id: usize| world.processes[id].instances.get(&epoch);
    let is_present = |&id: &usize| world.is_alive(id) && consensus_of(id).is_some();
    let present: Vec<_> = members.iter().copied().filter(is_present).collect();
    let is_proven_dead = |&id: &usize| {
        !world.is_alive(id) && present.iter().any(|&it| world.are_local_peers(id, it))
    };
    let has_majority = 2 * present.len() > members.len()
        || 2 * present.len() == members.len() && present[0] == members[0];
    !has_majority
        && !members.iter().all(|id| is_present(id) || is_proven_dead(id))
        && present.iter().all(|&id| consensus_of(id).unwrap().decision().is_none())
        && !consensus_of(id).unwrap().missing().is_empty()
}

#[test]
fn survivors_agree_and_go_on_once_faults_stop() {
    let (mut seeds, mut survived) = (0, 0);
    for_each_seed(300, |rng| {
        seeds += 1;
        survived += u32::from(run(None, rng));
    });
    println!("{survived} of {seeds} jobs went on; the rest lost all ranks, or their quorum");
    assert!(seeds < 100 || survived > seeds / 3);
}

pub(super) fn count(flags: &[bool]) -> usize {
    flags.iter().filter(|&&flag| flag).count()
}

#[test]
fn a_quorum_without_the_tie_break_is_caught() {
    let any_half: Quorum = |present, dead| {
        2 * count(present) >= present.len() || count(present) + count(dead) == present.len()
    };
    let is_caught = |&seed: &u64| {
        let run = AssertUnwindSafe(|| run(Some(any_half), &mut Rng::with_seed(seed)));
        let text = catch_unwind(run).err().and_then(|panic| panic.downcast::<String>().ok());
        text.is_some_and(|text| text.starts_with("disagreement"))
    };
    println!("caught at seed {}", (1..2000).find(is_caught).unwrap());
}
