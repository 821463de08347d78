//! Gives each rank a core of its own, as `mpirun --bind-to core` does, or one for each of its threads.

use std::env;

use allfold::doctor::{cores_in_order, threads};
use rustix::thread::sched_setaffinity;

use crate::binding::Share;

/// Pins this thread, and those that it starts, unless there are too few CPUs for the ranks.
pub fn to_own_cores() -> bool {
    own_share().is_some_and(|share| sched_setaffinity(None, &share.cpu_set()).is_ok())
}

fn own_share() -> Option<Share> {
    let variable = |name| env::var(name).ok()?.parse::<usize>().ok();
    let (rank, ranks) = (variable("LOCAL_RANK")?, variable("LOCAL_WORLD_SIZE")?);
    let (mut cores, needed) = (cores_in_order(), ranks.checked_mul(threads().ok()?)?);
    cores.truncate(needed);
    (rank < ranks && needed <= cores.concat().len()).then(|| Share::of(rank, ranks, &cores))
}
