//! Gives each rank a core of its own, as `mpirun --bind-to core` does.

use std::collections::HashSet;
use std::{env, fs};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Pins this thread, and those that it starts, unless there are too few cores for the ranks.
pub fn to_own_core() -> bool {
    own_cpu().is_some_and(|cpu| {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).is_ok()
    })
}

fn own_cpu() -> Option<usize> {
    let variable = |name| env::var(name).ok()?.parse::<usize>().ok();
    let (rank, ranks) = (variable("LOCAL_RANK")?, variable("LOCAL_WORLD_SIZE")?);
    let allowed = sched_getaffinity(None).ok()?;
    // A core's second hardware thread is used only when every core has a rank.
    let mut cores = HashSet::new();
    let (mut cpus, siblings): (Vec<_>, Vec<_>) = (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .partition(|&cpu| cores.insert(core_of(cpu)));
    cpus.extend(siblings);
    cpus.get(..ranks)?.get(rank).copied()
}

/// A name that the hardware threads of one core share.
fn core_of(cpu: usize) -> String {
    fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        .unwrap_or_else(|_| cpu.to_string())
}
