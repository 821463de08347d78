//! Which members have gone or fallen silent, and whether something of theirs may still come.

use std::time::Duration;

use allfold_proto::consensus::ConsensusMessage;
use allfold_proto::membership::{
    Departure, DepartureKind, Epoch, LeaveNotice, Update, Verdict, VerdictKind,
};

use super::evictions::Reading;
use super::multi_host::MultiHost;
use super::{GroupState, evictions};
use crate::net::is_own_link_down;
use crate::sync::Ordering;
use crate::transport::{ChannelId, Message, Notice, Track};

impl GroupState {
    /// Tells the members that this rank has left, after `finished` collectives.
    pub fn announce_leave(&self, finished: u64) {
        let Some(multi_host) = &self.multi_host else {
            return self.tell_all(Notice::Left);
        };
        let written = |rank| Some((rank, self.transfer_frames(rank)[0])).filter(|sent| sent.1 > 0);
        let leave_notice =
            LeaveNotice { finished, frames: self.others().filter_map(written).collect() };
        // A will is a proof of death, also to a rank that the decree has left out.
        let sequel = self.error_state.sequel.get();
        let leave_notice = sequel.is_none().then_some(leave_notice);
        self.publish(multi_host, Update::left(self.rank, self.context.me.cause(), leave_notice));
        if let Some(&Some(next)) = sequel {
            let word = Message::consensus(next, None, ConsensusMessage::last_word(None));
            let peers = self.peers.iter().filter_map(|peer| self.context.member(peer.id()));
            peers.for_each(|peer| peer.send(&word, None));
        }
    }

    /// `next` is the epoch that this rank is to go on in.
    pub fn note_decision(&self, next: Option<Epoch>) {
        let _ = self.error_state.sequel.set(next);
    }

    /// How many frames of sends and receives have gone to a rank on another host, and come from it.
    fn transfer_frames(&self, rank: usize) -> [u64; 2] {
        let channel = ChannelId::new(self.epoch, Track::Transfers as usize);
        self.peers[rank].far().map_or([0; 2], |far| far.wire.frames(channel))
    }

    pub fn note_left(&self, rank: usize, departure: Departure) {
        self.peers[rank].far().filter(|_| !departure.has_left()).inspect(|far| far.wire.probe());
        let _ = self.error_state.left[rank].set(departure);
        self.raise_alarm();
    }

    /// The endpoint has seen a member go, or fall silent.
    pub fn note_absent(&self, rank: usize) {
        match (&self.multi_host, self.peers[rank].departure.get()) {
            (None, _) => self.raise_alarm(),
            (Some(multi_host), Some(departure)) => {
                let mut departure = departure.clone();
                if matches!(departure.departure_kind, DepartureKind::Died)
                    && !self.may_bear_witness()
                {
                    departure.departure_kind = DepartureKind::Lost("has ended".to_owned());
                }
                multi_host
                    .gossip
                    .lock()
                    .post(self.rank, Update::Gone { rank, departure, leave_notice: None });
            }
            (Some(_), None) => {}
        }
    }

    /// Not once the dead may have gone on, since other hosts take its word for proof.
    fn may_bear_witness(&self) -> bool {
        self.error_state.sequel.get().is_none()
            && evictions::read(&self.context.me, self.root) == Reading::Clean
    }

    /// Makes waiting calls check whether they need a member that is absent.
    pub fn raise_alarm(&self) {
        self.error_state.is_alarmed.store(true, Ordering::Release);
        self.wake_own_op_queues();
    }

    #[inline]
    pub fn is_alarmed(&self) -> bool {
        self.error_state.is_alarmed.load(Ordering::Acquire)
    }

    /// Across hosts only the board counts, so that all ranks go by the same evidence.
    pub fn departure(&self, rank: usize) -> Option<&Departure> {
        let seen = || self.peers[rank].departure.get().filter(|_| self.multi_host.is_none());
        self.error_state.left[rank].get().or_else(seen)
    }

    pub fn is_absent(&self, rank: usize) -> bool {
        self.departure(rank).is_some() || self.is_silent(rank)
    }

    fn is_silent(&self, rank: usize) -> bool {
        // Its witnesses may have left since a verdict on it, and their reports with them.
        let is_condemned = |(multi_host, verdict): (&MultiHost, &Verdict)| {
            verdict.kind == VerdictKind::Unreachable
                && verdict.culprits.contains(&self.peers[rank].id())
                && !multi_host.gossip.lock().has_been_gone_for(rank, Duration::ZERO)
        };
        self.silence(rank) >= self.context.settings.heartbeat_timeout
            || self.multi_host.as_ref().zip(self.verdict()).is_some_and(is_condemned)
    }

    /// For a rank that a call waits for. A cut can take it together with all its witnesses, and then
    /// nobody reports it. So as some silence nears the limit, this rank takes its pulse itself. If it
    /// has none, this returns a rank to blame: one that is silent for the limit on every board.
    pub fn absent_along_with(&self, rank: usize) -> Option<usize> {
        let gossip = self.multi_host.as_ref()?.gossip.lock();
        if !gossip.is_limit_near() {
            return None;
        }
        let (peer, limit) = (&self.peers[rank], self.context.settings.heartbeat_timeout);
        let is_silent = match self.departure(rank) {
            // With no route to it, the dial has failed at once.
            Some(departure) => matches!(departure.departure_kind, DepartureKind::Lost(_)),
            None => {
                self.context.ask_for_line(peer);
                peer.silence() >= if peer.beats() == 0 { gossip.time_to_answer() } else { limit }
            }
        };
        gossip.silent_for(limit).first().copied().filter(|_| is_silent)
    }

    /// For a rank that a call has waited for without a break. The path to it can be cut while every
    /// heartbeat gets through, so a long wait that no silence explains makes it a neighbour.
    pub fn watch_if_overdue(&self, rank: usize, waited: Duration) {
        if waited >= self.context.settings.heartbeat_timeout
            && let (Some(multi_host), Some(_)) = (&self.multi_host, self.peers[rank].far())
        {
            let mut gossip = multi_host.gossip.lock();
            if gossip.silent_for(Duration::ZERO).is_empty() {
                gossip.watch(rank);
            }
        }
    }

    pub fn silence(&self, rank: usize) -> Duration {
        match &self.multi_host {
            Some(multi_host) => multi_host.gossip.lock().silence(rank),
            None => self.peers[rank].silence(),
        }
    }

    /// For an absent rank: whether all that it had sent has come. News from another host can
    /// overtake data.
    pub fn has_nothing_on_its_way(&self, rank: usize) -> bool {
        let (Some(multi_host), Some(far)) = (&self.multi_host, self.peers[rank].far()) else {
            return true;
        };
        self.departure(rank).is_none()
            || far.wire.is_dry()
            || multi_host
                .gossip
                .lock()
                .has_been_gone_for(rank, self.context.settings.heartbeat_timeout)
    }

    /// The same for its sends and receives, which one that has left has counted.
    pub fn has_no_transfer_on_its_way(&self, rank: usize) -> bool {
        let written = self.multi_host.as_ref().and_then(|multi_host| {
            let gossip = multi_host.gossip.lock();
            let frames =
                gossip.leave_notice(rank)?.frames.iter().find(|frames| frames.0 == self.rank);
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

    /// The verdict on this host's ranks, if its own link explains why `rank` cannot be reached.
    fn verdict_on_own_link(&self, rank: usize) -> Option<Verdict> {
        let peer = &self.peers[rank];
        let is_lost =
            |departure: &Departure| matches!(departure.departure_kind, DepartureKind::Lost(_));
        let is_unexplained = peer.far().is_some() && self.departure(rank).is_none_or(is_lost);
        peer.info.contact.as_ref().filter(|contact| is_unexplained && is_own_link_down(contact))?;
        let what = "is cut off: the network link of its host is down";
        let verdict = |&local_peer: &usize| {
            Verdict::on_rank(
                VerdictKind::Unreachable,
                &self.peers[local_peer].info,
                local_peer,
                what,
            )
        };
        let verdicts = self.map.local_peers_of(self.rank).iter().map(verdict).collect();
        Some(Verdict::joining(VerdictKind::Unreachable, verdicts))
    }

    /// For a rank that has gone, or is silent.
    pub fn verdict_on(&self, rank: usize) -> Verdict {
        if let Some(verdict) = self.verdict_on_own_link(rank) {
            return verdict;
        }
        let info = &self.peers[rank].info;
        let silence = || self.silence(rank).min(self.context.settings.heartbeat_timeout);
        let agreed = self.multi_host.as_ref().map(|multi_host| {
            multi_host.gossip.lock().verdict_on(rank, |rank| self.peers[rank].info.clone())
        });
        // A report of silence may have been taken back just now.
        agreed.filter(|verdict| !verdict.culprits.is_empty()).unwrap_or_else(|| {
            match self.departure(rank) {
                Some(departure) => departure.verdict(info, rank),
                None => Verdict::silent(info, rank, silence()),
            }
        })
    }
}
