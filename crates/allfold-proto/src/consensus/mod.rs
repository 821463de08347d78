//! Lets the members of an epoch agree, once, on the members of the next epoch.
//!
//! This is single-decision Paxos. The leader is the lowest rank that the failure detector still
//! counts on. Messages may be lost, so requests are repeated.
//!
//! A quorum is a majority, or all members that are not proven dead. Two such quorums need not share
//! a member, and proofs of death reach members at different times. So three rules are added to
//! Paxos:
//!
//! 1. A ballot counts only the deaths that its leader knew of before the ballot began.
//! 2. Every message lists the deaths that its sender knows of, and messages from members that are
//!    known to be dead are ignored.
//! 3. A member that has decided answers every request with the decision, and does nothing else.
//!
//! So once all living members have answered a ballot, nothing that a dead member began can take
//! effect. Two decisions can differ only if all members that held one of them have died.

mod connectivity;
mod failure_detector;
mod message;
mod quorum;

use std::time::Duration;

pub use connectivity::longest_recovery;
use connectivity::{Connectivity, SilentConnection, connected_members};
use failure_detector::FailureDetector;
use message::{Ballot, Body};
pub use message::{ConsensusMessage, Decision, MemberInput, Vote};

/// Requests are repeated after an eighth of the time so far, within these bounds.
const REPEAT: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

/// One member's state in the consensus of one epoch.
///
/// Pass it messages with [`handle_message`](Self::handle_message) and time with
/// [`advance`](Self::advance), and send what [`take_messages`](Self::take_messages) returns, until
/// there is a [`decision`](Self::decision).
pub struct Consensus {
    rank: usize,
    detector: FailureDetector,
    connectivity: Connectivity,
    /// `None` until this member has joined. Before that it only listens.
    input: Option<MemberInput>,
    promised: Ballot,
    accepted: Option<(Ballot, Decision)>,
    decision: Option<Decision>,
    /// The ballot that this member leads.
    attempt: Option<Attempt>,
    /// After seeing a higher ballot, this member begins none until then, so that the other leader
    /// can finish.
    backoff_until: Duration,
    next_repeat: Duration,
    /// The ranks that the leader lacks for a quorum. Empty while it has one, or may still get one.
    missing: Vec<usize>,
    outbox: Vec<(usize, Body)>,
    is_quorum: fn(&[bool], &[bool]) -> bool,
}

/// A leader's attempt to reach a decision with one ballot.
struct Attempt {
    ballot: Ballot,
    /// The deaths that the leader knew of when the ballot began.
    dead: Vec<bool>,
    /// The input of each rank that has answered the current request.
    answers: Vec<Option<MemberInput>>,
    /// The latest decision that any of the promises had accepted.
    inherited: Option<(Ballot, Decision)>,
    /// `None` while it gathers promises.
    proposal: Option<Decision>,
    /// The ends of the silent connections that it waits for.
    recovering: Vec<usize>,
}

impl Attempt {
    fn request(&self) -> Body {
        match &self.proposal {
            None => Body::Prepare(self.ballot),
            Some(decision) => Body::Accept(self.ballot, decision.clone()),
        }
    }
}

impl Consensus {
    pub fn new(rank: usize, size: usize, silence_limit: Duration) -> Self {
        Self {
            rank,
            detector: FailureDetector::new(size, silence_limit),
            connectivity: Connectivity::new(rank, silence_limit),
            input: None,
            promised: Ballot::default(),
            accepted: None,
            decision: None,
            attempt: None,
            backoff_until: Duration::ZERO,
            next_repeat: Duration::ZERO,
            missing: Vec::new(),
            outbox: Vec::new(),
            is_quorum: quorum::is_quorum,
        }
    }

    /// Replaces the quorum rule, so that the simulator can show that it catches a wrong one.
    #[cfg(feature = "simulation")]
    pub fn with_quorum(self, is_quorum: fn(&[bool], &[bool]) -> bool) -> Self {
        Self { is_quorum, ..self }
    }

    /// Enters the consensus, after which this member makes no more calls in the epoch. It waits up
    /// to `join_timeout` for the others to join. Only the first `input` counts.
    pub fn join(&mut self, input: MemberInput, join_timeout: Duration) {
        if self.input.is_none() {
            self.input = Some(input);
            self.detector.join_timeout = join_timeout;
        }
    }

    pub fn has_joined(&self) -> bool {
        self.input.is_some()
    }

    pub fn decision(&self) -> Option<&Decision> {
        self.decision.as_ref()
    }

    /// The ranks that are missing for a quorum.
    pub fn missing(&self) -> &[usize] {
        &self.missing
    }

    /// The ranks that this member waits for, as far as it knows.
    pub fn awaited(&self) -> Vec<usize> {
        let Some(attempt) = &self.attempt else { return self.leader().into_iter().collect() };
        let is_recovering = |rank| attempt.recovering.binary_search(&rank).is_ok();
        self.others()
            .filter(|&rank| self.owes_answer(attempt, rank) || is_recovering(rank))
            .collect()
    }

    fn owes_answer(&self, attempt: &Attempt, rank: usize) -> bool {
        attempt.answers[rank].is_none() && self.detector.counts_on(rank)
    }

    /// There is proof that the rank will never act in this epoch or a later one.
    pub fn note_dead(&mut self, rank: usize) {
        if rank != self.rank {
            self.detector.dead[rank] = true;
        }
    }

    pub fn is_dead(&self, rank: usize) -> bool {
        self.detector.dead[rank]
    }

    /// Notes that the rank seems lost. It is excluded unless it answers at once, or another member
    /// still receives its heartbeats.
    pub fn suspect(&mut self, rank: usize) {
        self.detector.suspect(rank);
    }

    /// For a rank that this member exchanges heartbeats with: how long ago the last one came.
    pub fn note_silence(&mut self, rank: usize, silence: Duration) {
        self.connectivity.note_silence(rank, silence);
    }

    /// The connection to the rank has closed. It counts as silent until it has been made again.
    pub fn note_disconnected(&mut self, rank: usize) {
        self.connectivity.note_disconnected(rank);
    }

    /// Notes that the rank has already missed a deadline. It is excluded unless it has joined.
    pub fn note_late(&mut self, rank: usize) {
        self.detector.note_late(rank);
    }

    /// Adopts a final decision, and sends it to the other members.
    pub fn decide(&mut self, decision: Decision) {
        self.outbox.clear();
        self.tell_others(&Body::Decided(decision.clone()));
        (self.decision, self.attempt) = (Some(decision), None);
    }

    /// What there is to send, and to whom.
    pub fn take_messages(&mut self) -> Vec<(usize, ConsensusMessage)> {
        let dead: Vec<_> = self.others().filter(|&rank| self.detector.dead[rank]).collect();
        self.outbox
            .drain(..)
            .map(|(to, body)| (to, ConsensusMessage { dead: dead.clone(), body }))
            .collect()
    }

    /// Handles a message from another member. Call [`advance`](Self::advance) after the last
    /// message of a batch.
    pub fn handle_message(&mut self, from: usize, message: ConsensusMessage) {
        if from == self.rank || self.detector.dead[from] || !message.fits(self.detector.size()) {
            return;
        }
        if let Some(decision) = &self.decision {
            let answer = message.is_request().then(|| (from, Body::Decided(decision.clone())));
            return self.outbox.extend(answer);
        }
        message.dead.iter().for_each(|&rank| self.note_dead(rank));
        self.detector.note_heard(from, !matches!(message.body, Body::NotJoined));
        let answer = self.answer(from, message.body);
        self.outbox.extend(answer.map(|body| (from, body)));
    }

    fn answer(&mut self, from: usize, body: Body) -> Option<Body> {
        match (body, self.input) {
            (Body::Decided(decision), _) => self.decide(decision),
            (Body::Resigned, _) => self.note_dead(from),
            (body, None) => return body.is_request().then_some(Body::NotJoined),
            (Body::NotJoined, _) => {}
            (Body::Ping, _) => {
                let attempt =
                    self.attempt.as_ref().filter(|attempt| attempt.answers[from].is_none());
                return Some(attempt.map_or(Body::Pong(self.missing.clone()), Attempt::request));
            }
            (Body::Pong(missing), _) if self.leader() == Some(from) => {
                // A leader that lists this member as missing has not received its report yet, so
                // the list is out of date.
                self.missing = if missing.contains(&self.rank) { Vec::new() } else { missing };
            }
            (Body::Pong(_), _) => {}
            (Body::Prepare(ballot) | Body::Accept(ballot, _), _) if ballot < self.promised => {
                return Some(Body::Rejected(self.promised));
            }
            (Body::Prepare(ballot), Some(input)) => {
                self.promise(ballot);
                let report = self.connectivity.own.clone();
                return Some(Body::Promise(ballot, input, self.accepted.clone(), report));
            }
            (Body::Accept(ballot, decision), Some(input)) => {
                self.promise(ballot);
                self.accepted = Some((ballot, decision));
                return Some(Body::Accepted(ballot, input));
            }
            (Body::Rejected(ballot), _) => self.promise(ballot),
            (Body::Promise(ballot, input, accepted, report), _) => {
                self.connectivity.note_report(from, report);
                let attempt =
                    self.attempt_of(ballot).filter(|attempt| attempt.proposal.is_none())?;
                attempt.answers[from] = Some(input);
                attempt.inherited = attempt.inherited.take().max(accepted);
            }
            (Body::Accepted(ballot, input), _) => {
                self.attempt_of(ballot)?.answers[from] = Some(input);
            }
        }
        None
    }

    fn attempt_of(&mut self, ballot: Ballot) -> Option<&mut Attempt> {
        self.attempt.as_mut().filter(|attempt| attempt.ballot == ballot)
    }

    fn promise(&mut self, ballot: Ballot) {
        if ballot > self.promised {
            (self.promised, self.attempt) = (ballot, None);
            self.backoff_until = self.detector.now + REPEAT[0];
        }
    }

    /// Moves the clock on by the time that this member has been awake, and does what is due.
    pub fn advance(&mut self, awake: Duration) {
        let (Some(input), None) = (self.input, &self.decision) else { return };
        self.detector.now += awake;
        self.connectivity.advance(awake);
        let now = self.detector.now;
        let should_repeat = now >= self.next_repeat;
        if should_repeat {
            self.next_repeat = now + (now / 8).clamp(REPEAT[0], REPEAT[1]);
        }
        if self.leader().is_some() {
            self.attempt = None;
            // A ping also reopens a connection that has closed.
            let mut ranks = self.detector.ranks_to_ping(self.rank);
            ranks.extend(self.connectivity.own.silent_ranks());
            ranks.sort_unstable();
            ranks.dedup();
            for rank in ranks {
                if should_repeat || !self.detector.was_asked(rank) {
                    self.ask(rank, Body::Ping);
                }
            }
            return;
        }
        match &self.attempt {
            Some(attempt) if should_repeat => self.ask_others(&attempt.request()),
            None if now >= self.backoff_until || self.detector.dead[self.promised.leader] => {
                self.begin_attempt(input);
            }
            _ => {}
        }
        while self.lead(input) {}
    }

    /// The leader, or `None` if this member leads.
    fn leader(&self) -> Option<usize> {
        (0..self.rank).find(|&rank| self.detector.counts_on(rank))
    }

    fn begin_attempt(&mut self, input: MemberInput) {
        let ballot = Ballot { number: self.promised.number.saturating_add(1), leader: self.rank };
        let (dead, inherited) = (self.detector.dead.clone(), self.accepted.clone());
        let answers = self.own_answer(input);
        self.promised = ballot;
        self.attempt = Some(Attempt {
            ballot,
            dead,
            answers,
            inherited,
            proposal: None,
            recovering: Vec::new(),
        });
        self.ask_others(&Body::Prepare(ballot));
    }

    fn own_answer(&self, input: MemberInput) -> Vec<Option<MemberInput>> {
        (0..self.detector.size()).map(|rank| (rank == self.rank).then_some(input)).collect()
    }

    /// Takes the attempt one step further, if its answers allow. Returns whether they did.
    fn lead(&mut self, input: MemberInput) -> bool {
        let Some(attempt) = &self.attempt else { return false };
        let is_present = |(rank, answer): (usize, &Option<MemberInput>)| {
            answer.is_some() && (rank == self.rank || self.detector.counts_on(rank))
        };
        let present: Vec<_> = attempt.answers.iter().enumerate().map(is_present).collect();
        let has_quorum = (self.is_quorum)(&present, &attempt.dead);
        let owes_answer = |rank| self.owes_answer(attempt, rank);
        let expected: Vec<_> =
            (0..present.len()).map(|it| present[it] || owes_answer(it)).collect();
        let (lacks_answers, may_get_quorum) =
            (expected != present, (self.is_quorum)(&expected, &attempt.dead));
        let (proposal, knows_all_deaths) =
            (attempt.proposal.clone(), attempt.dead == self.detector.dead);

        // The survey reads all reports, so it does not run at every answer.
        let is_due = proposal.is_none() && (!lacks_answers || !self.missing.is_empty());
        let silent = if is_due { self.survey_connections(&present) } else { Vec::new() };
        let is_recovering =
            self.attempt.as_ref().is_some_and(|attempt| !attempt.recovering.is_empty());
        match proposal {
            Some(decision) if has_quorum => self.decide(decision),
            // A majority is not enough to propose, because that could exclude a healthy member.
            _ if lacks_answers || is_recovering => {
                if may_get_quorum || is_recovering {
                    self.missing.clear();
                }
                return false;
            }
            None if has_quorum => self.propose(connected_members(&present, &silent), input),
            None if knows_all_deaths => {
                let is_missing = |&rank: &usize| !present[rank] && !self.detector.dead[rank];
                self.missing = self.others().filter(is_missing).collect();
                return false;
            }
            _ => self.begin_attempt(input),
        }
        true
    }

    /// Returns the silent connections, and notes in the attempt which of them to wait for.
    fn survey_connections(&mut self, present: &[bool]) -> Vec<SilentConnection> {
        let unanswering = self.detector.unanswering().filter(|it| it.0 != self.rank);
        let silent = self.connectivity.silent_connections(present, unanswering);
        if let Some(attempt) = &mut self.attempt {
            attempt.recovering = self.connectivity.awaited_ends(&silent);
        }
        silent
    }

    fn propose(&mut self, members: Vec<usize>, input: MemberInput) {
        let own_answer = self.own_answer(input);
        let Some(attempt) = &mut self.attempt else { return };
        let answers = std::mem::replace(&mut attempt.answers, own_answer);
        let decision =
            attempt.inherited.take().map(|(_, decision)| decision).unwrap_or_else(|| {
                let inputs = members.iter().filter_map(|&rank| answers[rank]);
                Decision {
                    input: inputs.fold(input, MemberInput::combine),
                    members,
                    is_chosen_by_caller: false,
                }
            });
        self.accepted = Some((attempt.ballot, decision.clone()));
        attempt.proposal = Some(decision);
        let request = attempt.request();
        self.missing.clear();
        self.ask_others(&request);
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.rank).chain(self.rank + 1..self.detector.size())
    }

    fn tell_others(&mut self, body: &Body) {
        let living = self.others().filter(|&rank| !self.detector.dead[rank]);
        self.outbox.extend(living.map(|rank| (rank, body.clone())));
    }

    fn ask_others(&mut self, body: &Body) {
        self.others().for_each(|rank| self.ask(rank, body.clone()));
    }

    fn ask(&mut self, rank: usize, body: Body) {
        if !self.detector.dead[rank] {
            self.detector.note_asked(rank);
            self.outbox.push((rank, body));
        }
    }
}
