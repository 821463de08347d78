//! Shares out a machine's cores among ranks, for `allfold run --bind` and `allfold bench`.

use rustix::thread::CpuSet;

/// The CPUs of one rank. A CPU is a hardware thread.
#[derive(Debug, PartialEq)]
pub struct Share {
    cpus: Vec<usize>,
    /// How many cores those lie on.
    pub cores: usize,
}

impl Share {
    /// `cores` lists the CPUs of each core. Each rank gets the same number of cores, give or take one,
    /// in that order. Two ranks share a core only if there are too few, and a CPU likewise.
    pub fn of(rank: usize, ranks: usize, cores: &[Vec<usize>]) -> Self {
        let range = |count: usize| {
            let start = rank * count / ranks;
            start..((rank + 1) * count / ranks).max(start + 1).min(count)
        };
        if ranks <= cores.len() {
            let own = &cores[range(cores.len())];
            return Self { cpus: own.concat(), cores: own.len() };
        }
        let cpus = cores.concat();
        Self { cpus: cpus[range(cpus.len())].to_vec(), cores: 1 }
    }

    pub fn cpu_set(&self) -> CpuSet {
        let mut set = CpuSet::new();
        self.cpus.iter().for_each(|&cpu| set.set(cpu));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_whole_cores_then_hardware_threads_and_only_then_share_those() {
        let cores = [vec![0, 4], vec![2, 6], vec![1, 5], vec![3, 7]];
        let shares =
            |ranks| (0..ranks).map(|it| Share::of(it, ranks, &cores).cpus).collect::<Vec<_>>();
        assert_eq!(shares(2), [[0, 4, 2, 6], [1, 5, 3, 7]]);
        assert_eq!(shares(3), [&[0, 4][..], &[2, 6], &[1, 5, 3, 7]]);
        assert_eq!(shares(8).concat(), [0, 4, 2, 6, 1, 5, 3, 7]);
        assert_eq!(shares(16).concat()[..6], [0, 0, 4, 4, 2, 2]);
        assert_eq!([1, 2, 4, 8].map(|ranks| Share::of(0, ranks, &cores).cores), [4, 2, 1, 1]);
    }
}
