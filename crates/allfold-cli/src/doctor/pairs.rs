//! Which pairs of ranks to measure.

use std::collections::BTreeSet;

pub fn count(size: usize) -> usize {
    size * (size - 1) / 2
}

/// All pairs if there are at most `most`, with the lower rank first. Or else that many, at
/// distances of 1, 2, 4 and so on, so that both neighbours and other hosts are among them.
pub fn choose(size: usize, most: usize) -> BTreeSet<(usize, usize)> {
    let powers = || (0..).map(|power| 1 << power).take_while(|&distance| distance < size);
    // Each round starts its pairs at other ranks. The factor is a prime above every size.
    let strided = (0..size).flat_map(|round| {
        let first = round * 7_919 % size;
        powers().map(move |distance| (first, (first + distance) % size))
    });
    let all = (0..size).flat_map(|low| (low + 1..size).map(move |high| (low, high)));
    let mut pairs = BTreeSet::new();
    for (one, other) in strided.chain(all) {
        if pairs.len() == most {
            break;
        }
        pairs.insert((one.min(other), one.max(other)));
    }
    pairs
}
