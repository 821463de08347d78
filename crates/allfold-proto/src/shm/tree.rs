//! Shapes the tree through which many ranks of one host compare their signatures, and fold a small
//! all-reduce.
//!
//! Each *node* covers a range of ranks, and its children are parts of one length, a power of two. So
//! a node is a subtree of the fold tree, and folding node by node gives the same bits as one fold of
//! all ranks. Within that rule, nodes end where caches and NUMA nodes do, so that few cache lines
//! cross between those.

use std::ops::Range;

use super::tuning::TREE_RADIX;
use crate::membership::Place;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub ranks: Range<usize>,
    /// How many ranks each child covers. The last may cover fewer.
    child_ranks: usize,
}

impl Node {
    /// The nodes that cover `rank`, from its leaf up to the root. `places` is by rank.
    pub fn path_of(rank: usize, places: &[Place]) -> Vec<Self> {
        let child = |parent: &Self| {
            let ranks = parent.children().find(|child| child.contains(&rank))?;
            (!parent.is_leaf()).then(|| Self::over(ranks, places))
        };
        let root = Self::over(0..places.len(), places);
        let mut path: Vec<_> = std::iter::successors(Some(root), child).collect();
        path.reverse();
        path
    }

    /// Takes the longest children that each lie in one NUMA node, or else in one cache.
    fn over(ranks: Range<usize>, places: &[Place]) -> Self {
        let (places, span) = (&places[ranks.clone()], ranks.len().next_power_of_two());
        let shortest = (span / TREE_RADIX).max(1);
        let split_by = |domain: fn(&Place) -> Option<usize>| {
            let is_in_one = |part: &[Place]| part.iter().all(|it| domain(it) == domain(&part[0]));
            let lengths = std::iter::successors(Some(span / 2), |length| Some(length / 2));
            let mut lengths = lengths.take_while(|&length| length >= shortest);
            lengths.find(|&length| !is_in_one(places) && places.chunks(length).all(is_in_one))
        };
        // With nothing to follow, it takes full leaves and few levels.
        let widest = if span > TREE_RADIX { shortest.max(TREE_RADIX) } else { 1 };
        let child_ranks = split_by(|it| it.node).or_else(|| split_by(|it| it.cache));
        Self { ranks, child_ranks: child_ranks.unwrap_or(widest) }
    }

    /// Whether its children are the ranks themselves, and not nodes.
    pub fn is_leaf(&self) -> bool {
        self.child_ranks == 1
    }

    /// The ranks that each child covers, in order.
    pub fn children(&self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone + use<> {
        let (end, length) = (self.ranks.end, self.child_ranks);
        self.ranks.clone().step_by(length).map(move |start| start..end.min(start + length))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn machine(ranks: usize, per_cache: usize, per_node: usize) -> Vec<Place> {
        let place = |rank| Place { node: Some(rank / per_node), cache: Some(rank / per_cache) };
        (0..ranks).map(place).collect()
    }

    /// The fold tree over these terms, as an expression.
    fn fold(terms: &[String]) -> String {
        let [_, _, ..] = terms else { return terms[0].clone() };
        let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
        format!("({}+{})", fold(left), fold(right))
    }

    fn fold_by_nodes(ranks: Range<usize>, places: &[Place]) -> String {
        let node = Node::over(ranks, places);
        let term = |child: Range<usize>| match node.is_leaf() {
            true => child.start.to_string(),
            false => fold_by_nodes(child, places),
        };
        fold(&node.children().map(term).collect::<Vec<_>>())
    }

    fn machines(size: usize) -> [Vec<Place>; 5] {
        let alternating = |rank| Place { node: Some(rank % 2), cache: Some(rank % 6) };
        [
            vec![Place::default(); size],
            machine(size, 8, 64),
            machine(size, 6, 48),
            machine(size, 4, 16),
            (0..size).map(alternating).collect(),
        ]
    }

    #[test]
    fn the_nodes_fold_in_the_order_of_one_fold_on_any_machine() {
        for size in (16..=140).chain([1000, 1024]) {
            let ranks: Vec<_> = (0..size).map(|rank| rank.to_string()).collect();
            for places in machines(size) {
                assert_eq!(fold_by_nodes(0..size, &places), fold(&ranks));
            }
        }
    }

    #[test]
    fn the_children_on_a_path_grow_with_the_logarithm_of_the_ranks() {
        for size in (16..=140).chain([1000, 1024]) {
            for (places, rank) in machines(size).iter().zip([0, size - 1, size / 2, 5, 0]) {
                let read: usize =
                    Node::path_of(rank, places).iter().map(|it| it.children().len()).sum();
                assert!(read <= 3 * size.next_power_of_two().ilog2() as usize, "{read} of {size}");
            }
        }
    }

    #[test]
    fn nodes_end_where_caches_and_numa_nodes_do() {
        let lengths = |places: &[Place]| {
            let of = |rank| Node::path_of(rank, places).into_iter().map(|it| it.ranks.len());
            (0..places.len()).flat_map(of).collect::<BTreeSet<_>>()
        };
        assert_eq!(lengths(&machine(128, 16, 64)), [8, 16, 64, 128].into());
        assert_eq!(lengths(&machine(64, 4, 32)), [4, 32, 64].into());
        let places = machine(48, 12, 48);
        for leaf in (0..48).map(|rank| Node::path_of(rank, &places).remove(0)) {
            assert_eq!(places[leaf.ranks.start], places[leaf.ranks.end - 1]);
        }
    }
}
