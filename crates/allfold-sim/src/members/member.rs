//! A model of one rank's watch thread, which gossips and exchanges heartbeats.

use std::collections::BTreeMap;
use std::time::Duration;

use allfold_proto::membership::{
    Departure, DepartureKind, Gossip, MemberId, PeerInfo, Update, VerdictKind,
};
use allfold_proto::program::HostMap;

pub(super) const TICK: Duration = Duration::from_millis(50);

pub(super) enum GossipMessage {
    News(Vec<Update>),
    /// The sender's process has ended.
    HangUp,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub silence_limit: Duration,
    pub ticks_per_beat: u32,
    /// The longest that a message takes, and that a rank takes to pass news on.
    pub delay: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Blame {
    pub kind: VerdictKind,
    pub culprits: Vec<usize>,
}

pub(super) struct Member {
    rank: usize,
    pub gossip: Gossip,
    timing: Timing,
    ticks: u32,
    /// For each neighbour, the tick of its last heartbeat, or else of becoming a neighbour.
    heard: BTreeMap<usize, u32>,
    pub most_neighbours: usize,
}

impl Member {
    /// `ticks` sets the phase of its heartbeats.
    pub fn new(rank: usize, map: &HostMap, timing: Timing, ticks: u32) -> Self {
        let has_local_peers =
            (0..map.size()).map(|rank| map.local_peers_of(rank).len() > 1).collect();
        let gossip = Gossip::new(rank, has_local_peers, timing.silence_limit)
            .with_local_peers(map.local_peers_of(rank));
        let heard = gossip.neighbours().iter().map(|&peer| (peer, ticks)).collect();
        Self { rank, gossip, timing, ticks, heard, most_neighbours: 0 }
    }

    /// Returns whether there is anything new to tell.
    pub fn handle(&mut self, from: usize, message: GossipMessage) -> bool {
        match message {
            GossipMessage::News(updates) => updates
                .into_iter()
                .fold(false, |is_news, update| is_news | self.gossip.post(from, update)),
            GossipMessage::HangUp => self.note_departure(from, DepartureKind::hung_up()),
        }
    }

    pub fn note_departure(&mut self, rank: usize, departure_kind: DepartureKind) -> bool {
        let departure = Departure { kind: departure_kind, cause: None };
        self.gossip.post(self.rank, Update::Gone { rank, departure, leave_notice: None })
    }

    pub fn tick(&mut self, answers: impl Fn(usize) -> bool) {
        self.ticks += 1;
        let Self { gossip, heard, ticks, .. } = self;
        if ticks.is_multiple_of(self.timing.ticks_per_beat) {
            heard.iter_mut().filter(|(peer, _)| answers(**peer)).for_each(|it| *it.1 = *ticks);
        }
        gossip.tick(TICK, |peer| TICK * (*ticks - heard.get(&peer).unwrap_or(ticks)));
        if !heard.keys().eq(gossip.neighbours()) {
            let since = |&peer| (peer, *heard.get(&peer).unwrap_or(ticks));
            *heard = gossip.neighbours().iter().map(since).collect();
        }
        self.most_neighbours = self.most_neighbours.max(heard.len());
    }

    /// Whom a call would blame by now, if it needed every rank that has not left in good order.
    pub fn blame(&self, is_needed: impl Fn(usize) -> bool) -> Option<Blame> {
        let gone = self.gossip.departures().filter(|it| !it.1.has_left()).map(|it| it.0);
        let silent = self.gossip.silent_for(self.timing.silence_limit);
        let suspects: Vec<_> = gone.filter(|&rank| is_needed(rank)).chain(silent).collect();
        // Different ranks wait for different ones.
        let suspect = suspects[self.rank.checked_rem(suspects.len())?];
        let info_of = |rank| PeerInfo {
            id: MemberId(rank as u64),
            host: String::new(),
            pid: 0,
            ..PeerInfo::default()
        };
        let verdict = self.gossip.verdict_on(suspect, info_of);
        let culprits = verdict.culprits.iter().map(|id| id.0 as usize).collect();
        Some(Blame { kind: verdict.kind, culprits })
    }
}
