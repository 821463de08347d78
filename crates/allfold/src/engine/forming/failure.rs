//! Telling the other members why this rank could not form a group, before it goes. They would
//! otherwise wait for it, or blame whichever rank they first found gone.

use std::time::Duration;

use rustix::io::Errno;

use super::form::Charter;
use crate::engine::endpoint::Endpoint;
use crate::error::Error;
use crate::link::{FirstMessage, Message, Notice, Outbox};
use crate::member::{Board, Card};
use crate::stream::Limit;
use crate::sys::socket::Socket;

/// The longest that each step here may hold the error back.
const PATIENCE: Duration = Duration::from_secs(1);

/// Returns once `is_done`, or once the patience has run out.
fn wait_until(mut is_done: impl FnMut() -> bool) {
    let mut limit = Limit::after(PATIENCE);
    while !is_done() && limit.look().is_ok() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Endpoint {
    /// For a rank that has sent no offer. A group that a council has decided on needs none of this.
    pub(super) fn announce_failure(&self, charter: &Charter<'_>, error: &Error) {
        if charter.session.is_some() {
            return;
        }
        let (home, verdict) = (&self.0.hub.home, self.blame(charter, error));
        let failed = Notice::Failed { from_seq: 1, verdict: verdict.clone() };
        let message = Message::Notice(charter.epoch, failed);
        let mut unconnected = Vec::new();
        for card in charter.cards.iter().filter(|it| !home.is_far(it) && it.id != home.me.id()) {
            match home.member(card.id) {
                Some(peer) => peer.send(&message, None),
                None => unconnected.push(card),
            }
        }
        if charter.parent.is_none() {
            self.tell_unconnected(
                &unconnected,
                &FirstMessage::FormingFailed(charter.epoch, verdict),
            );
        }
        for card in self.remote_neighbours(charter) {
            let peer = home.far_member(card);
            home.ask_for_line(&peer);
            peer.send(&message, None);
        }
    }

    /// The message waits in each member's queue of connections, also once this process has ended.
    fn tell_unconnected(&self, cards: &[&Card], message: &FirstMessage) {
        let bytes = postcard::to_stdvec(message).unwrap_or_default();
        let mut cards = cards.to_vec();
        wait_until(|| {
            cards.retain(|card| match Socket::connect(&card.address()) {
                Ok(socket) => matches!(socket.send(&bytes, &[]), Ok(false)),
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
                    self.0.hub.spare_fd.release();
                    true
                }
                Err(cause) => cause.kind() == std::io::ErrorKind::WouldBlock,
            });
            cards.is_empty()
        });
    }

    /// Waits for the lines that are to carry the news to other hosts.
    pub(super) fn await_lines(&self, charter: &Charter<'_>, error: &Error) {
        let (home, culprits) = (&self.0.hub.home, charter.culprits(error));
        let is_connecting = |card: &Card| {
            let peer = home.member(card.id).filter(|_| !culprits.contains(&card.id));
            peer.is_some_and(|peer| matches!(*peer.outbox.lock(), Outbox::Connecting(_)))
        };
        if charter.session.is_none() {
            wait_until(|| !self.remote_neighbours(charter).any(is_connecting));
        }
    }

    /// Waits until the watch thread has read all that was sent to this endpoint's Unix sockets.
    pub(super) fn catch_up_on_news(&self) {
        let hub = &self.0.hub;
        let polls = || hub.directory.lock().forming.polls;
        // The next may have looked already. The one after it has been handled when a third ends.
        let enough = polls() + 3;
        wait_until(|| {
            hub.home.watch_bell.ring();
            polls() >= enough
        });
    }

    fn remote_neighbours<'a>(&'a self, charter: &Charter<'a>) -> impl Iterator<Item = &'a Card> {
        let (cards, ranks) =
            (charter.cards, Board::first_neighbours(charter.rank, charter.cards.len()));
        ranks.into_iter().map(move |rank| &cards[rank]).filter(|card| self.0.hub.home.is_far(card))
    }
}
