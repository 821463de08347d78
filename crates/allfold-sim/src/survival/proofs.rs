//! Delivers proofs of death at the worst moments, which random seeds almost never reach. The tests
//! deliver the messages of five members one by one.

use std::ops::Range;
use std::time::Duration;

use allfold_proto::consensus::{Consensus, ConsensusMessage, MemberInput};

use super::tests::count;
use super::world::{JOIN_TIMEOUT, Quorum, SILENCE_LIMIT};
use crate::seeds::for_each_seed;

struct Cluster {
    instances: Vec<Consensus>,
    in_flight: Vec<(usize, usize, ConsensusMessage)>,
}

impl Cluster {
    fn new() -> Self {
        let mut instances: Vec<_> = (0..5).map(|it| Consensus::new(it, 5, SILENCE_LIMIT)).collect();
        instances
            .iter_mut()
            .for_each(|consensus| consensus.join(MemberInput::default(), JOIN_TIMEOUT));
        Self { instances, in_flight: Vec::new() }
    }

    fn advance(&mut self, rank: usize, time: Duration) {
        self.instances[rank].advance(time);
        let messages = self.instances[rank].take_messages();
        self.in_flight.extend(messages.into_iter().map(|(to, message)| (rank, to, message)));
    }

    /// Delivers up to `most` of the messages that `passes` lets through, answers included.
    fn deliver(&mut self, most: &mut usize, passes: impl Fn(usize, usize) -> bool) {
        while *most > 0
            && let Some(next) =
                self.in_flight.iter().position(|message| passes(message.0, message.1))
        {
            let (from, to, message) = self.in_flight.remove(next);
            self.instances[to].handle_message(from, message);
            self.advance(to, Duration::ZERO);
            *most -= 1;
        }
    }

    /// Lets only these ranks talk to each other, for a long time or until `most` messages have
    /// passed.
    fn run_among(&mut self, ranks: Range<usize>, mut most: usize) {
        for _ in 0..8 {
            if most > 0 {
                ranks.clone().for_each(|rank| self.advance(rank, SILENCE_LIMIT / 2));
            }
            self.deliver(&mut most, |from, to| ranks.contains(&from) && ranks.contains(&to));
        }
    }

    fn prove_deaths(&mut self, to: usize, dead: Range<usize>) {
        dead.for_each(|rank| self.instances[to].note_dead(rank));
        self.advance(to, Duration::ZERO);
    }
}

/// Rank 0's ballot is cut off from ranks 2 to 4, who hold one of their own and die. Then rank 0
/// gets proof, and rank 1 gets their messages. This tries every point for each of those.
#[test]
fn a_ballot_of_dead_ranks_cannot_split_the_survivors() {
    let cuts = (0..20).flat_map(|first| (0..40).map(move |second| (first, second)));
    for ((mut first, second), mut third) in cuts.flat_map(|cut| (0..8).map(move |it| (cut, it))) {
        let case = format!("after {first}, {second} and {third} messages");
        let mut cluster = Cluster::new();
        cluster.advance(0, Duration::ZERO);
        cluster.deliver(&mut first, |_, _| true);
        cluster.deliver(&mut 4, |from, to| from + to == 1);
        cluster.in_flight.clear();
        cluster.run_among(2..5, second);

        // Only the last that each of the dead has written gets through, and only to rank 1.
        let last_from =
            |rank| cluster.in_flight.iter().rfind(|it| (it.0, it.1) == (rank, 1)).cloned();
        cluster.in_flight = (2..5).filter_map(last_from).collect();
        cluster.prove_deaths(0, 2..5);
        cluster.deliver(&mut third, |from, to| from + to == 1);
        cluster.deliver(&mut 3, |from, _| from >= 2);
        cluster.run_among(0..2, usize::MAX);
        let [zero, one] = [0, 1].map(|rank| cluster.instances[rank].decision());
        assert!(zero.is_some() && zero == one, "{case}: {zero:?}, {one:?}");
    }
}

/// Ranks 2 to 4 decide while cut off, and rank 0 then gets proof that 3 and 4 have died.
#[test]
fn a_majority_of_the_living_is_no_quorum() {
    let of_the_living: Quorum = |present, dead| 2 * count(present) > present.len() - count(dead);
    for weaker in [None, Some(of_the_living)] {
        let mut cluster = Cluster::new();
        if let Some(quorum) = weaker {
            cluster.instances =
                cluster.instances.drain(..).map(|it| it.with_quorum(quorum)).collect();
        }
        cluster.run_among(2..5, usize::MAX);
        cluster.prove_deaths(0, 3..5);
        cluster.run_among(0..2, usize::MAX);
        assert_eq!(cluster.instances[2].decision().unwrap().members, [2, 3, 4]);
        assert_eq!(cluster.instances[0].decision().is_some(), weaker.is_some());
    }
}

/// Agreement is lost if a member lies, but no rank may panic, or be told of ranks that do not
/// exist.
#[test]
fn fuzz_consensus_messages() {
    for_each_seed(400, |random| {
        let mut cluster = Cluster::new();
        cluster.prove_deaths(0, 4..5);
        for _ in 0..40 {
            cluster.advance(random.usize(..5), SILENCE_LIMIT / random.u32(1..50));
            for (_, _, message) in cluster.in_flight.iter_mut().take(2) {
                let mut bytes = postcard::to_stdvec(message).unwrap();
                for _ in 0..random.usize(1..4) {
                    let at = random.usize(..bytes.len());
                    let byte = random.u8(..) >> random.u8(..8);
                    if random.bool() { bytes[at] = byte } else { bytes.insert(at, byte) }
                }
                if let Some(damaged) = postcard::from_bytes(&bytes).ok().filter(|_| random.bool()) {
                    *message = damaged;
                }
            }
            cluster.deliver(&mut 3, |_, _| true);
        }
        for consensus in &cluster.instances {
            let members = consensus.decision().iter().flat_map(|it| &it.members).max().copied();
            assert!(consensus.missing().iter().chain(&members).all(|&rank| rank < 5));
        }
    });
}
