//! All-reduce times side by side, and as Markdown.

use std::fmt::Write;

use super::allfold::{STEADY_BYTES, all_reduce_time, extrapolate};
use super::ring;
use super::tree::DoubleTree;
use super::wire::MICROSECOND;

pub(super) struct Times {
    allfold: u64,
    ring: u64,
    tree: u64,
}

impl Times {
    /// One for each of `sizes`, which ascend. To go beyond `STEADY_BYTES`, they must include those.
    pub fn of(hosts: usize, sizes: &[usize]) -> Vec<Self> {
        let (tree, mut steady) = (DoubleTree::new(hosts), [0; 2]);
        let times = |(&bytes, tree)| {
            let allfold = match bytes > STEADY_BYTES[1] {
                true => extrapolate(steady, bytes),
                false => all_reduce_time(hosts, bytes),
            };
            if let Some(index) = STEADY_BYTES.iter().position(|&it| it == bytes) {
                steady[index] = allfold;
            }
            Self { allfold, ring: ring::best_time(hosts, bytes), tree }
        };
        sizes.iter().zip(tree.best_times(sizes)).map(times).collect()
    }

    /// Ours over the better baseline's.
    pub fn ratio(&self) -> f64 {
        self.allfold as f64 / self.ring.min(self.tree) as f64
    }

    pub fn in_microseconds(&self) -> String {
        let times = [self.allfold, self.ring, self.tree];
        times.map(|time| ((time + MICROSECOND / 2) / MICROSECOND).to_string()).join(" / ")
    }
}

/// A row for each size, and a column for each number of hosts.
pub(super) fn markdown(
    sizes: &[usize],
    columns: &[&(usize, Vec<Times>)],
    cell: impl Fn(&Times) -> String,
) -> String {
    let mut text = "| Hosts |".to_owned();
    columns.iter().for_each(|(hosts, _)| write!(text, " {hosts} |").unwrap());
    text += &format!("\n|---|{}", "--:|".repeat(columns.len()));
    for (row, &bytes) in sizes.iter().enumerate() {
        let unit = bytes.ilog2() as usize / 10;
        text += &format!("\n| {} {} |", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit]);
        columns.iter().for_each(|(_, times)| write!(text, " {} |", cell(&times[row])).unwrap());
    }
    text
}
