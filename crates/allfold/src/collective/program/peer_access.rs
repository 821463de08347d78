//! Peer-access negotiation: the ranks of one host decide whether to exchange data directly between
//! their GPUs during a collective across hosts.
//!
//! Before the first slice, each rank sends the others an offer that says where its GPU and its
//! slots are. In a second round, it says whether it can use all their device pools. All ranks get
//! the same messages, so all decide the same. Other hosts need not know, since the messages to them
//! do not change.

use allfold_proto::program::{PipeDirection, Schedule};
use bytemuck::{Pod, Zeroable};

use super::fault::Fault;
use crate::device::{Device, Extent, GpuId, MAX_SOURCES};
use crate::group::GroupState;
use crate::memory::{BadRange, Span, StagingLease};
use crate::transport::{Frame, PeerDevicePool, Pipe};

/// Marks a frame as part of the negotiation. It takes the place of the slice's number.
const NEGOTIATION_TAG: u64 = u64::MAX;

/// The message that a rank sends to the others on its host in each round.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    gpu_id: [u64; 2],
    /// One if the rank has a device pool with room for its slots. In the second round, one if it
    /// can use the pools of all ranks.
    is_able: u64,
    /// Where in the device pool the rank's slots begin, and how long each is.
    offset: u64,
    slot_bytes: u64,
    factor: f64,
}

impl crate::element::Opaque for Offer {}

/// One rank's side of the negotiation for one call. The lists are indexed by local rank.
pub(crate) struct PeerAccessNegotiation {
    device: Device,
    factor: f64,
    offers: Vec<Option<Offer>>,
    is_offer_sent: Vec<bool>,
    /// Set in the second round. The list is complete only if this rank can use all device pools.
    local_peers: Option<Vec<LocalPeer>>,
    /// The pipes that the last poll was waiting for.
    pub blocked: Vec<(usize, PipeDirection)>,
    /// Whether the last poll found a device pool being allocated or mapped.
    pub is_setting_up: bool,
}

/// How a rank accesses the slots of a linked rank on its host, or its own.
pub(crate) struct LocalPeer {
    /// The peer's device pool from its first slot on. `None` if it lends nothing.
    pub slots: Option<Extent>,
    pub slot_bytes: usize,
    /// The peer's factor in a pre-multiplied sum.
    pub factor: f64,
}

pub(crate) enum NegotiationOutcome {
    Pending,
    /// The second round has begun.
    Moved,
    /// The ranks stage through the host.
    Unlinked,
    Linked(Vec<LocalPeer>),
}

impl PeerAccessNegotiation {
    /// `None` if this rank is alone on its host, or the host has too many ranks for one fold
    /// kernel.
    pub fn new(group: &GroupState, device: Device, factor: Option<f64>) -> Option<Self> {
        let local_ranks = group.mailboxes.len();
        (2..=MAX_SOURCES).contains(&local_ranks).then(|| Self {
            device,
            factor: factor.unwrap_or(1.0),
            offers: vec![None; local_ranks],
            is_offer_sent: (0..local_ranks)
                .map(|local_rank| local_rank == group.local_rank)
                .collect(),
            local_peers: None,
            blocked: Vec::new(),
            is_setting_up: false,
        })
    }

    /// Tries once to lease this rank's slots into `lease`, and prepares its offer. Returns false
    /// while the device pool is being allocated.
    pub fn take_slots(
        &mut self,
        group: &GroupState,
        schedule: &Schedule,
        lease: &mut Option<StagingLease>,
    ) -> bool {
        if self.offers[group.local_rank].is_some() {
            return true;
        }
        self.is_setting_up = group.context.awaits_device_pool(self.device);
        if self.is_setting_up {
            return false;
        }
        let gpu_id = self.device.gpu_id().words();
        let mut own = Offer { gpu_id, factor: self.factor, ..Offer::default() };
        if let Some(device_pool) = group.context.device_pool_on(self.device) {
            let (slots, slot_bytes) = schedule.room_in_device_pool();
            *lease = device_pool.pool.lease(slots * slot_bytes, slots * slot_bytes);
            own.is_able = u64::from(slot_bytes == 0 || lease.is_some());
            if let Some(lease) = lease {
                (own.offset, own.slot_bytes) = (lease.offset() as u64, slot_bytes as u64);
                let others = group
                    .local_peers()
                    .filter(|local_peer| local_peer.id() != group.context.me.id());
                others.for_each(|local_peer| device_pool.export_to(local_peer));
            }
        }
        self.offers[group.local_rank] = Some(own);
        true
    }

    /// Sends and receives the offers of the current round. Returns whether any was sent or
    /// received.
    pub fn exchange(
        &mut self,
        group: &GroupState,
        pipes: &mut [Pipe],
        call_tag: u64,
    ) -> Result<bool, Fault> {
        let (own, mut has_moved) = ([self.offers[group.local_rank].unwrap_or_default()], false);
        self.blocked.clear();
        for (local_rank, &rank) in group.map.local_peers_of(group.rank).iter().enumerate() {
            let pipe = &mut pipes[rank];
            if !self.is_offer_sent[local_rank] {
                let frame = Frame { words: [call_tag, NEGOTIATION_TAG, 0], ..Frame::default() };
                self.is_offer_sent[local_rank] =
                    pipe.write(&group.mailboxes, frame, Span::of(&own))?;
                has_moved |= self.is_offer_sent[local_rank];
                self.blocked.extend(
                    (!self.is_offer_sent[local_rank]).then_some((rank, PipeDirection::Out)),
                );
            }
            if self.offers[local_rank].is_none() {
                self.offers[local_rank] = read_offer(group, pipe, call_tag)?;
                has_moved |= self.offers[local_rank].is_some();
                self.blocked
                    .extend(self.offers[local_rank].is_none().then_some((rank, PipeDirection::In)));
            }
        }
        Ok(has_moved)
    }

    /// Evaluates the offers after `exchange`. Once the first round is complete, this maps the
    /// peers' device pools and begins the second.
    pub fn outcome(&mut self, group: &GroupState) -> Result<NegotiationOutcome, Fault> {
        if !self.blocked.is_empty() {
            return Ok(NegotiationOutcome::Pending);
        }
        let offers = self.offers.iter().flatten();
        let gpu_ids = offers.clone().map(|offer| GpuId::from_words(offer.gpu_id));
        if offers.clone().any(|offer| offer.is_able != 1) || !self.device.are_linked(gpu_ids) {
            return Ok(NegotiationOutcome::Unlinked);
        }
        if let Some(local_peers) = self.local_peers.take() {
            return Ok(NegotiationOutcome::Linked(local_peers));
        }
        let mut local_peers = Vec::new();
        for (offer, &rank) in offers.zip(group.map.local_peers_of(group.rank)) {
            let (offset, slot_bytes) = (offer.offset as usize, offer.slot_bytes as usize);
            let mut slots = None;
            if slot_bytes > 0 {
                let ordinal = GpuId::from_words(offer.gpu_id).ordinal();
                let device_pool = match self.device_pool_of(group, rank, ordinal)? {
                    PeerDevicePool::Mapped(device_pool) => device_pool,
                    PeerDevicePool::Unusable => break,
                    PeerDevicePool::Pending => {
                        self.is_setting_up = group.peers[rank].device_pools.has_received(ordinal);
                        self.blocked
                            .extend((!self.is_setting_up).then_some((rank, PipeDirection::In)));
                        return Ok(NegotiationOutcome::Pending);
                    }
                };
                let rest = device_pool.part(offset, device_pool.len().saturating_sub(offset));
                slots = Some(rest.ok_or(BadRange)?);
            }
            local_peers.push(LocalPeer { slots, slot_bytes, factor: offer.factor });
        }
        self.begin_second_round(group, local_peers);
        Ok(NegotiationOutcome::Moved)
    }

    fn begin_second_round(&mut self, group: &GroupState, local_peers: Vec<LocalPeer>) {
        let is_able = u64::from(local_peers.len() == self.offers.len());
        let own = self.offers[group.local_rank].map(|first| Offer { is_able, ..first });
        self.offers.fill(None);
        self.is_offer_sent.fill(false);
        (self.offers[group.local_rank], self.is_offer_sent[group.local_rank]) = (own, true);
        (self.local_peers, self.is_setting_up) = (Some(local_peers), false);
    }

    fn device_pool_of(
        &self,
        group: &GroupState,
        rank: usize,
        ordinal: usize,
    ) -> Result<PeerDevicePool, Fault> {
        if rank == group.rank {
            let own = group.context.device_pool_on(self.device).ok_or(BadRange)?;
            return Ok(PeerDevicePool::Mapped(own.memory.clone()));
        }
        Ok(group.peers[rank].device_pools.map(
            ordinal,
            self.device,
            &group.context.background_worker,
        )?)
    }
}

fn read_offer(group: &GroupState, pipe: &mut Pipe, call_tag: u64) -> Result<Option<Offer>, Fault> {
    let Some(frame) = pipe.peek(&group.mailboxes)? else {
        return Ok(None);
    };
    if frame.words != [call_tag, NEGOTIATION_TAG, 0] {
        return Err(Fault::CallsDiffer);
    }
    let mut offer = [Offer::default()];
    Ok(pipe.read(&group.mailboxes, Span::of_mut(&mut offer))?.then_some(offer[0]))
}
