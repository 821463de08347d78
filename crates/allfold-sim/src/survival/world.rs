//! Simulated processes that vote, re-form and grow, and their connections. Times are in µs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use allfold_proto::consensus::{Consensus, ConsensusMessage, Decision, MemberInput, Vote};
use allfold_proto::membership::Gossip;
use fastrand::Rng;

use super::history::History;
use super::outages::Outages;
use crate::event_queue::EventQueue;

pub(super) const TICK_US: u64 = 50_000;
pub(super) const SILENCE_LIMIT: Duration = Duration::from_millis(700);
pub(super) const JOIN_TIMEOUT: Duration = Duration::from_millis(1500);

pub(super) type Quorum = fn(&[bool], &[bool]) -> bool;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Running,
    Frozen,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// A joiner that has not been let in.
    Waiting,
    Working,
    Voting,
    InBarrier,
    /// With the vote that it had not seen the end of.
    InConsensus(Option<u64>),
    Excluded,
}

pub(super) struct Process {
    pub host: usize,
    pub state: State,
    pub phase: Phase,
    pub epoch: usize,
    /// By epoch.
    pub instances: BTreeMap<usize, Consensus>,
    pub vote: Vote,
    /// How many votes have ended with no consensus.
    pub steps: u64,
    was_contacted: bool,
    /// Their ranks, in its current epoch.
    neighbours: Vec<usize>,
    /// When it last froze.
    frozen_at_us: u64,
    /// The processes of its host that it has seen end.
    known_dead: BTreeSet<usize>,
}

#[derive(Clone)]
enum NetworkMessage {
    Consensus(usize, ConsensusMessage),
    Invitation(usize),
    /// The last thing on a connection. It proves a death within one host, as a pidfd does, but
    /// between hosts it is only a hang-up.
    End,
}

enum Event {
    Tick(usize),
    Delivery(usize, usize),
}

pub(super) struct World {
    pub rng: Rng,
    pub history: History,
    pub processes: Vec<Process>,
    /// Nothing passes from the first set of hosts to the second. Each is a bit for every host.
    cuts: Vec<[u64; 2]>,
    outages: Outages,
    /// Whether members also have groundless suspicions, and messages are held up for long.
    pub is_hostile: bool,
    /// Whether `Consensus` is told whose heartbeats its member receives. A test turns this off to
    /// show that the resulting fault is caught.
    pub reports_heartbeats: bool,
    longest_delay_us: u64,
    quorum: Option<Quorum>,
    event_queue: EventQueue<Event>,
    /// What is on its way, by sender and receiver.
    connections: BTreeMap<(usize, usize), VecDeque<NetworkMessage>>,
}

impl World {
    pub fn new(hosts: &[usize], quorum: Option<Quorum>, rng: &mut Rng) -> Self {
        let mut world = Self {
            rng: rng.fork(),
            history: History::new(hosts.len()),
            processes: Vec::new(),
            cuts: Vec::new(),
            outages: Outages::new(),
            is_hostile: true,
            reports_heartbeats: true,
            longest_delay_us: [200, 5_000, 40_000][rng.usize(..3)],
            quorum,
            event_queue: EventQueue::new(),
            connections: BTreeMap::new(),
        };
        for &host in hosts {
            let process = world.start(host);
            world.enter(process, 0);
        }
        world
    }

    pub fn start(&mut self, host: usize) -> usize {
        self.processes.push(Process {
            host,
            state: State::Running,
            phase: Phase::Waiting,
            epoch: 0,
            instances: BTreeMap::new(),
            vote: Vote::default(),
            steps: 0,
            was_contacted: false,
            neighbours: Vec::new(),
            frozen_at_us: 0,
            known_dead: BTreeSet::new(),
        });
        let process = self.processes.len() - 1;
        self.event_queue
            .add(self.event_queue.now() + self.rng.u64(..TICK_US), Event::Tick(process));
        if !self.cuts.is_empty() {
            self.begin_outages();
        }
        process
    }

    pub fn freeze(&mut self, process: usize) {
        let process = &mut self.processes[process];
        if process.state == State::Running {
            (process.state, process.frozen_at_us) = (State::Frozen, self.event_queue.now());
        }
    }

    pub fn cut(&mut self, cuts: &[[u64; 2]]) {
        self.cuts.extend(cuts);
        self.begin_outages();
    }

    fn begin_outages(&mut self) {
        let count = self.processes.len();
        for (from, to) in (0..count).flat_map(|from| (0..count).map(move |to| (from, to))) {
            let [sender, receiver] = [from, to].map(|process| 1 << self.processes[process].host);
            if self.cuts.iter().any(|cut| cut[0] & sender != 0 && cut[1] & receiver != 0) {
                self.outages.begin(from, to, self.event_queue.now());
            }
        }
    }

    pub fn heal_cuts(&mut self) {
        self.cuts.clear();
        self.outages.heal(self.event_queue.now(), &mut self.rng);
    }

    /// What it had sent to other hosts may be lost.
    pub fn end(&mut self, process: usize) {
        self.processes[process].state = State::Ended;
        for other in 0..self.processes.len() {
            if !self.are_local_peers(process, other) && self.rng.bool() {
                self.connections.remove(&(process, other));
            }
            self.send(process, other, NetworkMessage::End);
        }
    }

    /// Ends in good order. That is a proof on other hosts too, for those that it reaches.
    pub fn leave(&mut self, process: usize) {
        let Process { epoch, phase, .. } = self.processes[process];
        for other in self.members(epoch).to_vec() {
            if phase != Phase::Waiting && phase != Phase::Excluded && other != process {
                self.send(
                    process,
                    other,
                    NetworkMessage::Consensus(epoch, ConsensusMessage::final_answer(None)),
                );
            }
        }
        self.end(process);
    }

    /// Resets the connections between two hosts.
    pub fn reset(&mut self, is_hit: impl Fn(usize, usize) -> bool) {
        let host_of = |process: usize| self.processes[process].host;
        self.connections.retain(|&(from, to), _| {
            host_of(from) == host_of(to) || !is_hit(host_of(from), host_of(to))
        });
    }

    /// After a cut has healed, or a process resumed.
    pub fn retry_deliveries(&mut self) {
        for (&(from, to), messages) in &self.connections {
            let resumes_us = self.outages.resumes_us(from, to, self.event_queue.now());
            for _ in messages {
                let time = resumes_us + self.rng.u64(..self.longest_delay_us);
                self.event_queue.add(time, Event::Delivery(from, to));
            }
        }
    }

    pub fn run_for(&mut self, time_us: u64) {
        let end = self.event_queue.now() + time_us;
        while let Some(event) = self.event_queue.next_until(end) {
            match event {
                Event::Tick(process) => self.tick(process),
                Event::Delivery(from, to) => self.deliver(from, to),
            }
        }
    }

    pub fn is_alive(&self, process: usize) -> bool {
        self.processes[process].state != State::Ended
    }

    pub fn are_local_peers(&self, one: usize, other: usize) -> bool {
        self.processes[one].host == self.processes[other].host
    }

    pub fn members(&self, epoch: usize) -> &[usize] {
        &self.history.epochs[epoch].members
    }

    fn rank_of(&self, process: usize, epoch: usize) -> Option<usize> {
        self.members(epoch).iter().position(|&member| member == process)
    }

    /// By a cut, or by the back-off after one.
    fn is_blocked(&self, from: usize, to: usize) -> bool {
        self.outages.since_us(from, to, self.event_queue.now()).is_some()
    }

    /// How long `id` has had no heartbeat of `other`, which takes a round trip.
    fn silence(&self, id: usize, other: usize) -> Duration {
        let (now_us, process) = (self.event_queue.now(), &self.processes[other]);
        let frozen_at_us = (process.state == State::Frozen).then_some(process.frozen_at_us);
        let ways =
            [(id, other), (other, id)].map(|way| self.outages.since_us(way.0, way.1, now_us));
        let since_us = ways.into_iter().chain([frozen_at_us]).flatten().min();
        Duration::from_micros(now_us - since_us.unwrap_or(now_us))
    }

    /// The ranks that it exchanges heartbeats with: its neighbours, those of its host, and those
    /// that it has sent messages to.
    fn watched_ranks(&self, id: usize) -> Vec<usize> {
        let Process { epoch, ref neighbours, .. } = self.processes[id];
        let mut has_connection = vec![false; self.processes.len()];
        self.connections
            .range((id, 0)..(id + 1, 0))
            .for_each(|(&(_, to), _)| has_connection[to] = true);
        let is_watched = |&(rank, &other): &(usize, &usize)| {
            other != id
                && (has_connection[other]
                    || self.are_local_peers(id, other)
                    || neighbours.contains(&rank))
        };
        self.members(epoch).iter().enumerate().filter(is_watched).map(|it| it.0).collect()
    }

    fn send(&mut self, from: usize, to: usize, message: NetworkMessage) {
        if self.is_alive(to) {
            self.connections.entry((from, to)).or_default().push_back(message);
            let is_slow = self.is_hostile && self.rng.u8(..32) == 0;
            let delay = self.rng.u64(..if is_slow { 1_000_000 } else { self.longest_delay_us });
            let resumes_us = self.outages.resumes_us(from, to, self.event_queue.now());
            self.event_queue.add(resumes_us + delay, Event::Delivery(from, to));
        }
    }

    fn deliver(&mut self, from: usize, to: usize) {
        if self.processes[to].state != State::Running || self.is_blocked(from, to) {
            return;
        }
        let is_local_peer = self.are_local_peers(from, to);
        match self.connections.get_mut(&(from, to)).and_then(VecDeque::pop_front) {
            Some(NetworkMessage::Consensus(epoch, message)) => {
                let rank = self.rank_of(from, epoch).expect("only members write");
                let process = &mut self.processes[to];
                if let Some(consensus) = process.instances.get_mut(&epoch) {
                    process.was_contacted |= epoch == process.epoch;
                    consensus.handle_message(rank, message);
                    self.advance(to, epoch, Duration::ZERO);
                }
            }
            Some(NetworkMessage::Invitation(epoch))
                if self.processes[to].phase == Phase::Waiting =>
            {
                self.enter(to, epoch);
            }
            Some(NetworkMessage::End) if is_local_peer => {
                _ = self.processes[to].known_dead.insert(from)
            }
            _ => {}
        }
    }

    fn enter(&mut self, id: usize, epoch: usize) {
        let (rank, size) = (self.rank_of(id, epoch).unwrap(), self.members(epoch).len());
        let mut consensus = Consensus::new(rank, size, SILENCE_LIMIT);
        if let Some(quorum) = self.quorum {
            consensus = consensus.with_quorum(quorum);
        }
        let process = &mut self.processes[id];
        process.instances.insert(epoch, consensus);
        process.neighbours = Gossip::first_neighbours(rank, size);
        (process.epoch, process.phase) = (epoch, Phase::Working);
        (process.vote, process.was_contacted) = (Vote::default(), false);
        for (other, process) in self.processes.iter().enumerate() {
            let is_in = self.is_alive(other) && process.phase != Phase::Waiting;
            assert!(
                !is_in || self.history.is_one_an_ancestor(epoch, process.epoch),
                "disagreement: process {id} is in epoch {epoch}, and {other} in {}",
                process.epoch
            );
        }
    }

    fn tick(&mut self, id: usize) {
        let Process { state, phase, epoch, .. } = self.processes[id];
        if state != State::Ended {
            self.event_queue.add(self.event_queue.now() + TICK_US, Event::Tick(id));
        }
        match phase {
            _ if state != State::Running => {}
            Phase::Waiting | Phase::Excluded => {}
            Phase::InConsensus(_) => {
                self.detect_failures(id);
                self.advance(id, epoch, Duration::from_micros(TICK_US));
            }
            _ if self.has_verdict(id) => self.join(id, false),
            _ => self.work(id),
        }
    }

    fn seems_lost(&self, other: usize, id: usize) -> bool {
        let Process { state, phase, .. } = self.processes[other];
        let is_silent = match self.is_hostile {
            true => self.is_blocked(other, id),
            false => self.silence(id, other) >= SILENCE_LIMIT,
        };
        state != State::Running || phase == Phase::Waiting || is_silent
    }

    fn has_verdict(&mut self, id: usize) -> bool {
        let Process { epoch, was_contacted, .. } = self.processes[id];
        let members = self.members(epoch);
        // If a member has moved to a later epoch unannounced, a reset has lost its message, and a
        // reset causes a verdict too.
        let is_missed = |&it: &usize| self.seems_lost(it, id) || self.processes[it].epoch > epoch;
        match was_contacted || members.iter().any(is_missed) {
            true => self.rng.bool(),
            false => self.is_hostile && self.rng.usize(..100 * self.processes.len()) == 0,
        }
    }

    /// Proofs and suspicions come in no particular order.
    fn detect_failures(&mut self, id: usize) {
        let epoch = self.processes[id].epoch;
        for (rank, other) in self.members(epoch).to_vec().into_iter().enumerate() {
            let odds = if self.seems_lost(other, id) { 8 } else { 2000 };
            let is_suspected = self.is_hostile && self.rng.u32(..odds) == 0;
            let process = &mut self.processes[id];
            let consensus = process.instances.get_mut(&epoch).unwrap();
            if process.known_dead.contains(&other) {
                consensus.note_dead(rank);
            } else if is_suspected && other != id {
                consensus.suspect(rank);
            }
        }
        self.exchange_heartbeats(id);
    }

    fn exchange_heartbeats(&mut self, id: usize) {
        let epoch = self.processes[id].epoch;
        for rank in self.watched_ranks(id) {
            let other = self.members(epoch)[rank];
            let (silence, is_connected) = (self.silence(id, other), self.is_alive(other));
            let consensus = self.processes[id].instances.get_mut(&epoch).unwrap();
            if silence >= SILENCE_LIMIT {
                consensus.suspect(rank);
            }
            match is_connected {
                _ if !self.reports_heartbeats => {}
                true => consensus.note_silence(rank, silence),
                false => consensus.note_disconnected(rank),
            }
        }
    }

    /// One step of `agree`, or of `grow`.
    fn work(&mut self, id: usize) {
        let Process { phase, epoch, vote, .. } = self.processes[id];
        if phase == Phase::Working && self.should_grow(epoch, vote.number) {
            // The collectives inside `grow` may fail on some members.
            let knows_joiners = !self.is_hostile || self.rng.u8(..64) > 0;
            return self.join(id, knows_joiners);
        }
        let size = self.members(epoch).len();
        let number = vote.number + u64::from(phase == Phase::Working);
        let poll = self.history.epochs[epoch].polls.entry(number).or_default();
        let process = &mut self.processes[id];
        let outcome = match phase {
            Phase::Working => {
                let is_yes = self.rng.usize(..4 * size) > 0;
                poll.votes.insert(id, is_yes);
                (process.vote, process.phase) = (Vote { number, is_yes }, Phase::Voting);
                return;
            }
            Phase::Voting if poll.votes.len() < size => return,
            Phase::Voting if poll.votes.values().all(|&is_yes| is_yes) => true,
            Phase::Voting => {
                poll.in_barrier += 1;
                (process.vote.is_yes, process.phase) = (false, Phase::InBarrier);
                return;
            }
            _ if poll.in_barrier < size => return,
            _ => false,
        };
        (process.phase, process.steps) = (Phase::Working, process.steps + 1);
        self.note_outcome((epoch, number), (None, outcome));
    }

    fn note_outcome(&mut self, vote: (usize, u64), outcome: (Option<usize>, bool)) {
        let is_alive = |process: usize| self.processes[process].state != State::Ended;
        self.history.note_outcome(vote, outcome, is_alive);
    }

    /// The first member to end a vote settles whether joiners are waiting after it.
    fn should_grow(&mut self, epoch: usize, number: u64) -> bool {
        let is_taken = |id| self.history.epochs.iter().any(|epoch| epoch.members.contains(&id));
        let is_waiting = |&id: &usize| self.processes[id].phase == Phase::Waiting && !is_taken(id);
        let waiting = (0..self.processes.len()).filter(is_waiting).filter(|&id| self.is_alive(id));
        let waiting: Vec<_> = waiting.take(self.members(epoch).len()).collect();
        let epoch = &mut self.history.epochs[epoch];
        if number > 0 && !waiting.is_empty() && !epoch.polls.contains_key(&(number + 1)) {
            epoch.growth.get_or_insert((number, waiting));
        }
        epoch.growth.as_ref().is_some_and(|growth| growth.0 == number)
    }

    fn join(&mut self, id: usize, would_grow: bool) {
        let process = &mut self.processes[id];
        let Process { epoch, vote, phase, .. } = *process;
        process.phase = Phase::InConsensus((phase != Phase::Working).then_some(vote.number));
        process
            .instances
            .get_mut(&epoch)
            .unwrap()
            .join(MemberInput { vote, would_grow }, JOIN_TIMEOUT);
        self.detect_failures(id);
        self.advance(id, epoch, Duration::ZERO);
    }

    fn advance(&mut self, id: usize, epoch: usize, awake: Duration) {
        let process = &mut self.processes[id];
        let consensus = process.instances.get_mut(&epoch).unwrap();
        consensus.advance(awake);
        let (messages, decision) = (consensus.take_messages(), consensus.decision().cloned());
        let is_news = epoch == process.epoch && process.phase != Phase::Excluded;
        for (rank, message) in messages {
            self.send(id, self.members(epoch)[rank], NetworkMessage::Consensus(epoch, message));
        }
        if let Some(decision) = decision.filter(|_| is_news) {
            self.apply_decision(id, epoch, &decision);
        }
    }

    fn apply_decision(&mut self, id: usize, epoch: usize, decision: &Decision) {
        for &other in self.members(epoch).iter().filter(|&&other| self.is_alive(other)) {
            let theirs = self.processes[other].instances.get(&epoch).and_then(Consensus::decision);
            assert!(
                theirs.is_none_or(|theirs| theirs == decision),
                "disagreement after epoch {epoch}: {id} has {decision:?}, and {other} {theirs:?}"
            );
        }
        let rank = self.rank_of(id, epoch).and_then(|rank| decision.new_rank_of(rank));
        let (Some(_), Phase::InConsensus(open)) = (rank, self.processes[id].phase) else {
            assert!(rank.is_none(), "process {id} is to go on, but had not joined");
            self.processes[id].phase = Phase::Excluded;
            return;
        };
        if let Some(number) = open {
            let (outcome, members) = (decision.outcome(number), self.members(epoch));
            let votes = &self.history.epochs[epoch].polls[&number].votes;
            let said_yes = |&rank: &usize| votes.get(&members[rank]) == Some(&true);
            assert!(!outcome || decision.members.iter().all(said_yes), "a survivor's no was lost");
            self.note_outcome((epoch, number), (Some(id), outcome));
        }
        let next = self.history.after(epoch, decision);
        self.enter(id, next);
        if rank == Some(0) {
            for joiner in self.members(next).to_vec().split_off(decision.members.len()) {
                self.send(id, joiner, NetworkMessage::Invitation(next));
            }
        }
    }
}
