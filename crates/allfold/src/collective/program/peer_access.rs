//! How the ranks of one host decide whether a collective across hosts goes through their depots.
//!
//! Before its first slice, each tells the others where its GPU and its slots are, and in a second
//! round whether it can use all their depots. All hear the same, so all decide the same. Other hosts
//! need not know, since their messages stay as they are.

use allfold_proto::program::{Schedule, Way};
use bytemuck::{Pod, Zeroable};

use super::port::Fault;
use crate::device::{Device, Extent, GpuId, MAX_SOURCES};
use crate::group::GroupState;
use crate::memory::{BadRange, Lease, Span};
use crate::transport::{Frame, PeerDevicePool, Pipe};

/// In a frame, in place of the slice.
const MUSTER: u64 = u64::MAX;

/// What a rank tells the others.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Report {
    gpu_id: [u64; 2],
    /// One if it has a depot, with room for its slots; in the second round, if it can use all.
    is_able: u64,
    /// Where in the depot its slots begin, and how long each is.
    offset: u64,
    slot_bytes: u64,
    factor: f64,
}

impl crate::element::Opaque for Report {}

/// The lists are by seat.
pub(crate) struct Muster {
    device: Device,
    factor: f64,
    reports: Vec<Option<Report>>,
    is_told: Vec<bool>,
    /// In the second round. It is complete only if this rank can use all depots.
    local_peers: Option<Vec<LocalPeer>>,
    /// The pipes that the last poll was waiting for.
    pub blocked: Vec<(usize, Way)>,
    /// Whether it found a depot being allocated or mapped.
    pub is_setting_up: bool,
}

/// What a rank has of one on its host, itself included, if they are linked.
pub(crate) struct LocalPeer {
    /// Its depot from its first slot on, unless it lends nothing.
    pub slots: Option<Extent>,
    pub slot_bytes: usize,
    /// For a pre-multiplied sum.
    pub factor: f64,
}

pub(crate) enum Outcome {
    Pending,
    /// The second round has begun.
    Moved,
    /// The ranks stage through the host.
    Unlinked,
    Linked(Vec<LocalPeer>),
}

impl Muster {
    /// `None` if the host has no use for depots, or too many ranks for one fold.
    pub fn new(group: &GroupState, device: Device, factor: Option<f64>) -> Option<Self> {
        let local_ranks = group.mailboxes.len();
        (2..=MAX_SOURCES).contains(&local_ranks).then(|| Self {
            device,
            factor: factor.unwrap_or(1.0),
            reports: vec![None; local_ranks],
            is_told: (0..local_ranks).map(|local_rank| local_rank == group.local_rank).collect(),
            local_peers: None,
            blocked: Vec::new(),
            is_setting_up: false,
        })
    }

    /// Puts this rank's slots into `lease`, if it can have any, unless that has been tried. Returns
    /// false while its depot is being allocated.
    pub fn take_slots(
        &mut self,
        group: &GroupState,
        schedule: &Schedule,
        lease: &mut Option<Lease>,
    ) -> bool {
        if self.reports[group.local_rank].is_some() {
            return true;
        }
        self.is_setting_up = group.context.awaits_device_pool(self.device);
        if self.is_setting_up {
            return false;
        }
        let gpu_id = self.device.gpu_id().words();
        let mut own = Report { gpu_id, factor: self.factor, ..Report::default() };
        if let Some(device_pool) = group.context.device_pool_on(self.device) {
            let (slots, slot_bytes) = schedule.room_in_device_pool();
            *lease = device_pool.pool.lease(slots * slot_bytes, slots * slot_bytes);
            own.is_able = u64::from(slot_bytes == 0 || lease.is_some());
            if let Some(lease) = lease {
                (own.offset, own.slot_bytes) = (lease.offset() as u64, slot_bytes as u64);
                let others = group
                    .local_peers()
                    .filter(|local_peer| local_peer.id() != group.context.me.id());
                others.for_each(|local_peer| device_pool.show_to(local_peer));
            }
        }
        self.reports[group.local_rank] = Some(own);
        true
    }

    /// Returns whether any report has moved.
    pub fn exchange(
        &mut self,
        group: &GroupState,
        pipes: &mut [Pipe],
        stamp: u64,
    ) -> Result<bool, Fault> {
        let (own, mut has_moved) = ([self.reports[group.local_rank].unwrap_or_default()], false);
        self.blocked.clear();
        for (local_rank, &rank) in group.map.local_peers_of(group.rank).iter().enumerate() {
            let pipe = &mut pipes[rank];
            if !self.is_told[local_rank] {
                let frame = Frame { words: [stamp, MUSTER, 0], ..Frame::default() };
                self.is_told[local_rank] = pipe.write(&group.mailboxes, frame, Span::of(&own))?;
                has_moved |= self.is_told[local_rank];
                self.blocked.extend((!self.is_told[local_rank]).then_some((rank, Way::Out)));
            }
            if self.reports[local_rank].is_none() {
                self.reports[local_rank] = read_report(group, pipe, stamp)?;
                has_moved |= self.reports[local_rank].is_some();
                self.blocked.extend(self.reports[local_rank].is_none().then_some((rank, Way::In)));
            }
        }
        Ok(has_moved)
    }

    /// After an exchange.
    pub fn outcome(&mut self, group: &GroupState) -> Result<Outcome, Fault> {
        if !self.blocked.is_empty() {
            return Ok(Outcome::Pending);
        }
        let reports = self.reports.iter().flatten();
        let gpu_ids = reports.clone().map(|report| GpuId::from_words(report.gpu_id));
        if reports.clone().any(|report| report.is_able != 1) || !self.device.are_linked(gpu_ids) {
            return Ok(Outcome::Unlinked);
        }
        if let Some(local_peers) = self.local_peers.take() {
            return Ok(Outcome::Linked(local_peers));
        }
        let mut local_peers = Vec::new();
        for (report, &rank) in reports.zip(group.map.local_peers_of(group.rank)) {
            let (offset, slot_bytes) = (report.offset as usize, report.slot_bytes as usize);
            let mut slots = None;
            if slot_bytes > 0 {
                let ordinal = GpuId::from_words(report.gpu_id).ordinal();
                let device_pool = match self.device_pool_of(group, rank, ordinal)? {
                    PeerDevicePool::Mapped(device_pool) => device_pool,
                    PeerDevicePool::Unusable => break,
                    PeerDevicePool::Pending => {
                        self.is_setting_up = group.peers[rank].device_pools.has_ticket(ordinal);
                        self.blocked.extend((!self.is_setting_up).then_some((rank, Way::In)));
                        return Ok(Outcome::Pending);
                    }
                };
                let rest = device_pool.part(offset, device_pool.len().saturating_sub(offset));
                slots = Some(rest.ok_or(BadRange)?);
            }
            local_peers.push(LocalPeer { slots, slot_bytes, factor: report.factor });
        }
        self.begin_second_round(group, local_peers);
        Ok(Outcome::Moved)
    }

    fn begin_second_round(&mut self, group: &GroupState, local_peers: Vec<LocalPeer>) {
        let is_able = u64::from(local_peers.len() == self.reports.len());
        let own = self.reports[group.local_rank].map(|first| Report { is_able, ..first });
        self.reports.fill(None);
        self.is_told.fill(false);
        (self.reports[group.local_rank], self.is_told[group.local_rank]) = (own, true);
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
        Ok(group.peers[rank].device_pools.map(ordinal, self.device, &group.context.chores)?)
    }
}

fn read_report(group: &GroupState, pipe: &mut Pipe, stamp: u64) -> Result<Option<Report>, Fault> {
    let Some(frame) = pipe.peek(&group.mailboxes)? else {
        return Ok(None);
    };
    if frame.words != [stamp, MUSTER, 0] {
        return Err(Fault::Differs);
    }
    let mut report = [Report::default()];
    Ok(pipe.read(&group.mailboxes, Span::of_mut(&mut report))?.then_some(report[0]))
}
