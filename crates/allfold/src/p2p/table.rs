//! The table of a group's unfinished sends and receives, and the pass that matches and moves them.

use std::collections::VecDeque;
use std::time::Duration;

use allfold_proto::membership::Departure;

use super::envelope::{Direction, Envelope};
use super::frames::{ACCEPT, CHUNK, EAGER, OFFER};
use super::owner::Owner;
use super::peer_state::{PeerState, UnexpectedQueue};
use super::transfer::{Transfer, TransferState};
use crate::error::Result;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::{BadRange, Span};
use crate::transport::{ChannelKind, Pipe, TrafficClass};

/// The most frames that one pass reads from one peer.
const FRAMES_PER_PASS: usize = 4;

pub(crate) struct TransferTable {
    /// The unfinished transfers, in the order of their calls.
    pub transfers: Vec<Transfer>,
    pub(super) next_id: u64,
    pub peer_states: Vec<PeerState>,
    pub(super) unexpected: Vec<UnexpectedQueue>,
    /// Where a receive from any rank looks first. It moves on, so that no sender starves.
    first_source: usize,
    /// The transfers that could not start in this pass. Later ones must not overtake them.
    waiting: Vec<Envelope>,
    /// For each local rank, whether to notify it after this pass.
    pub to_notify: Vec<bool>,
}

fn mark_to_notify(to_notify: &mut [bool], pipe: &Pipe) {
    if let Some(local_rank) = pipe.local_rank() {
        to_notify[local_rank] = true;
    }
}

impl TransferTable {
    pub fn new(group: &GroupState) -> Self {
        // Room for all that the eager budget allows. Pages that are never used take no memory.
        let new_queue = |pipe: &Pipe| {
            let bytes = pipe.local_rank().map_or(0, |_| pipe.budget_bytes(&group.mailboxes));
            UnexpectedQueue {
                frames: VecDeque::with_capacity(bytes / 64),
                bodies: Vec::with_capacity(bytes),
            }
        };
        let pipes = group.pipes(ChannelKind::Transfers);
        Self {
            transfers: Vec::with_capacity(16),
            next_id: 0,
            unexpected: pipes.iter().map(new_queue).collect(),
            peer_states: pipes.into_iter().map(PeerState::new).collect(),
            first_source: 0,
            waiting: Vec::with_capacity(16),
            to_notify: vec![false; group.mailboxes.len()],
        }
    }

    pub fn add(&mut self, group: &GroupState, envelope: Envelope, owner: Owner) -> u64 {
        self.next_id += 1;
        self.transfers.push(Transfer::new(group, self.next_id, envelope, owner));
        self.next_id
    }

    /// Adds `older` to the age of each transfer that something waits for. Any other is not late,
    /// however long ago it was posted.
    pub fn age(&mut self, group: &GroupState, older: Duration) {
        for transfer in &mut self.transfers {
            let age = transfer.age.map_or(Duration::ZERO, |age| age + older);
            transfer.age = transfer.owner.is_awaited().then_some(age);
            if let Some((peer, age)) = transfer.envelope.peer.zip(transfer.age)
                && transfer.is_running()
            {
                group.watch_if_overdue(peer, age);
            }
        }
    }

    /// Starts, matches and moves transfers, or fails them if the group is over. Returns whether
    /// anything changed.
    pub fn pass(&mut self, group: &GroupState) -> bool {
        // Read first: what a peer delivered before its verdict is then still taken in.
        let is_over = group.is_over();
        let may_touch_peers = !is_over || !group.has_stopped(group.rank, TrafficClass::Transfers);
        let moved = match may_touch_peers {
            true => {
                let move_all =
                    || self.move_all(group).map_err(|it| Failed::bad_peer_data(group, it));
                Failed::on_panic(group, move_all).unwrap_or_else(|Failed| self.fail_all(group))
            }
            false => false,
        };
        moved || is_over && self.fail_all(group)
    }

    fn move_all(&mut self, group: &GroupState) -> Result<bool, BadRange> {
        let mut moved = self.start_ready(group)?;
        let size = group.size();
        for from in (self.first_source..size).chain(0..self.first_source) {
            for _ in 0..FRAMES_PER_PASS {
                if !self.read_frame(group, from)? {
                    break;
                }
                (moved, self.first_source) = (true, (from + 1) % size);
                mark_to_notify(&mut self.to_notify, &self.peer_states[from].pipe);
            }
        }
        self.peer_states.iter_mut().for_each(|peer_state| peer_state.is_send_blocked = false);
        for transfer in &mut self.transfers {
            if let Some(to) = transfer.envelope.peer
                && transfer.write(group, &mut self.peer_states[to])?
            {
                moved = true;
                mark_to_notify(&mut self.to_notify, &self.peer_states[to].pipe);
            }
        }
        Ok(moved)
    }

    /// Starts the waiting transfers that nothing holds back any more.
    fn start_ready(&mut self, group: &GroupState) -> Result<bool, BadRange> {
        let mut moved = false;
        self.waiting.clear();
        for index in 0..self.transfers.len() {
            let transfer = &mut self.transfers[index];
            if !matches!(transfer.state, TransferState::Waiting) {
                continue;
            }
            let envelope = transfer.envelope;
            let clearance = match self.waiting.iter().any(|it| it.competes_with(&envelope)) {
                true => None,
                false => transfer.owner.start(group, &envelope),
            };
            let Some(clearance) = clearance else {
                self.waiting.push(envelope);
                continue;
            };
            moved = true;
            transfer.state = clearance
                .map_or_else(|error| TransferState::Ended(Err(error)), |()| TransferState::Open);
            match (envelope.direction, envelope.peer) {
                (Direction::Recv, _) => self.take_unexpected_message(group, index)?,
                // An eager send would succeed without ever hearing from the receiver.
                (Direction::Send, Some(to)) if group.has_absent_member() && group.is_absent(to) => {
                    group.declare_absent(to);
                    transfer.fail(group);
                }
                (Direction::Send, _) => {}
            }
        }
        Ok(moved)
    }

    /// Gives the receive at `index` the first matching message that arrived before it, if any.
    fn take_unexpected_message(
        &mut self,
        group: &GroupState,
        index: usize,
    ) -> Result<(), BadRange> {
        let transfer = &mut self.transfers[index];
        for from in (self.first_source..group.size()).chain(0..self.first_source) {
            let UnexpectedQueue { frames, bodies, .. } = &mut self.unexpected[from];
            let Some(position) = frames.iter().position(|frame| transfer.wants(from, frame)) else {
                continue;
            };
            let start: usize =
                frames.range(..position).map(|frame| frame.body_bytes as usize).sum();
            let frame = frames.remove(position).ok_or(BadRange)?;
            let body = bodies.drain(start..start + frame.body_bytes as usize);
            let pipe = &mut self.peer_states[from].pipe;
            mark_to_notify(&mut self.to_notify, pipe);
            return transfer
                .take(group, from, (&frame, pipe), |_, to| Span::of(body.as_slice()).copy_to(to));
        }
        Ok(())
    }

    /// Handles the next frame from a rank, unless no transfer is waiting for anything from it.
    fn read_frame(&mut self, group: &GroupState, from: usize) -> Result<bool, BadRange> {
        let involves = |transfer: &Transfer| {
            transfer.is_running() && transfer.envelope.peer.is_none_or(|peer| peer == from)
        };
        let listens = |transfer: &Transfer| {
            // A send that is about to leave eagerly need not read incoming frames.
            let is_leaving = matches!(
                (&transfer.state, transfer.envelope.direction),
                (TransferState::Open, Direction::Send)
            );
            involves(transfer) && (!is_leaving || self.peer_states[from].is_send_blocked)
        };
        if !self.transfers.iter().any(listens) {
            return Ok(false);
        }
        let pipe = &mut self.peer_states[from].pipe;
        let Some(frame) = pipe.peek(&group.mailboxes)? else {
            return Ok(false);
        };
        if frame.kind != CHUNK && !pipe.has_body() {
            return Ok(false);
        }
        let read_whole = |pipe: &mut Pipe, to: Span<'_>| {
            pipe.read(&group.mailboxes, to)?.then_some(()).ok_or(BadRange)
        };
        let send_id = frame.words[2];
        let mut transfers = self.transfers.iter_mut().filter(|transfer| involves(transfer));
        match frame.kind {
            EAGER | OFFER => match transfers.find(|transfer| transfer.wants(from, &frame)) {
                Some(transfer) => transfer.take(group, from, (&frame, pipe), read_whole)?,
                None => {
                    let budget = pipe.budget_bytes(&group.mailboxes);
                    read_whole(pipe, self.unexpected[from].keep(frame, budget)?)?;
                }
            },
            ACCEPT => {
                let send = transfers
                    .find(|t| t.id == send_id && matches!(t.state, TransferState::Offered));
                send.ok_or(BadRange)?.start_streaming(group, &frame, pipe);
                read_whole(pipe, Span::EMPTY)?;
            }
            CHUNK => {
                let recv = transfers.find(|transfer| {
                    transfer.envelope.direction == Direction::Recv
                        && matches!(&transfer.state, TransferState::Streaming(progress) if progress.send_id == send_id)
                });
                return recv.ok_or(BadRange)?.take_chunk(group, from, &frame, pipe);
            }
            _ => return Err(BadRange),
        }
        Ok(true)
    }

    /// Declares a verdict if a transfer needs a rank that is absent. Returns whether anything
    /// moved.
    #[cold]
    pub fn check_absences(&mut self, group: &GroupState) -> bool {
        let has_left = |rank| group.departure(rank).is_some_and(Departure::has_left);
        let is_over = |rank| group.is_absent(rank) && group.has_no_transfer_in_flight(rank);
        let missed = |transfer: &Transfer| match transfer.envelope.peer {
            Some(peer) if self.peer_states[peer].is_send_blocked && group.is_absent(peer) => {
                Some(peer)
            }
            Some(peer) if is_over(peer) => Some(peer),
            Some(peer) => group.absent_along_with(peer),
            // Any rank may be the one to send, except those that left in good order.
            None if group.others().all(|rank| has_left(rank) && is_over(rank)) => {
                group.others().next()
            }
            None => group.others().find(|&rank| !has_left(rank) && is_over(rank)),
        };
        let running = self.transfers.iter().filter(|transfer| transfer.is_running());
        let Some(rank) = running.filter_map(missed).next() else {
            return false;
        };
        // The rank may have delivered its part between our last pass and its end.
        if self.pass(group) {
            return true;
        }
        // Or what it has delivered may be waiting for room on our GPU.
        let is_copying_to_device = |Transfer { envelope, owner, .. }: &Transfer| {
            (envelope.direction, envelope.peer) == (Direction::Recv, Some(rank))
                && owner.is_device_busy()
        };
        if self.transfers.iter().any(is_copying_to_device) {
            return false;
        }
        group.declare_absent(rank);
        self.fail_all(group);
        true
    }

    fn fail_all(&mut self, group: &GroupState) -> bool {
        // A busy GPU may be reading a sender's device pool. `stop_if_idle` then stops the traffic
        // class later.
        if !self.transfers.iter().any(|transfer| transfer.owner.is_device_busy()) {
            group.stop(TrafficClass::Transfers);
        }
        let unfinished =
            self.transfers.iter_mut().filter(|t| !matches!(t.state, TransferState::Ended(_)));
        unfinished.map(|transfer| transfer.fail(group)).count() > 0
    }
}
