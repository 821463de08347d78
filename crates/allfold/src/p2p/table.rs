//! The table of a group's unfinished sends and receives, and the pass that moves them.
//!
//! A pass visits only the transfers to which something has happened, and those that poll a GPU. So
//! its cost does not depend on how many others are open.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::envelope::{Direction, Envelope, absent_for, has_finished};
use super::held::Held;
use super::matching::{Matching, RESERVED_CALLS};
use super::open_calls::{Awaits, Mail, OpenCalls};
use super::peer_state::{ANNOUNCEMENT, PeerState};
use super::protocol::{Announcement, Kind};
use super::status::Status;
use super::transfer::{Owner, State, Transfer, split_operation};
use super::unexpected::Unexpected;
use crate::error::{Error, ErrorKind, Result};
use crate::executor::Fault;
use crate::group::failed::Failed;
use crate::group::{Awaited, GroupState};
use crate::memory::{BadRange, Span};
use crate::stream::{Label, Node};
use crate::sync::Ordering;
use crate::transport::{ChannelKind, Polled, Tag, TrafficClass, Transport, Waker, footprint};

/// The most frames that one pass moves to one peer, and from it.
const FRAMES_PER_PASS: usize = 4;

pub(crate) struct TransferTable {
    pub(super) transfers: FxHashMap<u64, Transfer>,
    pub(super) last_id: u64,
    pub(super) peers: Vec<PeerState>,
    pub(super) held: Held,
    pub(super) matching: Matching,
    /// How many messages have arrived.
    pub(super) arrivals: u64,
    /// The messages that have been given back after a matched probe, for the next pass to match.
    pub(super) returned: Vec<(usize, Announcement)>,
    /// The transfers that this pass visits. Most leave the list at its end.
    listed: Vec<u64>,
    /// The transfers that may be able to start now.
    startable: VecDeque<u64>,
    open_calls: Arc<OpenCalls>,
    mail: VecDeque<Mail>,
    /// The cancelled receives whose errors the program may not have seen.
    cancelled: Vec<Arc<Node>>,
    /// Set once the transports have been cancelled. They are never used again.
    has_failed: bool,
}

#[inline(always)]
fn buffer_of(
    transfers: &mut FxHashMap<u64, Transfer>,
    operation: u64,
) -> Result<Span<'_>, BadRange> {
    let (id, slot) = split_operation(operation);
    transfers.get_mut(&id).ok_or(BadRange)?.buffer(slot)
}

impl TransferTable {
    pub fn new(group: &GroupState, open_calls: Arc<OpenCalls>) -> Self {
        let transports = group.transports(ChannelKind::Transfers).into_iter().zip(&group.peers);
        let peers = transports.map(|(it, peer)| PeerState::new(it, peer.remote().is_none()));
        let most_eager_messages = group.mailbox().ring_bytes() / footprint(0);
        let reserved = group.peers.iter().map(|it| it.remote().map_or(most_eager_messages, |_| 0));
        Self {
            transfers: FxHashMap::with_capacity_and_hasher(2 * RESERVED_CALLS, FxBuildHasher),
            last_id: 0,
            peers: peers.collect(),
            held: Held::new(group.size()),
            matching: Matching::new(group.size(), Unexpected::new(reserved)),
            arrivals: 0,
            returned: Vec::new(),
            listed: Vec::with_capacity(RESERVED_CALLS),
            startable: VecDeque::with_capacity(RESERVED_CALLS),
            open_calls,
            mail: VecDeque::new(),
            cancelled: Vec::new(),
            has_failed: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Adds a call behind those in the inbox, and returns its id.
    #[inline(always)]
    pub fn add(&mut self, group: &GroupState, envelope: Envelope, owner: Owner) -> u64 {
        self.read_mail(group);
        self.insert(group, envelope, owner)
    }

    #[inline(always)]
    fn insert(&mut self, group: &GroupState, envelope: Envelope, owner: Owner) -> u64 {
        self.last_id += 1;
        self.transfers.insert(self.last_id, Transfer::new(group, self.last_id, envelope, owner));
        self.startable.push_back(self.last_id);
        self.last_id
    }

    #[inline(always)]
    fn read_mail(&mut self, group: &GroupState) {
        if !self.open_calls.take_mail(&mut self.mail) {
            return;
        }
        while let Some(mail) = self.mail.pop_front() {
            match mail {
                Mail::Call(envelope, task) => _ = self.insert(group, envelope, Owner::Task(task)),
                Mail::Ready(id) => self.startable.push_back(id),
            }
        }
    }

    /// Removes a blocking call that has ended, and returns its outcome.
    #[inline(always)]
    pub fn take_outcome(&mut self, id: u64) -> Option<Result<Status>> {
        self.transfers.get(&id).filter(|it| matches!(it.state, State::Ended(_)))?;
        self.transfers.remove(&id)?.finish()
    }

    pub fn async_sends(&mut self, group: &GroupState) -> Vec<Arc<Node>> {
        self.read_mail(group);
        let sends = self.transfers.values().filter(|it| it.envelope.direction == Direction::Send);
        sends.filter_map(|send| send.node().cloned()).collect()
    }

    /// Whether every eager message has reached its receive, or its receiver has gone.
    pub fn is_all_delivered(&mut self, group: &GroupState) -> bool {
        group.others().all(|rank| {
            let peer = &mut self.peers[rank];
            peer.transport.has_receipts(peer.eager_bytes) || group.is_absent(rank)
        })
    }

    /// Whether a transfer may be waiting for something from this rank.
    pub(super) fn involves(&self, rank: usize) -> bool {
        !self.has_failed && self.peers[rank].running + self.matching.any_source_receives > 0
    }

    /// See [`Transport::register_waker`].
    pub fn register_waker(&self, waker: &Waker) -> bool {
        let ranks = (0..self.peers.len()).filter(|&rank| self.involves(rank));
        ranks.filter(|&rank| self.peers[rank].transport.register_waker(waker)).count() > 0
    }

    /// Starts, matches and moves transfers, or fails them if the group is over. Finishes the async
    /// calls that have ended. Returns whether anything changed.
    pub fn pass(&mut self, group: &GroupState) -> bool {
        // Read first: what a peer delivered before its verdict is then still taken in.
        let is_over = group.is_over();
        self.read_mail(group);
        let may_touch_peers = !is_over || !group.has_stopped(group.rank, TrafficClass::Transfers);
        let mut moved = may_touch_peers && self.move_or_fail(group);
        if !moved && is_over {
            self.fail_all(group);
        } else if !moved && group.has_absent_member() {
            moved = self.check_absences(group);
        }
        moved |= self.report(group);
        if moved {
            group.notify_self(TrafficClass::Transfers);
        }
        moved
    }

    fn move_or_fail(&mut self, group: &GroupState) -> bool {
        let move_all = || match self.has_failed {
            true => Ok(false),
            false => self.move_all(group).or_else(|fault| match fault {
                Fault::CallsDiffer => Err(Failed),
                Fault::BadRange => Err(Failed::bad_peer_data(group, BadRange)),
                Fault::Device(error) => Failed::or_abort(group, Err(error)),
            }),
        };
        Failed::on_panic(group, move_all).unwrap_or_else(|Failed| {
            self.fail_all(group);
            true
        })
    }

    fn move_all(&mut self, group: &GroupState) -> Result<bool, Fault> {
        let mut moved = false;
        while let Some((from, message)) = self.returned.pop() {
            self.deliver(group, from, message)?;
            moved = true;
        }
        for index in 0..self.listed.len() {
            let id = self.listed[index];
            match self.transfers.get(&id).filter(|it| it.is_polled).map(|it| it.is_held) {
                Some(true) => self.startable.push_back(id),
                Some(false) => moved |= self.advance(group, (id, None))?,
                None => {}
            }
        }
        while let Some(id) = self.startable.pop_front() {
            moved |= self.start(group, id)?;
        }
        for rank in self.matching.sources() {
            // An eager send ends first, and so need not read what has arrived.
            if self.peers[rank].posted_sends + self.peers[rank].unflushed.len() > 0 {
                moved |= self.send_to(group, rank)?;
            }
            moved |= self.receive_from(group, rank, FRAMES_PER_PASS)?;
        }
        Ok(moved)
    }

    /// Notes that an operation has ended, if one is given, and lets its transfer go on.
    fn advance(
        &mut self,
        group: &GroupState,
        (id, slot): (u64, Option<usize>),
    ) -> Result<bool, Fault> {
        let transfer = self.transfers.get_mut(&id).ok_or(BadRange)?;
        list(&mut self.listed, id, transfer);
        slot.into_iter().for_each(|slot| transfer.complete(slot));
        transfer.advance(group, &mut self.peers[transfer.envelope.peer.ok_or(BadRange)?])
    }

    /// Starts a transfer, unless something holds it back.
    fn start(&mut self, group: &GroupState, id: u64) -> Result<bool, Fault> {
        let is_unstarted =
            |it: &&mut Transfer| matches!(it.state, State::Waiting | State::Staging(_));
        let Some(transfer) = self.transfers.get_mut(&id).filter(is_unstarted) else {
            return Ok(false);
        };
        list(&mut self.listed, id, transfer);
        let envelope = transfer.envelope;
        let is_first = !self.held.holds_back(envelope, id);
        if !is_first || !transfer.prepare(group)? {
            if !std::mem::replace(&mut transfer.is_held, true) {
                self.held.hold(envelope, id);
            }
            let inbox = Arc::downgrade(&self.open_calls);
            let signal = move || inbox.upgrade().iter().for_each(|it| it.send(Mail::Ready(id)));
            transfer.is_polled =
                is_first && transfer.node().is_some_and(|node| !node.signal_when_ready(signal));
            return Ok(false);
        }
        transfer.is_polled = false;
        if std::mem::take(&mut transfer.is_held) {
            self.held.release(envelope, id, &mut self.startable);
        }
        match (envelope.direction, envelope.peer) {
            _ if matches!(transfer.state, State::Ended(_)) => {}
            // An eager send would succeed without ever hearing from the receiver.
            (Direction::Send, Some(to)) if group.has_absent_member() && group.is_absent(to) => {
                group.declare_absent(to);
                transfer.fail(group);
            }
            (Direction::Send, Some(to)) => {
                transfer.announce(&mut self.peers[to]);
                transfer.advance(group, &mut self.peers[to])?;
            }
            (_, peer) => {
                peer.into_iter().for_each(|from| self.peers[from].running += 1);
                transfer.state = State::Unmatched;
                if let Some((from, message)) = self.matching.post(envelope, id) {
                    self.accept(group, id, (from, message), true)?;
                }
            }
        }
        Ok(true)
    }

    fn accept(
        &mut self,
        group: &GroupState,
        id: u64,
        (from, message): (usize, Announcement),
        is_stored: bool,
    ) -> Result<(), Fault> {
        let (transfer, peer) =
            (self.transfers.get_mut(&id).ok_or(BadRange)?, &mut self.peers[from]);
        list(&mut self.listed, id, transfer);
        transfer.accept(group, (from, peer), message, is_stored)?;
        transfer.advance(group, peer).map(drop)
    }

    /// Shows a message that has been read to the posted calls that it matches, until one takes it.
    fn deliver(
        &mut self,
        group: &GroupState,
        from: usize,
        message: Announcement,
    ) -> Result<(), Fault> {
        while let Some(id) = self.matching.take_receive(from, message.tag, true) {
            let probe = self.transfers.get(&id).ok_or(BadRange)?.envelope.probe;
            self.accept(group, id, (from, message), true)?;
            if self.matching.note_match(probe, from, message) {
                return Ok(());
            }
        }
        self.matching.unexpected.push(from, message);
        Ok(())
    }

    fn complete(&mut self, group: &GroupState, operation: u64) -> Result<bool, Fault> {
        let (id, slot) = split_operation(operation);
        self.advance(group, (id, Some(slot)))
    }

    fn send_to(&mut self, group: &GroupState, rank: usize) -> Result<bool, Fault> {
        let mut frames = 0;
        while frames < FRAMES_PER_PASS && self.peers[rank].posted_sends > 0 {
            match self.peers[rank].transport.poll_send(|id| buffer_of(&mut self.transfers, id))? {
                Polled::Blocked | Polled::Unmatched { .. } => break,
                Polled::Moved => {}
                Polled::Completed(operation) => {
                    self.peers[rank].posted_sends -= 1;
                    self.complete(group, operation)?;
                }
            }
            frames += 1;
        }
        let peer = &mut self.peers[rank];
        if peer.unflushed.is_empty() || !peer.transport.is_flushed() {
            return Ok(frames > 0);
        }
        for index in 0..peer.unflushed.len() {
            let id = peer.unflushed[index];
            let transfer = self.transfers.get_mut(&id).ok_or(BadRange)?;
            list(&mut self.listed, id, transfer);
            transfer.succeed(peer);
        }
        peer.unflushed.clear();
        Ok(true)
    }

    fn receive_from(
        &mut self,
        group: &GroupState,
        rank: usize,
        most_frames: usize,
    ) -> Result<bool, Fault> {
        let mut frames = 0;
        while frames < most_frames && self.involves(rank) {
            let posted_sends = self.peers[rank].posted_sends;
            match self.peers[rank].poll_recv(|id| buffer_of(&mut self.transfers, id))? {
                Polled::Blocked => break,
                Polled::Moved => {}
                Polled::Unmatched { tag, bytes } if self.post_for(group, rank, tag, bytes)? => {
                    continue;
                }
                Polled::Unmatched { .. } => break,
                Polled::Completed(ANNOUNCEMENT) => {
                    let message = self.peers[rank].arriving.take().ok_or(BadRange)?;
                    self.deliver(group, rank, message)?;
                }
                Polled::Completed(operation) => _ = self.complete(group, operation)?,
            }
            // The peer is waiting for the reply, so that goes before another read.
            if self.peers[rank].posted_sends > posted_sends {
                self.send_to(group, rank)?;
            }
            frames += 1;
        }
        Ok(frames > 0)
    }

    /// Reads a message of a peer with which no transfer is open, so that it can match nothing.
    /// Returns whether there was one. A fault is left to the pass that meets it again.
    pub(super) fn read_uninvolved(&mut self, group: &GroupState, rank: usize) -> bool {
        self.peers[rank].running += 1;
        let has_read = self.receive_from(group, rank, 1).unwrap_or(false);
        self.peers[rank].running -= 1;
        has_read
    }

    /// Posts a receive for a message that has none. Returns false if the message has to wait.
    fn post_for(
        &mut self,
        group: &GroupState,
        from: usize,
        tag: Tag,
        bytes: usize,
    ) -> Result<bool, Fault> {
        let Some(message) = Announcement::of(tag, bytes) else {
            // Only a chunk that has no room on the GPU yet can come before its receive.
            let is_polled = |id| self.transfers.get(id).is_some_and(|it| it.is_polled);
            return self.listed.iter().any(is_polled).then_some(false).ok_or(Fault::BadRange);
        };
        let is_eager = message.kind == Kind::Eager;
        if is_eager && tag.words[1] != 0 {
            return Err(Fault::BadRange);
        }
        self.arrivals += 1;
        let message = Announcement { arrival: self.arrivals, ..message };
        match is_eager.then(|| self.matching.take_receive(from, message.tag, false)).flatten() {
            Some(id) => self.accept(group, id, (from, message), false)?,
            None => self.peers[from].read(message, tag, bytes)?,
        }
        Ok(true)
    }

    /// Tells the flight recorder, the watch thread and the async callers what this pass has changed.
    /// Returns whether a transfer has ended.
    fn report(&mut self, group: &GroupState) -> bool {
        let Self { listed, transfers, open_calls, .. } = self;
        let (mut has_ended, mut awaits_device) = (false, false);
        listed.retain(|id| {
            let Some(transfer) = transfers.get_mut(id) else { return false };
            if transfer.settle(group) {
                transfer.published.take().inspect(|_| open_calls.withdraw(*id));
                if transfer.node().is_some() {
                    transfers.remove(id).map(Transfer::finish);
                    open_calls.async_calls.fetch_sub(1, Ordering::SeqCst);
                }
                has_ended = true;
                return false;
            }
            if transfer.untimed_passes > 0 {
                transfer.untimed_passes -= 1;
                return true;
            }
            transfer.log(group);
            let status = (transfer.envelope.peer, transfer.awaits());
            if transfer.published.replace(status) != Some(status) {
                open_calls.publish(*id, transfer.envelope, status.1, transfer.node());
            }
            awaits_device |= transfer.is_polled;
            transfer.is_listed = transfer.is_polled;
            transfer.is_listed
        });
        open_calls.awaits_device.store(awaits_device, Ordering::Relaxed);
        has_ended
    }

    /// The transfers that cannot end, oldest first, each with the absent rank that it needs.
    ///
    /// A receive that will succeed is among them if its sender has just sent and left. So the list
    /// must not allocate for blocking calls.
    fn stranded(&self, group: &GroupState) -> SmallVec<[(u64, usize); RESERVED_CALLS]> {
        // A rank that has left may stay absent for long, so look at the peers before the transfers.
        let peers = (0..self.peers.len()).filter(|&rank| self.peers[rank].running > 0).map(Some);
        let mut peers = peers.chain((self.matching.any_source_receives > 0).then_some(None));
        if !peers.any(|peer| absent_for(group, peer, Awaited::Room).is_some()) {
            return SmallVec::new();
        }
        let needed_by = |it: &Transfer| match (&it.state, it.awaits()) {
            (State::Waiting | State::Staging(_) | State::Ended(_), _) => None,
            (_, Awaits::Room) => absent_for(group, it.envelope.peer, Awaited::Room),
            _ => absent_for(group, it.envelope.peer, Awaited::Transfer),
        };
        let stranded = self.transfers.iter().filter_map(|(&id, it)| Some((id, needed_by(it)?)));
        let mut stranded: SmallVec<_> = stranded.collect();
        stranded.sort_unstable();
        stranded
    }

    /// Declares a verdict if a transfer needs a rank that is absent. But an idle receive whose senders
    /// have finished is only cancelled. Returns whether anything moved.
    #[cold]
    fn check_absences(&mut self, group: &GroupState) -> bool {
        let stranded = self.stranded(group);
        if stranded.is_empty() {
            return false;
        }
        // The rank may have delivered its part between our last look and its end.
        if self.move_or_fail(group) {
            return true;
        }
        let is_fault = |&&(id, rank): &&(u64, usize)| {
            !has_finished(group, rank) || !self.transfers.get(&id).is_some_and(Transfer::is_idle)
        };
        let culprit = stranded.iter().filter(is_fault).map(|&(_, rank)| rank).min();
        // Or what it has delivered may be waiting for room on our GPU.
        let is_copying_to_device = |transfer: &Transfer| {
            let Envelope { direction, peer, .. } = transfer.envelope;
            let is_from_it = culprit.is_none() || peer == culprit;
            direction == Direction::Recv && is_from_it && transfer.is_device_busy()
        };
        if self.listed.iter().filter_map(|id| self.transfers.get(id)).any(is_copying_to_device) {
            return false;
        }
        if let Some(rank) = culprit {
            group.declare_absent(rank);
            self.fail_all(group);
            return true;
        }
        self.cancelled.retain(|node| !node.is_settled());
        for (id, rank) in stranded {
            let sender = group.peers[rank].info.as_rank(rank);
            self.cancel(group, id, |call| {
                let message = format!("{call} failed: {sender} left the group without sending");
                Error::blaming(ErrorKind::Aborted, vec![rank], message)
            });
        }
        true
    }

    /// Cancels the idle receives of a rank that is about to leave. Returns them, and those that were
    /// cancelled earlier.
    pub fn cancel_idle_receives(&mut self, group: &GroupState) -> Vec<Arc<Node>> {
        let idle = self.transfers.iter().filter(|(_, it)| it.is_idle()).map(|(&id, _)| id);
        let mut idle: Vec<_> = idle.collect();
        idle.sort_unstable();
        for id in idle {
            self.cancel(group, id, |call| {
                Error::invalid(format_args!("{call} failed: the group has been shut down"))
            });
        }
        self.report(group);
        group.notify_self(TrafficClass::Transfers);
        std::mem::take(&mut self.cancelled)
    }

    fn cancel(&mut self, group: &GroupState, id: u64, error: impl FnOnce(Label) -> Error) {
        if let Some(receive) = self.transfers.get_mut(&id)
            && self.matching.withdraw(receive.envelope, id)
        {
            receive.envelope.peer.into_iter().for_each(|from| self.peers[from].running -= 1);
            receive.cancel(error(receive.envelope.label(group)));
            self.cancelled.extend(receive.node().cloned());
            list(&mut self.listed, id, receive);
        }
    }

    /// Fails every transfer, once the group is over.
    pub fn fail_all(&mut self, group: &GroupState) {
        // A busy GPU may be reading a sender's device pool. A later pass, or `stop_if_idle`, then
        // stops the traffic class.
        if !self.transfers.values().any(Transfer::is_device_busy) {
            group.stop(TrafficClass::Transfers);
        }
        if !std::mem::replace(&mut self.has_failed, true) {
            let leases = self.peers.iter_mut().flat_map(|peer| peer.transport.cancel());
            leases.for_each(|lease| group.quarantine(TrafficClass::Transfers, lease));
        }
        self.startable.clear();
        // In the order of their calls, since the group's error names the first call that fails.
        let mut transfers: Vec<_> = self.transfers.iter_mut().collect();
        transfers.sort_unstable_by_key(|(id, _)| **id);
        for (&id, transfer) in transfers {
            list(&mut self.listed, id, transfer);
            transfer.fail(group);
        }
    }
}

/// Has the end of this pass look at a transfer. One that has ended stays marked, and so is not
/// listed again.
fn list(listed: &mut Vec<u64>, id: u64, transfer: &mut Transfer) {
    if !std::mem::replace(&mut transfer.is_listed, true) {
        listed.push(id);
    }
}
