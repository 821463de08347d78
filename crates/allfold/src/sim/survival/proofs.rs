//! Proofs of death at the worst moments, which the random worlds all but never reach. Five councils
//! sit at a table, and their letters are carried by hand.

use std::ops::Range;
use std::time::Duration;

use super::tests::count;
use super::world::{PATIENCE, Quorum, SILENCE_LIMIT};
use crate::member::{Council, Letter, Stance};
use crate::net::tests::{fuzz, mutate};

struct Table {
    councils: Vec<Council>,
    post: Vec<(usize, usize, Letter)>,
}

impl Table {
    fn new() -> Self {
        let mut councils: Vec<_> = (0..5).map(|it| Council::new(it, 5, SILENCE_LIMIT)).collect();
        councils.iter_mut().for_each(|council| council.join(Stance::default(), PATIENCE));
        Self { councils, post: Vec::new() }
    }

    fn advance(&mut self, rank: usize, time: Duration) {
        self.councils[rank].advance(time);
        let letters = self.councils[rank].take_letters();
        self.post.extend(letters.into_iter().map(|(to, letter)| (rank, to, letter)));
    }

    /// Delivers up to `most` of the letters that `passes` lets through, answers included.
    fn carry(&mut self, most: &mut usize, passes: impl Fn(usize, usize) -> bool) {
        while *most > 0
            && let Some(next) = self.post.iter().position(|letter| passes(letter.0, letter.1))
        {
            let (from, to, letter) = self.post.remove(next);
            self.councils[to].hear(from, letter);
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
        dead.for_each(|rank| self.councils[to].note_dead(rank));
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
        let [zero, one] = [0, 1].map(|rank| table.councils[rank].decree());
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
            table.councils = table.councils.drain(..).map(|it| it.with_quorum(quorum)).collect();
        }
        table.confer(2..5, usize::MAX);
        table.prove_deaths(0, 3..5);
        table.confer(0..2, usize::MAX);
        assert_eq!(table.councils[2].decree().unwrap().members, [2, 3, 4]);
        assert_eq!(table.councils[0].decree().is_some(), weaker.is_some());
    }
}

/// Agreement is lost if a member lies, but no rank may panic, or be told of ranks that do not exist.
#[test]
fn fuzz_letters() {
    fuzz("letters", |random| {
        let mut table = Table::new();
        table.prove_deaths(0, 4..5);
        for _ in 0..40 {
            table.advance(random.usize(..5), SILENCE_LIMIT / random.u32(1..50));
            for (_, _, letter) in table.post.iter_mut().take(2) {
                let bytes = mutate(random, &postcard::to_stdvec(letter).unwrap());
                if let Some(damaged) = postcard::from_bytes(&bytes).ok().filter(|_| random.bool()) {
                    *letter = damaged;
                }
            }
            table.carry(&mut 3, |_, _| true);
        }
        for council in &table.councils {
            let members = council.decree().iter().flat_map(|it| &it.members).max().copied();
            assert!(council.missing().iter().chain(&members).all(|&rank| rank < 5));
        }
    });
}
