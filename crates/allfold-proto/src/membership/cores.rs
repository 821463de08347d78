//! The cores that a member may use, which show whether the ranks of a machine have to share cores.

use serde::{Deserialize, Serialize};

/// The cores in an affinity mask of Linux.
pub const MAX_CORES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cores {
    /// A bit for each core.
    allowed: [u64; MAX_CORES / 64],
    /// The cgroup's quota in whole cores, where it is tighter than `allowed`.
    quota: Option<usize>,
    pub place: Place,
}

/// What a set of cores has in common. A field is `None` if they differ in it, or Linux does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    /// The NUMA node.
    pub node: Option<usize>,
    /// The last-level cache, by the first core that shares it.
    pub cache: Option<usize>,
}

impl Cores {
    /// `cores` are below [`MAX_CORES`].
    pub fn new(cores: impl Iterator<Item = usize>, quota: Option<usize>, place: Place) -> Self {
        let mut allowed = [0; MAX_CORES / 64];
        cores.for_each(|core| allowed[core / 64] |= 1 << (core % 64));
        Self { allowed, quota, place }
    }

    /// How many the affinity mask allows, and the quota if that is fewer.
    pub fn counts(&self) -> (usize, Option<usize>) {
        (self.allowed.iter().map(|word| word.count_ones() as usize).sum(), self.quota)
    }

    /// Whether these ranks outnumber the cores that they may use between them.
    pub fn are_crowded(ranks: &[&Cores]) -> bool {
        let union = |word: usize| ranks.iter().fold(0, |all, cores| all | cores.allowed[word]);
        let allowed = (0..MAX_CORES / 64).map(|word| union(word).count_ones() as usize).sum();
        ranks.len() > ranks.iter().filter_map(|cores| cores.quota).fold(allowed, usize::min)
    }
}

#[cfg(test)]
mod tests {
    use super::Cores;

    #[test]
    fn pinned_ranks_pool_their_cores_and_a_quota_caps_them() {
        let on = |allowed: &[usize], quota| {
            Cores::new(allowed.iter().copied(), quota, Default::default())
        };
        let (free, capped) = (on(&[0, 1, 2, 3], None), on(&[0, 1, 2, 3], Some(2)));
        assert!(!Cores::are_crowded(&[&on(&[0], None), &on(&[1], None)]));
        assert!(Cores::are_crowded(&[&on(&[0], None), &on(&[0], None)]));
        assert!(!Cores::are_crowded(&[&free; 4]) && Cores::are_crowded(&[&free; 5]));
        assert!(!Cores::are_crowded(&[&capped; 2]) && Cores::are_crowded(&[&capped; 3]));
    }
}
