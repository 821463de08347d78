//! The ranks of one host decide whether to lend each other memory during a call.
//!
//! Before the first slice, each rank sends the others its [`Terms`]: where its slots and its shared
//! buffers are. On a GPU a second round follows, in which it answers whether it can use all their
//! device pools. All ranks get the same messages, so all decide the same. Other hosts need not
//! know, since the messages to them do not change.

use std::task::Poll;

use allfold_proto::program::Schedule;
use bytemuck::{Pod, Zeroable};

use super::bindings::Lender;
use super::interpreter::Direction;
use crate::collective::CallContext;
use crate::collective::export::{self, Exposed};
use crate::device::{Device, MAX_SOURCES};
use crate::executor::Fault;
use crate::group::GroupState;
use crate::group::peer_access::{Access, Offer};
use crate::memory::{Span, StagingLease};
use crate::transport::{Operation, Polled, Tag, Transport};

/// In the tag of a message, it takes the place of the slice's number.
const NEGOTIATION: u64 = u64::MAX;

/// The message that a rank sends to the others on its host in each round.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Terms {
    /// One if the rank has the slots that it needs. In the second round, one if it can use the
    /// slots of all ranks.
    is_able: u64,
    offer: Offer,
    /// The input and the output, or [`Exposed::NONE`] for one that is private.
    buffers: [Exposed; 2],
    factor: f64,
}

impl crate::element::Opaque for Terms {}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Leasing,
    Offering,
    Mapping,
    Answering,
    Ended,
}

/// One rank's side of the negotiation, and what it has agreed. It is reused from call to call. Its
/// lists are indexed by local rank.
pub(super) struct Negotiation {
    phase: Phase,
    terms: Vec<Terms>,
    /// The messages of this round that are not complete, and the peers whose memory has yet to
    /// arrive.
    pub blocked: Vec<(usize, Direction)>,
    /// Whether the last poll found a device pool being allocated or mapped.
    pub awaits_device: bool,
    /// How many slots this rank needs, and the bytes of each.
    slots: (usize, usize),
    pub lease: Option<StagingLease>,
    /// Both are empty unless the ranks lend.
    pub lenders: Vec<Lender>,
    pub factors: Vec<f64>,
}

impl Negotiation {
    pub fn new(group: &GroupState) -> Self {
        Self {
            phase: Phase::Ended,
            terms: vec![Terms::zeroed(); group.mailboxes.len()],
            blocked: Vec::new(),
            awaits_device: false,
            slots: (0, 0),
            lease: None,
            lenders: Vec::new(),
            factors: Vec::new(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    /// If the call could gain by lending: has `schedule` plan for that, and begins to negotiate.
    pub fn start(&mut self, cx: CallContext<'_>, schedule: &mut Schedule) {
        let CallContext { group, call, task, .. } = cx;
        let is_too_wide = call.signature.is_on_device() && self.terms.len() > MAX_SOURCES;
        if !schedule.may_lend() || is_too_wide {
            return;
        }
        let borrows = task.map_or([None; 2], |task| [task.input_borrow(), task.output.as_ref()]);
        let buffers = borrows.map(|borrow| export::locate(group, borrow?));
        self.slots = schedule.start_lending(buffers.map(|buffer| buffer.is_some()));
        self.terms[group.local_rank] = Terms {
            is_able: 1,
            offer: Offer::default(),
            buffers: buffers.map(|buffer| buffer.unwrap_or(Exposed::NONE)),
            factor: call.factor.unwrap_or(1.0),
        };
        self.phase = Phase::Leasing;
    }

    /// Forgets the call, and returns this rank's slots. After a failure, others may still read them.
    pub fn reset(&mut self) -> Option<StagingLease> {
        (self.phase, self.awaits_device) = (Phase::Ended, false);
        self.blocked.clear();
        self.lenders.clear();
        self.factors.clear();
        self.lease.take()
    }

    /// Takes one step, and returns whether it did. If the ranks will not lend, it tells `schedule`.
    pub fn poll(
        &mut self,
        (group, device): (&GroupState, Option<Device>),
        (transports, call_tag): (&mut [impl Transport], u64),
        schedule: &mut Schedule,
    ) -> Result<bool, Fault> {
        let ranks = group.map.local_peers_of(group.rank);
        self.awaits_device = false;
        self.phase = match self.phase {
            Phase::Leasing if self.slots.1 == 0 => Phase::Offering,
            Phase::Leasing => {
                let Poll::Ready(leased) = group.lease_slots(device, self.slots, ranks) else {
                    self.awaits_device = true;
                    return Ok(false);
                };
                let (own, (lease, offer)) = (&mut self.terms[group.local_rank], leased.unzip());
                (own.is_able, own.offer) = (offer.is_some().into(), offer.unwrap_or_default());
                self.lease = lease;
                Phase::Offering
            }
            Phase::Offering | Phase::Answering if !self.blocked.is_empty() => {
                return self.exchange(group, transports);
            }
            Phase::Offering | Phase::Answering if self.terms.iter().any(|it| it.is_able != 1) => {
                schedule.stop_lending();
                self.reset();
                Phase::Ended
            }
            Phase::Offering => Phase::Mapping,
            Phase::Mapping => match self.map(group, device)? {
                Poll::Pending => return Ok(false),
                Poll::Ready(_) if device.is_none() => Phase::Ended,
                Poll::Ready(is_able) => {
                    self.terms[group.local_rank].is_able = is_able.into();
                    Phase::Answering
                }
            },
            Phase::Answering | Phase::Ended => Phase::Ended,
        };
        if let Phase::Offering | Phase::Answering = self.phase {
            let tag = Tag { words: [call_tag, NEGOTIATION], ..Tag::default() };
            for &rank in ranks.iter().filter(|&&rank| rank != group.rank) {
                let operation = Operation { id: 0, tag, bytes: size_of::<Terms>() };
                transports[rank].post_send(operation);
                transports[rank].post_recv(operation);
                self.blocked.extend([(rank, Direction::Out), (rank, Direction::In)]);
            }
        }
        Ok(true)
    }

    /// Polls the messages of this round. Returns whether any has completed.
    fn exchange(
        &mut self,
        group: &GroupState,
        transports: &mut [impl Transport],
    ) -> Result<bool, Fault> {
        let (own, count) = ([self.terms[group.local_rank]], self.blocked.len());
        for index in (0..count).rev() {
            let (rank, direction) = self.blocked[index];
            let theirs = std::slice::from_mut(&mut self.terms[group.map.local_rank_of(rank)]);
            let polled = match direction {
                Direction::Out => transports[rank].poll_send(|_| Ok(Span::of(&own)))?,
                Direction::In => transports[rank].poll_recv(|_| Ok(Span::of_mut(theirs)))?,
            };
            match polled {
                Polled::Completed(_) => _ = self.blocked.swap_remove(index),
                Polled::Unmatched { .. } => return Err(Fault::CallsDiffer),
                Polled::Moved => return Ok(true),
                Polled::Blocked => {}
            }
        }
        Ok(self.blocked.len() < count)
    }

    /// Maps what each rank lends. Returns whether this rank can use it all.
    fn map(&mut self, group: &GroupState, device: Option<Device>) -> Result<Poll<bool>, Fault> {
        self.blocked.clear();
        while let Some(&Terms { offer, buffers, factor, .. }) = self.terms.get(self.lenders.len()) {
            let rank = group.map.local_peers_of(group.rank)[self.lenders.len()];
            let mut lender = Lender { offer, device_pool: None, buffers: [None, None] };
            let mut has_arrived = true;
            for (exposed, import) in buffers.into_iter().zip(&mut lender.buffers) {
                if rank != group.rank && exposed != Exposed::NONE {
                    *import = exposed.import(group, rank).map_err(|_| Fault::BadRange)?;
                    has_arrived &= import.is_some();
                }
            }
            if let Some(device) = device.filter(|_| offer.slot_bytes() > 0) {
                match offer.map(group, rank, device)? {
                    Access::Mapped(device_pool) => lender.device_pool = Some(device_pool),
                    Access::Unusable => {}
                    Access::AwaitsDevice => self.awaits_device = true,
                    Access::AwaitsPeer => has_arrived = false,
                }
            }
            self.blocked.extend((!has_arrived).then_some((rank, Direction::In)));
            if self.awaits_device || !has_arrived {
                return Ok(Poll::Pending);
            }
            self.lenders.push(lender);
            self.factors.push(factor);
        }
        let is_usable = |it: &Lender| it.offer.slot_bytes() == 0 || it.device_pool.is_some();
        Ok(Poll::Ready(device.is_none() || self.lenders.iter().all(is_usable)))
    }
}
