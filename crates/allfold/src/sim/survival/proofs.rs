//! Proofs of death at the worst moments, which the random worlds all but never reach. Five councils
//! sit at a table, and their letters are carried by hand.

use std::ops::Range;
use std::time::Duration;

use allfold_proto::consensus::{Consensus, ConsensusMessage, Stance};

use super::tests::count;
use super::world::{PATIENCE, Quorum, SILENCE_LIMIT};
use crate::net::tests::{fuzz, mutate};

struct Table {
    instances: Vec<Consensus>,
    post: Vec<(usize, usize, ConsensusMessage)>,
}

impl Table {
    fn new() -> Self {
        let mut instances: Vec<_> = (0..5).map(|it| Consensus::new(it, 5, SILENCE_LIMIT)).collect();
        instances.iter_mut().for_each(|consensus| consensus.join(Stance::default(), PATIENCE));
        Self { instances, post: Vec::new() }
    }

    fn advance(&mut self, rank: usize, time: Duration) {
        self.instances[rank].advance(time);
        let consensus_messages = self.instances[rank].take_consensus_messages();
        self.post.extend(
            consensus_messages
                .into_iter()
                .map(|(to, consensus_message)| (rank, to, consensus_message)),
        );
    }

    /// Delivers up to `most` of the letters that `passes` lets through, answers included.
    fn carry(&mut self, most: &mut usize, passes: impl Fn(usize, usize) -> bool) {
        while *most > 0
            && let Some(next) = self
                .post
                .iter()
                .position(|consensus_message| passes(consensus_message.0, consensus_message.1))
        {
            let (from, to, consensus_message) = self.post.remove(next);
            self.instances[to].hear(from, consensus_message);
            self.advance(to, Duration::ZERO);
            *most -= 1;
        }
    }

    /// These ranks are among themselves for long, or until `most` letters have passed.
    fn confer(&mut self, ranks: Range<usize>, mut most: usize) {
        for _ in 0..8 {
            if most > 0 {
                ranks.clone().for_each(|rank| self.advance(rank, SILENCE_LIMIT / 2));
            }
            self.carry(&mut most, |from, to| ranks.contains(&from) && ranks.contains(&to));
        }
    }

    fn prove_deaths(&mut self, to: usize, dead: Range<usize>) {
        dead.for_each(|rank| self.instances[to].note_dead(rank));
        self.advance(to, Duration::ZERO);
    }
}

/// Rank 0's ballot is cut off from ranks 2 to 4, who hold one of their own and die. Then rank 0 gets
/// proof, and rank 1 gets their letters. This tries every point for each of those.
#[test]
fn nothing_that_the_dead_began_parts_the_living() {
    let cuts = (0..20).flat_map(|first| (0..40).map(move |second| (first, second)));
    for ((mut first, second), mut third) in cuts.flat_map(|cut| (0..8).map(move |it| (cut, it))) {
        let case = format!("after {first}, {second} and {third} letters");
        let mut table = Table::new();
        table.advance(0, Duration::ZERO);
        table.carry(&mut first, |_, _| true);
        table.carry(&mut 4, |from, to| from + to == 1);
        table.post.clear();
        table.confer(2..5, second);

        // Only the last that each of the dead has written gets through, and only to rank 1.
        let last_from = |rank| table.post.iter().rfind(|it| (it.0, it.1) == (rank, 1)).cloned();
        table.post = (2..5).filter_map(last_from).collect();
        table.prove_deaths(0, 2..5);
        table.carry(&mut third, |from, to| from + to == 1);
        table.carry(&mut 3, |from, _| from >= 2);
        table.confer(0..2, usize::MAX);
        let [zero, one] = [0, 1].map(|rank| table.instances[rank].decision());
        assert!(zero.is_some() && zero == one, "{case}: {zero:?}, {one:?}");
    }
}

/// Ranks 2 to 4 decide while cut off, and rank 0 then gets proof that 3 and 4 have died.
#[test]
fn a_majority_of_the_living_is_no_quorum() {
    let of_the_living: Quorum = |present, dead| 2 * count(present) > present.len() - count(dead);
    for weaker in [None, Some(of_the_living)] {
        let mut table = Table::new();
        if let Some(quorum) = weaker {
            table.instances = table.instances.drain(..).map(|it| it.with_quorum(quorum)).collect();
        }
        table.confer(2..5, usize::MAX);
        table.prove_deaths(0, 3..5);
        table.confer(0..2, usize::MAX);
        assert_eq!(table.instances[2].decision().unwrap().members, [2, 3, 4]);
        assert_eq!(table.instances[0].decision().is_some(), weaker.is_some());
    }
}

/// Agreement is lost if a member lies, but no rank may panic, or be told of ranks that do not exist.
#[test]
fn fuzz_consensus_messages() {
    fuzz("letters", |random| {
        let mut table = Table::new();
        table.prove_deaths(0, 4..5);
        for _ in 0..40 {
            table.advance(random.usize(..5), SILENCE_LIMIT / random.u32(1..50));
            for (_, _, consensus_message) in table.post.iter_mut().take(2) {
                let bytes = mutate(random, &postcard::to_stdvec(consensus_message).unwrap());
                if let Some(damaged) = postcard::from_bytes(&bytes).ok().filter(|_| random.bool()) {
                    *consensus_message = damaged;
                }
            }
            table.carry(&mut 3, |_, _| true);
        }
        for consensus in &table.instances {
            let members = consensus.decision().iter().flat_map(|it| &it.members).max().copied();
            assert!(consensus.missing().iter().chain(&members).all(|&rank| rank < 5));
        }
    });
}
