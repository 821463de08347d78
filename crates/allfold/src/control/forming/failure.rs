//! Tells the other members why this rank could not form a group, before it exits. They would
//! otherwise wait for it, or blame whichever rank they first found gone.

use allfold_proto::membership::{Gossip, PeerInfo, Update};
use rustix::io::Errno;

use super::form::GroupConfig;
use crate::control::endpoint::{Endpoint, wait_until};
use crate::error::Error;
use crate::sys::socket::Socket;
use crate::transport::{FirstMessage, Outbox, PeerMessage};

impl Endpoint {
    /// Reports a failure that came before this rank sent its offer. A group that has a consensus
    /// session needs no report, since the session carries the cause.
    pub(crate) fn announce_failure(&self, config: &GroupConfig<'_>, error: &Error) {
        if config.session.is_some() {
            return;
        }
        let (context, verdict) = (self.context(), self.blame(config, error));
        let failed = Update::Failed { from_seq: 1, verdict: verdict.clone() };
        let message = PeerMessage::Updates(config.epoch, vec![failed]);
        let mut unconnected = Vec::new();
        for info in
            config.members.iter().filter(|it| !context.is_remote(it) && it.id != context.me.id())
        {
            match context.member(info.id) {
                Some(peer) => peer.send(&message, None),
                None => unconnected.push(info),
            }
        }
        if config.parent.is_none() {
            self.tell_unconnected(unconnected, &FirstMessage::FormingFailed(config.epoch, verdict));
        }
        for info in self.remote_neighbours(config) {
            let peer = context.remote_member(info);
            context.request_control_connection(&peer);
            peer.send(&message, None);
        }
    }

    /// Sends a message to members of this host that have no connection to this one. It stays in
    /// each member's accept queue, even after this process has ended.
    fn tell_unconnected(&self, mut members: Vec<&PeerInfo>, message: &FirstMessage) {
        let bytes = postcard::to_stdvec(message).unwrap_or_default();
        wait_until(|| {
            members.retain(|info| match Socket::connect(&info.address()) {
                Ok(socket) => matches!(socket.send(&bytes, &[]), Ok(false)),
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
                    self.0.registry.spare_fd.release();
                    true
                }
                Err(cause) => cause.kind() == std::io::ErrorKind::WouldBlock,
            });
            members.is_empty()
        });
    }

    /// Waits for the control connections that are to carry the report to other hosts.
    pub(crate) fn await_control_connections(&self, config: &GroupConfig<'_>, error: &Error) {
        let (context, culprits) = (self.context(), config.culprits(error));
        let is_connecting = |info: &PeerInfo| {
            let peer = context.member(info.id).filter(|_| !culprits.contains(&info.id));
            peer.is_some_and(|peer| matches!(*peer.outbox.lock(), Outbox::Connecting(_)))
        };
        if config.session.is_none() {
            wait_until(|| !self.remote_neighbours(config).any(is_connecting));
        }
    }

    /// Waits until the watch thread has read all that was sent to this endpoint's Unix sockets.
    pub(crate) fn await_pending_messages(&self) {
        let registry = &self.0.registry;
        let polls = || registry.table.lock().forming.polls;
        // The next poll to be counted may have happened already. The one after it sees all that has
        // been sent by now, and its results have been handled once a third is counted.
        let enough = polls() + 3;
        wait_until(|| {
            registry.context.watch_notifier.notify();
            polls() >= enough
        });
    }

    fn remote_neighbours<'a>(
        &'a self,
        config: &GroupConfig<'a>,
    ) -> impl Iterator<Item = &'a PeerInfo> {
        let (members, context) = (config.members, self.context());
        let ranks = Gossip::first_neighbours(config.rank, members.len()).into_iter();
        ranks.map(move |rank| &members[rank]).filter(|info| context.is_remote(info))
    }
}
