//! How the members of an epoch agree, once, on who goes on: single-decree Paxos, in which the
//! lowest rank that can be counted on *leads*. Letters may be lost, and are sent again.
//!
//! A [quorum](quorum::is_quorum) is a majority, or everyone who is not proven dead. Two of those
//! need not share a member, and proofs reach members at different times. So three more rules hold:
//!
//! 1. A ballot counts only the deaths that its leader knew of before it began.
//! 2. Every letter lists the deaths that its sender knows of, and nobody heeds the dead.
//! 3. A member that has decided answers with the decree, and does nothing else.
//!
//! Once all the living have answered a ballot, nothing that the dead began can thus take effect.
//! Two decrees can differ only if all who held one of them have died.

mod connectivity;
mod failure_detector;
mod message;
mod quorum;

use std::time::Duration;

pub use connectivity::longest_recovery;
use connectivity::{Connectivity, SilentConnection, connected_members};
use failure_detector::FailureDetector;
use message::{Ballot, Word};
pub use message::{ConsensusMessage, Decision, Stance, Vote};

/// Requests are repeated after an eighth of the time so far, within these bounds.
const REPEAT: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

pub struct Consensus {
    rank: usize,
    roll: FailureDetector,
    connectivity: Connectivity,
    /// `None` until this member has joined. Before that it only listens.
    stance: Option<Stance>,
    promised: Ballot,
    accepted: Option<(Ballot, Decision)>,
    decision: Option<Decision>,
    /// The ballot that this member leads.
    round: Option<Round>,
    /// It was outbid, and lets the other leader finish.
    rests_until: Duration,
    next_repeat: Duration,
    /// Who the leader lacks for a quorum. Empty while it has one, or may still get one.
    missing: Vec<usize>,
    outbox: Vec<(usize, Word)>,
    is_quorum: fn(&[bool], &[bool]) -> bool,
}

struct Round {
    ballot: Ballot,
    /// As known when it began.
    dead: Vec<bool>,
    /// For each rank that has answered the current request.
    answers: Vec<Option<Stance>>,
    /// The latest decree that any of the promises had accepted.
    inherited: Option<(Ballot, Decision)>,
    /// `None` while it gathers promises.
    proposal: Option<Decision>,
    /// The ends of the silent connections that it waits for.
    recovering: Vec<usize>,
}

impl Round {
    fn request(&self) -> Word {
        match &self.proposal {
            None => Word::Prepare(self.ballot),
            Some(decision) => Word::Accept(self.ballot, decision.clone()),
        }
    }
}

impl Consensus {
    pub fn new(rank: usize, size: usize, silence_limit: Duration) -> Self {
        Self {
            rank,
            roll: FailureDetector::new(size, silence_limit),
            connectivity: Connectivity::new(rank, silence_limit),
            stance: None,
            promised: Ballot::default(),
            accepted: None,
            decision: None,
            round: None,
            rests_until: Duration::ZERO,
            next_repeat: Duration::ZERO,
            missing: Vec::new(),
            outbox: Vec::new(),
            is_quorum: quorum::is_quorum,
        }
    }

    /// So that the simulator can show that it catches a wrong rule.
    #[cfg(feature = "simulation")]
    pub fn with_quorum(self, is_quorum: fn(&[bool], &[bool]) -> bool) -> Self {
        Self { is_quorum, ..self }
    }

    /// This member will make no more calls in the epoch. It waits for the others to join for up to
    /// `patience`. Only the first stance counts.
    pub fn join(&mut self, stance: Stance, patience: Duration) {
        if self.stance.is_none() {
            self.stance = Some(stance);
            self.roll.patience = patience;
        }
    }

    pub fn has_joined(&self) -> bool {
        self.stance.is_some()
    }

    pub fn decision(&self) -> Option<&Decision> {
        self.decision.as_ref()
    }

    /// The ranks for want of which there is no quorum.
    pub fn missing(&self) -> &[usize] {
        &self.missing
    }

    /// The ranks that this member waits for, as far as it knows.
    pub fn awaited(&self) -> Vec<usize> {
        let Some(round) = &self.round else { return self.leader().into_iter().collect() };
        let is_recovering = |rank| round.recovering.binary_search(&rank).is_ok();
        self.others().filter(|&rank| self.owes_answer(round, rank) || is_recovering(rank)).collect()
    }

    fn owes_answer(&self, round: &Round, rank: usize) -> bool {
        round.answers[rank].is_none() && self.roll.counts_on(rank)
    }

    /// There is proof that the rank will never act in this epoch or a later one.
    pub fn note_dead(&mut self, rank: usize) {
        if rank != self.rank {
            self.roll.dead[rank] = true;
        }
    }

    pub fn is_dead(&self, rank: usize) -> bool {
        self.roll.dead[rank]
    }

    /// The rank seems lost, so it is left behind unless it answers at once, or a member hears it.
    pub fn doubt(&mut self, rank: usize) {
        self.roll.doubt(rank);
    }

    /// For a rank that this member exchanges heartbeats with: how long ago the last one came.
    pub fn note_silence(&mut self, rank: usize, silence: Duration) {
        self.connectivity.note_silence(rank, silence);
    }

    /// The connection to the rank has closed. It counts as silent until it has been made again.
    pub fn note_disconnected(&mut self, rank: usize) {
        self.connectivity.note_disconnected(rank);
    }

    /// The rank has been late already, so it is left behind unless it has joined.
    pub fn note_late(&mut self, rank: usize) {
        self.roll.note_late(rank);
    }

    /// Takes a decree that is final, and passes it on.
    pub fn decide(&mut self, decision: Decision) {
        self.outbox.clear();
        self.tell_others(&Word::Decided(decision.clone()));
        (self.decision, self.round) = (Some(decision), None);
    }

    /// What there is to send, and to whom.
    pub fn take_consensus_messages(&mut self) -> Vec<(usize, ConsensusMessage)> {
        let dead: Vec<_> = self.others().filter(|&rank| self.roll.dead[rank]).collect();
        self.outbox
            .drain(..)
            .map(|(to, word)| (to, ConsensusMessage { dead: dead.clone(), word }))
            .collect()
    }

    /// Call [`advance`](Self::advance) after the last of a batch.
    pub fn hear(&mut self, from: usize, consensus_message: ConsensusMessage) {
        if from == self.rank || self.roll.dead[from] || !consensus_message.fits(self.roll.size()) {
            return;
        }
        if let Some(decision) = &self.decision {
            let answer =
                consensus_message.is_request().then(|| (from, Word::Decided(decision.clone())));
            return self.outbox.extend(answer);
        }
        consensus_message.dead.iter().for_each(|&rank| self.note_dead(rank));
        self.roll.note_heard(from, !matches!(consensus_message.word, Word::Busy));
        let answer = self.answer(from, consensus_message.word);
        self.outbox.extend(answer.map(|word| (from, word)));
    }

    fn answer(&mut self, from: usize, word: Word) -> Option<Word> {
        match (word, self.stance) {
            (Word::Decided(decision), _) => self.decide(decision),
            (Word::Resigned, _) => self.note_dead(from),
            (word, None) => return word.is_request().then_some(Word::Busy),
            (Word::Busy, _) => {}
            (Word::Call, _) => {
                let round = self.round.as_ref().filter(|round| round.answers[from].is_none());
                return Some(round.map_or(Word::Here(self.missing.clone()), Round::request));
            }
            (Word::Here(missing), _) if self.leader() == Some(from) => {
                // A leader that misses this member has yet to hear whom this one can reach.
                self.missing = if missing.contains(&self.rank) { Vec::new() } else { missing };
            }
            (Word::Here(_), _) => {}
            (Word::Prepare(ballot) | Word::Accept(ballot, _), _) if ballot < self.promised => {
                return Some(Word::Outbid(self.promised));
            }
            (Word::Prepare(ballot), Some(stance)) => {
                self.promise(ballot);
                let report = self.connectivity.own.clone();
                return Some(Word::Promise(ballot, stance, self.accepted.clone(), report));
            }
            (Word::Accept(ballot, decision), Some(stance)) => {
                self.promise(ballot);
                self.accepted = Some((ballot, decision));
                return Some(Word::Accepted(ballot, stance));
            }
            (Word::Outbid(ballot), _) => self.promise(ballot),
            (Word::Promise(ballot, stance, accepted, report), _) => {
                self.connectivity.note_report(from, report);
                let round = self.round_of(ballot).filter(|round| round.proposal.is_none())?;
                round.answers[from] = Some(stance);
                round.inherited = round.inherited.take().max(accepted);
            }
            (Word::Accepted(ballot, stance), _) => {
                self.round_of(ballot)?.answers[from] = Some(stance);
            }
        }
        None
    }

    fn round_of(&mut self, ballot: Ballot) -> Option<&mut Round> {
        self.round.as_mut().filter(|round| round.ballot == ballot)
    }

    fn promise(&mut self, ballot: Ballot) {
        if ballot > self.promised {
            (self.promised, self.round) = (ballot, None);
            self.rests_until = self.roll.now + REPEAT[0];
        }
    }

    /// Moves the clock on by the time that this member has been awake, and does what is due.
    pub fn advance(&mut self, awake: Duration) {
        let (Some(stance), None) = (self.stance, &self.decision) else { return };
        self.roll.now += awake;
        self.connectivity.advance(awake);
        let now = self.roll.now;
        let should_repeat = now >= self.next_repeat;
        if should_repeat {
            self.next_repeat = now + (now / 8).clamp(REPEAT[0], REPEAT[1]);
        }
        if self.leader().is_some() {
            self.round = None;
            // A call also makes a connection again that has closed.
            let mut ranks = self.roll.worth_calling(self.rank);
            ranks.extend(self.connectivity.own.silent_ranks());
            ranks.sort_unstable();
            ranks.dedup();
            for rank in ranks {
                if should_repeat || !self.roll.was_asked(rank) {
                    self.ask(rank, Word::Call);
                }
            }
            return;
        }
        match &self.round {
            Some(round) if should_repeat => self.ask_others(&round.request()),
            None if now >= self.rests_until || self.roll.dead[self.promised.leader] => {
                self.begin_round(stance);
            }
            _ => {}
        }
        while self.lead(stance) {}
    }

    /// `None` if it is this member.
    fn leader(&self) -> Option<usize> {
        (0..self.rank).find(|&rank| self.roll.counts_on(rank))
    }

    fn begin_round(&mut self, stance: Stance) {
        let ballot = Ballot { number: self.promised.number.saturating_add(1), leader: self.rank };
        let (dead, inherited) = (self.roll.dead.clone(), self.accepted.clone());
        let answers = self.own_answer(stance);
        self.promised = ballot;
        self.round = Some(Round {
            ballot,
            dead,
            answers,
            inherited,
            proposal: None,
            recovering: Vec::new(),
        });
        self.ask_others(&Word::Prepare(ballot));
    }

    fn own_answer(&self, stance: Stance) -> Vec<Option<Stance>> {
        (0..self.roll.size()).map(|rank| (rank == self.rank).then_some(stance)).collect()
    }

    /// Takes the round one step further, if its answers allow. Returns whether they did.
    fn lead(&mut self, stance: Stance) -> bool {
        let Some(round) = &self.round else { return false };
        let is_present = |(rank, answer): (usize, &Option<Stance>)| {
            answer.is_some() && (rank == self.rank || self.roll.counts_on(rank))
        };
        let present: Vec<_> = round.answers.iter().enumerate().map(is_present).collect();
        let has_quorum = (self.is_quorum)(&present, &round.dead);
        let owes_answer = |rank| self.owes_answer(round, rank);
        let expected: Vec<_> =
            (0..present.len()).map(|it| present[it] || owes_answer(it)).collect();
        let (lacks_answers, may_get_quorum) =
            (expected != present, (self.is_quorum)(&expected, &round.dead));
        let (proposal, knows_all_deaths) = (round.proposal.clone(), round.dead == self.roll.dead);

        // Not at every answer, since it reads all reports.
        let is_due = proposal.is_none() && (!lacks_answers || !self.missing.is_empty());
        let silent = if is_due { self.survey_connections(&present) } else { Vec::new() };
        let is_recovering = self.round.as_ref().is_some_and(|round| !round.recovering.is_empty());
        match proposal {
            Some(decision) if has_quorum => self.decide(decision),
            // A majority is not enough to propose: no member that is well is to be left behind.
            _ if lacks_answers || is_recovering => {
                if may_get_quorum || is_recovering {
                    self.missing.clear();
                }
                return false;
            }
            None if has_quorum => self.propose(connected_members(&present, &silent), stance),
            None if knows_all_deaths => {
                let is_missing = |&rank: &usize| !present[rank] && !self.roll.dead[rank];
                self.missing = self.others().filter(is_missing).collect();
                return false;
            }
            _ => self.begin_round(stance),
        }
        true
    }

    /// Returns the silent connections, and notes in the round which of them to wait for.
    fn survey_connections(&mut self, present: &[bool]) -> Vec<SilentConnection> {
        let unanswering = self.roll.unanswering().filter(|it| it.0 != self.rank);
        let silent = self.connectivity.silent_connections(present, unanswering);
        if let Some(round) = &mut self.round {
            round.recovering = self.connectivity.awaited_ends(&silent);
        }
        silent
    }

    fn propose(&mut self, members: Vec<usize>, stance: Stance) {
        let own_answer = self.own_answer(stance);
        let Some(round) = &mut self.round else { return };
        let answers = std::mem::replace(&mut round.answers, own_answer);
        let decision = round.inherited.take().map(|(_, decision)| decision).unwrap_or_else(|| {
            let stances = members.iter().filter_map(|&rank| answers[rank]);
            Decision { stance: stances.fold(stance, Stance::meet), members, is_dictated: false }
        });
        self.accepted = Some((round.ballot, decision.clone()));
        round.proposal = Some(decision);
        let request = round.request();
        self.missing.clear();
        self.ask_others(&request);
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.rank).chain(self.rank + 1..self.roll.size())
    }

    fn tell_others(&mut self, word: &Word) {
        let living = self.others().filter(|&rank| !self.roll.dead[rank]);
        self.outbox.extend(living.map(|rank| (rank, word.clone())));
    }

    fn ask_others(&mut self, word: &Word) {
        self.others().for_each(|rank| self.ask(rank, word.clone()));
    }

    fn ask(&mut self, rank: usize, word: Word) {
        if !self.roll.dead[rank] {
            self.roll.note_asked(rank);
            self.outbox.push((rank, word));
        }
    }
}
