//! Reads from sysfs which CPUs share a core, a cache and a NUMA node. A *CPU* is a hardware thread.

use std::collections::BTreeMap;
use std::fs;

use allfold_proto::membership::{MAX_CORES, Place};
use rustix::thread::sched_getaffinity;

/// The CPUs that this thread may run on.
pub(crate) fn allowed_cpus() -> impl Iterator<Item = usize> + Clone {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..MAX_CORES).filter(move |&cpu| set.is_set(cpu))
}

/// The cores that this thread may run on, each as a list of its CPUs. Those of one cache are next to
/// each other, and so are those of one NUMA node.
pub fn cores_in_order() -> Vec<Vec<usize>> {
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in allowed_cpus() {
        let core = first_in(cpu, "topology/thread_siblings_list").unwrap_or(cpu);
        cores.entry((node_of(cpu), cache_of(cpu), core)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

/// What the CPUs that this thread may run on have in common.
pub(crate) fn own_place() -> Place {
    let common = |of: fn(usize) -> Option<usize>| {
        let mut values = allowed_cpus().map(of);
        values.next()?.filter(|&first| values.all(|value| value == Some(first)))
    };
    Place { node: common(node_of), cache: common(cache_of) }
}

fn node_of(cpu: usize) -> Option<usize> {
    let mut entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?;
    entries.find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

fn cache_of(cpu: usize) -> Option<usize> {
    first_in(cpu, "cache/index3/shared_cpu_list")
}

/// The first CPU in a file with a list such as `0-7,64-71`.
fn first_in(cpu: usize, file: &str) -> Option<usize> {
    let list = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}")).ok()?;
    list.split(['-', ',', '\n']).next()?.parse().ok()
}
