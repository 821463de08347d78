//! How long calls would take on a model of a network, and what they ask of it. No bytes move.

mod allfold;
mod ring;
mod table;
mod tests;
mod tree;
mod wire;

const RANKS_A_HOST: usize = 8;

/// The numbers of slices that a baseline tries: 1, 2, 3, 4, 6, 8, 12 and so on.
fn slice_counts(most: usize) -> impl Iterator<Item = usize> {
    let counts = (0..).flat_map(|power| [2 << power, 3 << power]);
    std::iter::once(1).chain(counts.take_while(move |&count| count <= most))
}
