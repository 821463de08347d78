//! Who watches whom in a group that spans hosts.

/// The ranks at a power of two from `rank`, either way round. Heartbeats and news pass between
/// these alone, so each rank has O(log N) of them, and news reaches all in O(log N) hops.
///
/// Ranks that are gone are left out. The nearest rank on each side that is not absent is always in,
/// which keeps the others connected however many have gone.
pub(super) fn neighbours(
    rank: usize,
    size: usize,
    is_gone: impl Fn(usize) -> bool,
    is_absent: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let sides = [|rank, step, _| rank + step, |rank, step, size| rank + size - step];
    let mut ranks = Vec::new();
    for side in sides {
        let at = |step: usize| side(rank, step, size) % size;
        let steps = (0..usize::BITS).map(|power| 1 << power).take_while(|&step| step < size);
        ranks.extend(steps.map(at).chain((1..size).map(at).find(|&other| !is_absent(other))));
    }
    ranks.retain(|&other| !is_gone(other));
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}
