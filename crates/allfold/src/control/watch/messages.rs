//! What the watch thread does with a member's message.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use allfold_proto::membership::DepartureKind;
use rustix::io::Errno;

use crate::control::registry::Registry;
use crate::limits::describe;
use crate::sync::Ordering;
use crate::sys::memory::Segment;
use crate::transport::{Channel, Mailbox, Message, Offer, Peer};

pub(crate) fn handle(registry: &Registry, peer: &Peer, message: Message, mut fds: Vec<OwnedFd>) {
    // Linux leaves out the descriptors that this process has no room for.
    let mut fd = || fds.pop().ok_or_else(|| std::io::Error::from(Errno::MFILE));
    match message {
        Message::Offer { epoch, request, local_ranks, spans_hosts, is_crowded } => {
            let mailbox =
                peer.far().is_none().then(|| Mailbox::open(fd()?, local_ranks, spans_hosts));
            let offer = Offer { request, mailbox, is_crowded, notices: Vec::new() };
            // Under the directory's lock, which the forming thread holds from its look to its sleep.
            let table = registry.table.lock();
            if !table.sessions.turn_down_offer(peer, epoch) {
                peer.offers.lock().insert(epoch, offer);
                table.runtimes.iter().for_each(|runtime| runtime.reject_other_offers(peer));
            }
        }
        Message::Consensus(dispatch) => registry.hear_consensus(peer, *dispatch),
        Message::Notice(epoch, notice) => registry.table.lock().hear(peer, epoch, notice),
        Message::Export(id) => {
            let segment = fd().and_then(Segment::open).map(Arc::new);
            peer.imports.lock().insert(id, segment.map_err(|cause| describe(&cause)));
            for runtime in &registry.table.lock().runtimes {
                runtime.group.ring_self(Channel::Collectives);
            }
        }
        Message::DevicePool(info) => {
            let fd = fd().map(|fd| Arc::new(fd.into()));
            peer.device_pools.receive(info, fd.map_err(|cause| describe(&cause)));
            registry
                .table
                .lock()
                .runtimes
                .iter()
                .for_each(|runtime| runtime.group.wake_own_op_queues());
        }
        Message::Withdraw(id) => {
            // Ours may be the last mapping, and freeing gigabytes here would stop the heartbeat.
            let segment = peer.imports.lock().remove(&id);
            registry.context.chores.submit(Box::new(|| drop(segment)));
        }
        Message::Waits(waits) => *peer.waits.lock() = waits,
        Message::Cause(cause) => peer.set_cause(cause),
        Message::Goodbye => registry.see_off(peer, DepartureKind::Left),
        Message::DialBack => peer.far().iter().for_each(|far| far.wire.connect()),
        Message::Beat(count) => peer.send(&Message::Echo(count), None),
        Message::Echo(count) => {
            peer.far().iter().for_each(|far| far.echo.store(count, Ordering::Relaxed))
        }
    }
}
