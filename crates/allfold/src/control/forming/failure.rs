//! Telling the other members why this rank could not form a group, before it goes. They would
//! otherwise wait for it, or blame whichever rank they first found gone.

use std::time::Duration;

use allfold_proto::membership::{Gossip, PeerInfo};
use rustix::io::Errno;

use super::form::GroupConfig;
use crate::control::endpoint::Endpoint;
use crate::error::Error;
use crate::stream::Limit;
use crate::sys::socket::Socket;
use crate::transport::{FirstMessage, Message, Notice, Outbox};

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
    pub(crate) fn announce_failure(&self, config: &GroupConfig<'_>, error: &Error) {
        if config.session.is_some() {
            return;
        }
        let (context, verdict) = (&self.0.registry.context, self.blame(config, error));
        let failed = Notice::Failed { from_seq: 1, verdict: verdict.clone() };
        let message = Message::Notice(config.epoch, failed);
        let mut unconnected = Vec::new();
        for info in config.infos.iter().filter(|it| !context.is_far(it) && it.id != context.me.id())
        {
            match context.member(info.id) {
                Some(peer) => peer.send(&message, None),
                None => unconnected.push(info),
            }
        }
        if config.parent.is_none() {
            self.tell_unconnected(
                &unconnected,
                &FirstMessage::FormingFailed(config.epoch, verdict),
            );
        }
        for info in self.remote_neighbours(config) {
            let peer = context.far_member(info);
            context.ask_for_line(&peer);
            peer.send(&message, None);
        }
    }

    /// The message waits in each member's queue of connections, also once this process has ended.
    fn tell_unconnected(&self, infos: &[&PeerInfo], message: &FirstMessage) {
        let bytes = postcard::to_stdvec(message).unwrap_or_default();
        let mut infos = infos.to_vec();
        wait_until(|| {
            infos.retain(|info| match Socket::connect(&info.address()) {
                Ok(socket) => matches!(socket.send(&bytes, &[]), Ok(false)),
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
                    self.0.registry.spare_fd.release();
                    true
                }
                Err(cause) => cause.kind() == std::io::ErrorKind::WouldBlock,
            });
            infos.is_empty()
        });
    }

    /// Waits for the lines that are to carry the news to other hosts.
    pub(crate) fn await_lines(&self, config: &GroupConfig<'_>, error: &Error) {
        let (context, culprits) = (&self.0.registry.context, config.culprits(error));
        let is_connecting = |info: &PeerInfo| {
            let peer = context.member(info.id).filter(|_| !culprits.contains(&info.id));
            peer.is_some_and(|peer| matches!(*peer.outbox.lock(), Outbox::Connecting(_)))
        };
        if config.session.is_none() {
            wait_until(|| !self.remote_neighbours(config).any(is_connecting));
        }
    }

    /// Waits until the watch thread has read all that was sent to this endpoint's Unix sockets.
    pub(crate) fn catch_up_on_news(&self) {
        let registry = &self.0.registry;
        let polls = || registry.table.lock().forming.polls;
        // The next may have looked already. The one after it has been handled when a third ends.
        let enough = polls() + 3;
        wait_until(|| {
            registry.context.watch_notifier.ring();
            polls() >= enough
        });
    }

    fn remote_neighbours<'a>(
        &'a self,
        config: &GroupConfig<'a>,
    ) -> impl Iterator<Item = &'a PeerInfo> {
        let (infos, ranks) =
            (config.infos, Gossip::first_neighbours(config.rank, config.infos.len()));
        ranks
            .into_iter()
            .map(move |rank| &infos[rank])
            .filter(|info| self.0.registry.context.is_far(info))
    }
}
