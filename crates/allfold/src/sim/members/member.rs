//! One rank's watch thread: its board, and its heartbeats.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::error::ErrorKind;
use crate::member::{Board, Card, Departure, Fact, Farewell, MemberId};
use crate::plan::hosts::HostMap;

pub(super) const TICK: Duration = Duration::from_millis(50);

pub(super) enum Message {
    News(Vec<Fact>),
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
    pub kind: ErrorKind,
    pub culprits: Vec<usize>,
}

pub(super) struct Member {
    rank: usize,
    pub board: Board,
    timing: Timing,
    ticks: u32,
    /// For each neighbour, the tick of its last heartbeat, or else of becoming a neighbour.
    heard: BTreeMap<usize, u32>,
    pub most_neighbours: usize,
}

impl Member {
    /// `ticks` sets the phase of its heartbeats.
    pub fn new(rank: usize, map: &HostMap, timing: Timing, ticks: u32) -> Self {
        let has_mates = (0..map.size()).map(|rank| map.mates_of(rank).len() > 1).collect();
        let board =
            Board::new(rank, has_mates, timing.silence_limit).with_mates(map.mates_of(rank));
        let heard = board.neighbours().iter().map(|&peer| (peer, ticks)).collect();
        Self { rank, board, timing, ticks, heard, most_neighbours: 0 }
    }

    /// Returns whether there is anything new to tell.
    pub fn handle(&mut self, from: usize, message: Message) -> bool {
        match message {
            Message::News(facts) => {
                facts.into_iter().fold(false, |is_news, fact| is_news | self.board.post(from, fact))
            }
            Message::HangUp => self.witness(from, Farewell::hung_up()),
        }
    }

    pub fn witness(&mut self, rank: usize, farewell: Farewell) -> bool {
        let departure = Departure { farewell, cause: None };
        self.board.post(self.rank, Fact::Gone { rank, departure, will: None })
    }

    pub fn tick(&mut self, answers: impl Fn(usize) -> bool) {
        self.ticks += 1;
        let Self { board, heard, ticks, .. } = self;
        if ticks.is_multiple_of(self.timing.ticks_per_beat) {
            heard.iter_mut().filter(|(peer, _)| answers(**peer)).for_each(|it| *it.1 = *ticks);
        }
        board.tick(TICK, |peer| TICK * (*ticks - heard.get(&peer).unwrap_or(ticks)));
        if !heard.keys().eq(board.neighbours()) {
            let since = |&peer| (peer, *heard.get(&peer).unwrap_or(ticks));
            *heard = board.neighbours().iter().map(since).collect();
        }
        self.most_neighbours = self.most_neighbours.max(heard.len());
    }

    /// Whom a call would blame by now, if it needed every rank that has not left in good order.
    pub fn blame(&self, is_needed: impl Fn(usize) -> bool) -> Option<Blame> {
        let gone = self.board.departures().filter(|it| !it.1.has_left()).map(|it| it.0);
        let silent = self.board.silent_for(self.timing.silence_limit);
        let suspects: Vec<_> = gone.filter(|&rank| is_needed(rank)).chain(silent).collect();
        // Different ranks wait for different ones.
        let suspect = suspects[self.rank.checked_rem(suspects.len())?];
        let card_of = |rank| Card {
            id: MemberId(rank as u64),
            host: String::new(),
            pid: 0,
            ..Card::default()
        };
        let verdict = self.board.verdict_on(suspect, card_of);
        let culprits = verdict.culprits.iter().map(|id| id.0 as usize).collect();
        Some(Blame { kind: verdict.kind, culprits })
    }
}
