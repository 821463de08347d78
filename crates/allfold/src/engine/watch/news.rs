//! What the watch thread does with a member's message.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;

use crate::engine::endpoint::directory::Hub;
use crate::limits::describe;
use crate::link::{Channel, Mailbox, Message, Offer, Peer};
use crate::member::Farewell;
use crate::sync::Ordering;
use crate::sys::memory::Segment;

pub(crate) fn handle(hub: &Hub, peer: &Peer, message: Message, mut fds: Vec<OwnedFd>) {
    // Linux leaves out the descriptors that this process has no room for.
    let mut fd = || fds.pop().ok_or_else(|| std::io::Error::from(Errno::MFILE));
    match message {
        Message::Offer { epoch, request, seats, spans_hosts, is_crowded } => {
            let mailbox = peer.far().is_none().then(|| Mailbox::open(fd()?, seats, spans_hosts));
            let offer = Offer { request, mailbox, is_crowded, notices: Vec::new() };
            // Under the directory's lock, which the forming thread holds from its look to its sleep.
            let directory = hub.directory.lock();
            if !directory.sessions.turn_down_offer(peer, epoch) {
                peer.offers.lock().insert(epoch, offer);
                directory.engines.iter().for_each(|engine| engine.reject_other_offers(peer));
            }
        }
        Message::Council(dispatch) => hub.hear_council(peer, *dispatch),
        Message::Notice(epoch, notice) => hub.directory.lock().hear(peer, epoch, notice),
        Message::Export(id) => {
            let segment = fd().and_then(Segment::open).map(Arc::new);
            peer.imports.lock().insert(id, segment.map_err(|cause| describe(&cause)));
            for engine in &hub.directory.lock().engines {
                engine.team.ring_self(Channel::Collectives);
            }
        }
        Message::Depot(info) => {
            let fd = fd().map(|fd| Arc::new(fd.into()));
            peer.depots.receive(info, fd.map_err(|cause| describe(&cause)));
            hub.directory.lock().engines.iter().for_each(|engine| engine.team.wake_own_lanes());
        }
        Message::Withdraw(id) => {
            // Ours may be the last mapping, and freeing gigabytes here would stop the heartbeat.
            let segment = peer.imports.lock().remove(&id);
            hub.home.chores.submit(Box::new(|| drop(segment)));
        }
        Message::Waits(waits) => *peer.waits.lock() = waits,
        Message::Cause(cause) => peer.set_cause(cause),
        Message::Goodbye => hub.see_off(peer, Farewell::Left),
        Message::DialBack => peer.far().iter().for_each(|far| far.wire.connect()),
        Message::Beat(count) => peer.send(&Message::Echo(count), None),
        Message::Echo(count) => {
            peer.far().iter().for_each(|far| far.echo.store(count, Ordering::Relaxed))
        }
    }
}
