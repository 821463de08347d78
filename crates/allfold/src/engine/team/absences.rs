//! Which members have gone or fallen silent, and whether something of theirs may still come.

use std::time::Duration;

use super::Team;
use crate::engine::spread::Spread;
use crate::error::ErrorKind;
use crate::link::{ChannelId, Notice, Track};
use crate::member::{Departure, Fact, Farewell, Verdict, Will};
use crate::sync::Ordering;

impl Team {
    /// Tells the members that this rank has left, after `finished` collectives.
    pub fn say_farewell(&self, finished: u64) {
        let Some(spread) = &self.spread else {
            return self.tell_all(Notice::Left);
        };
        let written = |rank| Some((rank, self.transfer_frames(rank)[0])).filter(|sent| sent.1 > 0);
        let will = Some(Will { finished, frames: self.others().filter_map(written).collect() });
        let departure = Departure { farewell: Farewell::Left, cause: None };
        self.publish(spread, Fact::Gone { rank: self.rank, departure, will });
    }

    /// How many frames of sends and receives have gone to a rank on another host, and come from it.
    fn transfer_frames(&self, rank: usize) -> [u64; 2] {
        let channel = ChannelId::new(self.epoch, Track::Transfers as usize);
        self.peers[rank].far().map_or([0; 2], |far| far.wire.frames(channel))
    }

    pub fn note_left(&self, rank: usize, departure: Departure) {
        self.peers[rank].far().filter(|_| !departure.has_left()).inspect(|far| far.wire.probe());
        let _ = self.fate.left[rank].set(departure);
        self.raise_alarm();
    }

    /// The endpoint has seen a member go, or fall silent.
    pub fn note_absent(&self, rank: usize) {
        match (&self.spread, self.peers[rank].departure.get()) {
            (None, _) => self.raise_alarm(),
            (Some(spread), Some(departure)) => {
                let gone = Fact::Gone { rank, departure: departure.clone(), will: None };
                spread.board.lock().post(self.rank, gone);
            }
            (Some(_), None) => {}
        }
    }

    /// Makes waiting calls check whether they need a member that is absent.
    pub fn raise_alarm(&self) {
        self.fate.is_alarmed.store(true, Ordering::Release);
        self.wake_own_lanes();
    }

    #[inline]
    pub fn is_alarmed(&self) -> bool {
        self.fate.is_alarmed.load(Ordering::Acquire)
    }

    /// Across hosts only the board counts, so that all ranks go by the same evidence.
    pub fn departure(&self, rank: usize) -> Option<&Departure> {
        let seen = || self.peers[rank].departure.get().filter(|_| self.spread.is_none());
        self.fate.left[rank].get().or_else(seen)
    }

    pub fn is_absent(&self, rank: usize) -> bool {
        self.departure(rank).is_some() || self.is_silent(rank)
    }

    fn is_silent(&self, rank: usize) -> bool {
        // Its witnesses may have left since a verdict on it, and their reports with them.
        let is_condemned = |(spread, verdict): (&Spread, &Verdict)| {
            verdict.kind == ErrorKind::Unreachable
                && verdict.culprits.contains(&self.peers[rank].id())
                && !spread.board.lock().has_been_gone_for(rank, Duration::ZERO)
        };
        self.silence(rank) >= self.home.settings.heartbeat_timeout
            || self.spread.as_ref().zip(self.verdict()).is_some_and(is_condemned)
    }

    pub fn silence(&self, rank: usize) -> Duration {
        match &self.spread {
            Some(spread) => spread.board.lock().silence(rank),
            None => self.peers[rank].silence(),
        }
    }

    /// For an absent rank: whether all that it had sent has come. News from another host can
    /// overtake data.
    pub fn has_nothing_on_its_way(&self, rank: usize) -> bool {
        let (Some(spread), Some(far)) = (&self.spread, self.peers[rank].far()) else {
            return true;
        };
        self.departure(rank).is_none()
            || far.wire.is_dry()
            || spread.board.lock().has_been_gone_for(rank, self.home.settings.heartbeat_timeout)
    }

    /// The same for its sends and receives, which one that has left has counted.
    pub fn has_no_transfer_on_its_way(&self, rank: usize) -> bool {
        let written = self.spread.as_ref().and_then(|spread| {
            let board = spread.board.lock();
            let frames = board.will(rank)?.frames.iter().find(|frames| frames.0 == self.rank);
            Some(frames.map_or(0, |frames| frames.1))
        });
        written.is_some_and(|written| self.transfer_frames(rank)[1] >= written)
            || self.has_nothing_on_its_way(rank)
    }

    /// Declares that a call cannot do without an absent rank.
    #[cold]
    pub fn declare_absent(&self, rank: usize) {
        self.declare(self.verdict_on(rank));
    }

    /// For a rank that has gone, or is silent.
    pub fn verdict_on(&self, rank: usize) -> Verdict {
        let card = &self.peers[rank].card;
        let silence = || self.silence(rank).min(self.home.settings.heartbeat_timeout);
        let agreed = self.spread.as_ref().map(|spread| {
            spread.board.lock().verdict_on(rank, |rank| self.peers[rank].card.clone())
        });
        // A report of silence may have been taken back just now.
        agreed.filter(|verdict| !verdict.culprits.is_empty()).unwrap_or_else(|| {
            match self.departure(rank) {
                Some(departure) => departure.verdict(card, rank),
                None => Verdict::silent(card, rank, silence()),
            }
        })
    }
}
