//! Spreads news of failures through a group that spans hosts, and derives verdicts from it.
//!
//! A rank passes every new [`Update`] to all its neighbours. So ranks that can reach each other end
//! up with the same updates, and blame the same ranks.
//!
//! Every rank answers a status query, so that would send each rank O(N log N) answers. While no rank
//! is gone or silent, an answer therefore follows a spanning tree, and reaches each rank once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::heartbeat::NOTABLE_SILENCE;
use super::identity::PeerInfo;
use super::overlay::{Presence, is_child, neighbours};
use super::update::{CallStatus, LeaveNotice, Topic, Update};
use super::verdict::{Departure, DepartureKind, Verdict, VerdictKind};

/// After a connection closes, how long to wait for an update that says whether the process died or
/// left. The first time is for a rank that is alone on its host, where no local peer can observe
/// its death.
const SETTLING: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(400)];

/// Silences that began within this of each other have one cause, given a heartbeat at least every
/// 250 ms. A rank that is watched only since its neighbour fell silent is `NOTABLE_SILENCE` behind.
const SAME_ONSET: Duration = Duration::from_millis(500);

/// The first heartbeat on a new connection takes one tick each to dial, to send and to count.
const FIRST_HEARTBEAT: Duration = Duration::from_millis(150);

struct Entry {
    update: Update,
    /// The rank that it came from, which need not be told.
    source: usize,
    stamp: u64,
    /// Whether it takes back an answer that the rank has not entered a call. That goes to all
    /// neighbours, since a rank that missed it would blame the wrong one.
    is_correction: bool,
    /// `None` until the next tick, so that no update seems older than it is.
    heard_at: Option<Duration>,
}

/// One rank's updates, and which of them it has sent to each neighbour.
pub struct Gossip {
    rank: usize,
    /// For each rank, whether another is on its host.
    has_local_peers: Vec<bool>,
    silence_limit: Duration,
    /// How long this rank has been awake.
    now: Duration,
    updates: BTreeMap<Topic, Entry>,
    /// The topics, in the order in which they last changed.
    log: BTreeMap<u64, Topic>,
    stamp: u64,
    /// The last stamp whose update has its `heard_at`.
    dated: u64,
    neighbours: Vec<usize>,
    /// The ranks before and after this one on its host.
    next_local_peers: Vec<usize>,
    /// Ranks that take this one for their neighbour, or that it was told to [`watch`](Self::watch).
    extra_neighbours: BTreeSet<usize>,
    /// The last stamp that each neighbour has been told.
    told: BTreeMap<usize, Told>,
}

#[derive(Default)]
struct Told {
    /// But for the answers whose trees do not lead to this neighbour.
    stamp: u64,
    /// With those.
    flooded: u64,
}

impl Gossip {
    pub fn new(rank: usize, has_local_peers: Vec<bool>, silence_limit: Duration) -> Self {
        Self {
            rank,
            neighbours: Self::first_neighbours(rank, has_local_peers.len()),
            has_local_peers,
            silence_limit,
            now: Duration::ZERO,
            updates: BTreeMap::new(),
            log: BTreeMap::new(),
            stamp: 0,
            dated: 0,
            next_local_peers: Vec::new(),
            extra_neighbours: BTreeSet::new(),
            told: BTreeMap::new(),
        }
    }

    /// Takes the ranks of this host, in order. Two of them become neighbours at the first tick, so
    /// that the ranks of a host that is cut off still agree, however far apart their numbers are.
    pub fn with_local_peers(mut self, local_peers: &[usize]) -> Self {
        let local_rank = local_peers.partition_point(|&local_peer| local_peer < self.rank);
        let mut others = local_peers[local_rank..]
            .iter()
            .chain(&local_peers[..local_rank])
            .filter(|&&local_peer| local_peer != self.rank);
        self.next_local_peers = others.clone().take(1).chain(others.next_back()).copied().collect();
        self
    }

    pub fn first_neighbours(rank: usize, size: usize) -> Vec<usize> {
        neighbours(rank, size, |_| Presence::Here)
    }

    /// The ranks to exchange heartbeats and updates with.
    pub fn neighbours(&self) -> &[usize] {
        &self.neighbours
    }

    /// Makes another rank a neighbour for good, from the next tick on.
    pub fn watch(&mut self, rank: usize) {
        self.extra_neighbours.insert(rank);
    }

    /// Records an update from `source`, which may be this rank. Returns whether it is new.
    pub fn post(&mut self, source: usize, update: Update) -> bool {
        if source != self.rank && !self.neighbours.contains(&source) {
            self.extra_neighbours.insert(source);
        }
        let (topic, known) = (update.topic(), self.updates.get(&update.topic()));
        if !update.fits(self.has_local_peers.len())
            || known.is_some_and(|known| known.update.version() >= update.version())
        {
            return false;
        }
        let is_correction = known.is_some_and(|known| match (&known.update, &update) {
            (
                Update::CallStatus { call_status: old, .. },
                Update::CallStatus { call_status, .. },
            ) => {
                old.asked == call_status.asked
                    && (old.entered < call_status.entered || old.reached < call_status.reached)
            }
            _ => false,
        });
        self.stamp += 1;
        let entry = Entry { update, source, stamp: self.stamp, is_correction, heard_at: None };
        if let Some(old) = self.updates.insert(topic, entry) {
            self.log.remove(&old.stamp);
        }
        self.log.insert(self.stamp, topic);
        true
    }

    /// The updates that have not been sent to this neighbour yet. From now on they count as sent.
    pub fn news_for(&mut self, neighbour: usize) -> impl Iterator<Item = &Update> {
        let (rank, size) = (self.rank, self.has_local_peers.len());
        // A rank that is in trouble, or has moved on to another epoch, may not pass answers on.
        let floods = self.failure().is_some()
            || self.gone().next().is_some()
            || self.reports().next().is_some();
        let told = self.told.entry(neighbour).or_default();
        let stamp = std::mem::replace(&mut told.stamp, self.stamp);
        let flooded = if floods { std::mem::replace(&mut told.flooded, self.stamp) } else { stamp };
        let is_off_tree = move |entry: &&Entry| match entry.update {
            Update::CallStatus { rank: root, .. } => {
                !entry.is_correction && !is_child(root, rank, neighbour, size)
            }
            _ => false,
        };
        let logged = |stamps| self.log.range(stamps).map(|(_, topic)| &self.updates[topic]);
        let new = logged(stamp + 1..u64::MAX).filter(move |it| floods || !is_off_tree(it));
        let entries = new.chain(logged(flooded + 1..stamp + 1).filter(is_off_tree));
        entries.filter(move |entry| entry.source != neighbour).map(|entry| &entry.update)
    }

    /// Moves the clock on. `silence_of` says how long a neighbour's heartbeat has been silent.
    pub fn tick(&mut self, awake: Duration, silence_of: impl Fn(usize) -> Duration) {
        self.now += awake;
        self.lengthen_silences(awake);
        let (observer, notable) = (self.rank, NOTABLE_SILENCE.min(self.silence_limit / 2));
        for rank in std::mem::take(&mut self.neighbours) {
            let silence = Some(silence_of(rank)).filter(|&it| it >= notable).unwrap_or_default();
            // Reports have odd versions, and retractions even ones.
            let version = self.update(Topic::Silent(rank, observer)).map_or(0, Update::version);
            if silence.is_zero() == (version % 2 == 1) {
                let version = version.saturating_add(1);
                self.post(observer, Update::Silent { rank, observer, version, silence });
            }
        }
        for (_, topic) in self.log.range(self.dated + 1..) {
            self.updates.entry(*topic).and_modify(|entry| entry.heard_at = Some(self.now));
        }
        self.dated = self.stamp;
        self.neighbours = self.choose_neighbours();
    }

    /// Adds the elapsed time to the stored reports of silence, since some are passed on much later.
    fn lengthen_silences(&mut self, awake: Duration) {
        let reports = Topic::Silent(0, 0)..=Topic::Silent(usize::MAX, usize::MAX);
        for (_, entry) in self.updates.range_mut(reports).filter(|it| it.1.heard_at.is_some()) {
            if let Update::Silent { silence, .. } = &mut entry.update
                && !silence.is_zero()
            {
                *silence = silence.saturating_add(awake);
            }
        }
    }

    fn choose_neighbours(&self) -> Vec<usize> {
        let presence = |rank| match self.is_gone(rank) {
            true => Presence::Gone,
            false if self.silence(rank) >= NOTABLE_SILENCE => Presence::Silent,
            false => Presence::Here,
        };
        let mut ranks = neighbours(self.rank, self.has_local_peers.len(), presence);
        // This rank keeps watching the ranks that it has reported, so that it can retract its
        // reports.
        let reported = self.reports().filter(|report| report.1 == self.rank).map(|report| report.0);
        let others =
            self.extra_neighbours.iter().chain(&self.next_local_peers).copied().chain(reported);
        ranks.extend(others.filter(|&rank| !self.is_gone(rank)));
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.updates.contains_key(&Topic::Gone(rank))
    }

    fn age(&self, entry: &Entry) -> Duration {
        self.now - entry.heard_at.unwrap_or(self.now)
    }

    fn update(&self, topic: Topic) -> Option<&Update> {
        self.updates.get(&topic).map(|entry| &entry.update)
    }

    /// The group's verdict, and the first collective that it fails.
    pub fn failure(&self) -> Option<(u64, &Verdict)> {
        match self.update(Topic::Failed)? {
            Update::Failed { from_seq, verdict } => Some((*from_seq, verdict)),
            _ => None,
        }
    }

    /// The ranks that have gone, once it is settled how.
    pub fn departures(&self) -> impl Iterator<Item = (usize, &Departure)> {
        self.gone().filter_map(|(rank, departure, age)| {
            let is_lost = matches!(departure.kind, DepartureKind::Lost(_));
            let is_settled = !is_lost || age >= SETTLING[usize::from(self.has_local_peers[rank])];
            is_settled.then_some((rank, departure))
        })
    }

    fn gone(&self) -> impl Iterator<Item = (usize, &Departure, Duration)> {
        let entries = self.updates.range(Topic::Gone(0)..=Topic::Gone(usize::MAX));
        entries.filter_map(|(_, entry)| match &entry.update {
            Update::Gone { rank, departure, .. } => Some((*rank, departure, self.age(entry))),
            _ => None,
        })
    }

    pub fn leave_notice(&self, rank: usize) -> Option<&LeaveNotice> {
        match self.update(Topic::Gone(rank))? {
            Update::Gone { leave_notice, .. } => leave_notice.as_ref(),
            _ => None,
        }
    }

    /// Whether the rank has sent a leave notice, or a rank on its host has seen it die.
    pub fn is_proven_dead(&self, rank: usize) -> bool {
        matches!(
            self.update(Topic::Gone(rank)),
            Some(Update::Gone { leave_notice: Some(_), .. })
                | Some(Update::Gone { departure: Departure { kind: DepartureKind::Died, .. }, .. })
        )
    }

    /// Whether the rank went at least this long ago.
    pub fn has_been_gone_for(&self, rank: usize, least: Duration) -> bool {
        self.updates.get(&Topic::Gone(rank)).is_some_and(|entry| self.age(entry) >= least)
    }

    /// The silent rank, the observer and the silence by now, for each report that still stands.
    fn reports_on(
        &self,
        first: usize,
        last: usize,
    ) -> impl Iterator<Item = (usize, usize, Duration)> {
        let entries = self.updates.range(Topic::Silent(first, 0)..=Topic::Silent(last, usize::MAX));
        entries.filter_map(|(_, entry)| match entry.update {
            // Once either has gone, the report could never be taken back.
            Update::Silent { rank, observer, silence, .. }
                if !silence.is_zero() && !self.is_gone(rank) && !self.is_gone(observer) =>
            {
                Some((rank, observer, silence))
            }
            _ => None,
        })
    }

    fn reports(&self) -> impl Iterator<Item = (usize, usize, Duration)> {
        self.reports_on(0, usize::MAX)
    }

    /// The longest that any observer has not heard from the rank, if that is notable.
    pub fn silence(&self, rank: usize) -> Duration {
        self.reports_on(rank, rank).map(|report| report.2).max().unwrap_or_default()
    }

    /// The ranks that have been silent for at least this long.
    pub fn silent_for(&self, least: Duration) -> Vec<usize> {
        let reports = self.reports().filter(|report| report.2 >= least);
        let mut ranks: Vec<_> = reports.map(|report| report.0).collect();
        ranks.dedup();
        ranks
    }

    /// How long a rank that nobody here watches has to answer, to show that it is not cut off too.
    /// It is short, so that this rank's silence is not counted as part of an earlier one (see
    /// `SAME_ONSET`).
    pub fn time_to_answer(&self) -> Duration {
        (self.silence_limit / 4).clamp(FIRST_HEARTBEAT, NOTABLE_SILENCE)
    }

    /// Whether some silence is within [that time](Self::time_to_answer) of the limit, or past it.
    pub fn is_limit_near(&self) -> bool {
        let near = self.silence_limit.saturating_sub(self.time_to_answer());
        self.reports().any(|report| report.2 >= near)
    }

    /// The verdict on a call that cannot do without `rank`, which has gone or is silent. The ranks
    /// of a host are lost together, so it names all that went the same way.
    pub fn verdict_on(&self, rank: usize, info_of: impl Fn(usize) -> PeerInfo) -> Verdict {
        let is_lost =
            |it: &Departure| matches!(it.kind, DepartureKind::Lost(_)) && it.cause.is_none();
        let verdicts: Vec<_> = match self.gone().find(|gone| gone.0 == rank) {
            Some((_, departure, _)) if !is_lost(departure) => {
                return departure.verdict(&info_of(rank), rank);
            }
            Some(_) => {
                let lost = self.gone().filter(|gone| is_lost(gone.1));
                lost.map(|(rank, departure, _)| departure.verdict(&info_of(rank), rank)).collect()
            }
            None => {
                let silence = self.silence(rank);
                let ranks = self.silent_for(silence.saturating_sub(SAME_ONSET)).into_iter();
                let silence = silence.min(self.silence_limit);
                ranks.map(|rank| Verdict::silent(&info_of(rank), rank, silence)).collect()
            }
        };
        Verdict::joining(VerdictKind::Unreachable, verdicts)
    }

    /// The latest collective that any rank has asked about.
    pub fn asked(&self) -> Option<u64> {
        self.update(Topic::Ask).map(Update::version)
    }

    /// Posts this rank's answer to the status query, if it has changed.
    pub fn answer(&mut self, call_status: CallStatus) {
        let rank = self.rank;
        if self.call_status(rank) != Some(&call_status) {
            let version = self.update(Topic::CallStatus(rank)).map_or(0, Update::version);
            self.post(
                rank,
                Update::CallStatus { rank, version: version.saturating_add(1), call_status },
            );
        }
    }

    /// A rank's answer to the latest status query.
    pub fn call_status(&self, rank: usize) -> Option<&CallStatus> {
        match self.update(Topic::CallStatus(rank))? {
            Update::CallStatus { call_status, .. } if Some(call_status.asked) == self.asked() => {
                Some(call_status)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_reaches_each_rank_once() {
        for size in [2, 3, 16, 37, 128] {
            let new = |rank| Gossip::new(rank, vec![false; size], Duration::MAX);
            let mut ranks: Vec<_> = (0..size).map(new).collect();
            ranks.iter_mut().for_each(|gossip| gossip.answer(CallStatus::default()));
            let mut sent = 0;
            for from in (0..size).cycle().take(size * 8) {
                for to in Gossip::first_neighbours(from, size) {
                    for update in ranks[from].news_for(to).cloned().collect::<Vec<_>>() {
                        assert!(ranks[to].post(from, update));
                        sent += 1;
                    }
                }
            }
            assert_eq!(sent, size * (size - 1));
        }
    }
}
