//! Chooses the *neighbours* of a rank in a group that spans hosts: the ranks that it exchanges
//! heartbeats and gossip with.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Here,
    Silent,
    Gone,
}

/// The ranks at a distance of a power of two from `rank`, in both directions. So each rank has
/// O(log N) neighbours, and an update reaches all ranks in O(log N) hops.
///
/// A neighbour that has gone is replaced by one of the nearest ranks that have not, which keeps the
/// rest connected however many go. Silent ranks stay neighbours, and the nearest rank that is not
/// silent is added if it is only a few steps away.
pub fn neighbours(rank: usize, size: usize, presence: impl Fn(usize) -> Presence) -> Vec<usize> {
    let powers = size.next_power_of_two().ilog2() as usize;
    let remains = |other: &usize| presence(*other) != Presence::Gone;
    let sides = [|rank, step, _| rank + step, |rank, step, size| rank + size - step];
    let mut ranks = Vec::new();
    for side in sides {
        let at = |step: usize| side(rank, step, size) % size;
        let nearest = (1..size).map(at).filter(remains);
        let wanted = ranks.len() + powers;
        ranks.extend((0..powers).map(|power| at(1 << power)).filter(remains));
        ranks.extend(nearest.clone().take(wanted - ranks.len()));
        ranks.extend(nearest.take(powers).find(|&other| presence(other) == Presence::Here));
    }
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

/// Whether `child` is a child of `rank` in the binomial tree from `root`. While no rank has gone, all
/// edges of that tree join neighbours.
pub fn is_child(root: usize, rank: usize, child: usize, size: usize) -> bool {
    let [parent, child] = [rank, child].map(|it| (it + size - root) % size);
    child.checked_ilog2().is_some_and(|highest_bit| child - (1 << highest_bit) == parent)
}
