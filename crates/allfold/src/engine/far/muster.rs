//! How the ranks of one host decide whether a collective across hosts goes through their depots.
//!
//! Before its first slice, each tells the others where its GPU and its slots are, and in a second
//! round whether it can use all their depots. All hear the same, so all decide the same. Other hosts
//! need not know, since their messages stay as they are.

use bytemuck::{Pod, Zeroable};

use super::port::Fault;
use crate::buffer::{BadRange, Span};
use crate::device::{Device, Extent, Locus, MAX_SOURCES};
use crate::engine::team::Team;
use crate::link::{Frame, Lease, PeerDepot, Pipe};
use crate::plan::hosts::{Schedule, Way};

/// In a frame, in place of the slice.
const MUSTER: u64 = u64::MAX;

/// What a rank tells the others.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Report {
    locus: [u64; 2],
    /// One if it has a depot, with room for its slots; in the second round, if it can use all.
    is_able: u64,
    /// Where in the depot its slots begin, and how long each is.
    offset: u64,
    slot_bytes: u64,
    factor: f64,
}

impl crate::element::Opaque for Report {}

/// The lists are by seat.
pub(super) struct Muster {
    device: Device,
    factor: f64,
    reports: Vec<Option<Report>>,
    is_told: Vec<bool>,
    /// In the second round. It is complete only if this rank can use all depots.
    mates: Option<Vec<Mate>>,
    /// The pipes that the last poll was waiting for.
    pub blocked: Vec<(usize, Way)>,
    /// Whether it found a depot being allocated or mapped.
    pub is_setting_up: bool,
}

/// What a rank has of one on its host, itself included, if they are linked.
pub(crate) struct Mate {
    /// Its depot from its first slot on, unless it lends nothing.
    pub slots: Option<Extent>,
    pub slot_bytes: usize,
    /// For a pre-multiplied sum.
    pub factor: f64,
}

pub(super) enum Outcome {
    Pending,
    /// The second round has begun.
    Moved,
    /// The ranks stage through the host.
    Unlinked,
    Linked(Vec<Mate>),
}

impl Muster {
    /// `None` if the host has no use for depots, or too many ranks for one fold.
    pub fn new(team: &Team, device: Device, factor: Option<f64>) -> Option<Self> {
        let seats = team.mailboxes.len();
        (2..=MAX_SOURCES).contains(&seats).then(|| Self {
            device,
            factor: factor.unwrap_or(1.0),
            reports: vec![None; seats],
            is_told: (0..seats).map(|seat| seat == team.seat).collect(),
            mates: None,
            blocked: Vec::new(),
            is_setting_up: false,
        })
    }

    /// Puts this rank's slots into `lease`, if it can have any, unless that has been tried. Returns
    /// false while its depot is being allocated.
    pub fn take_slots(
        &mut self,
        team: &Team,
        schedule: &Schedule,
        lease: &mut Option<Lease>,
    ) -> bool {
        if self.reports[team.seat].is_some() {
            return true;
        }
        self.is_setting_up = team.home.awaits_depot(self.device);
        if self.is_setting_up {
            return false;
        }
        let locus = self.device.locus().words();
        let mut own = Report { locus, factor: self.factor, ..Report::default() };
        if let Some(depot) = team.home.depot_on(self.device) {
            let (slots, slot_bytes) = schedule.room_in_depot();
            *lease = depot.pool.lease(slots * slot_bytes, slots * slot_bytes);
            own.is_able = u64::from(slot_bytes == 0 || lease.is_some());
            if let Some(lease) = lease {
                (own.offset, own.slot_bytes) = (lease.offset() as u64, slot_bytes as u64);
                let others = team.mates().filter(|mate| mate.id() != team.home.me.id());
                others.for_each(|mate| depot.show_to(mate));
            }
        }
        self.reports[team.seat] = Some(own);
        true
    }

    /// Returns whether any report has moved.
    pub fn exchange(&mut self, team: &Team, pipes: &mut [Pipe], stamp: u64) -> Result<bool, Fault> {
        let (own, mut has_moved) = ([self.reports[team.seat].unwrap_or_default()], false);
        self.blocked.clear();
        for (seat, &rank) in team.map.mates_of(team.rank).iter().enumerate() {
            let pipe = &mut pipes[rank];
            if !self.is_told[seat] {
                let frame = Frame { words: [stamp, MUSTER, 0], ..Frame::default() };
                self.is_told[seat] = pipe.write(&team.mailboxes, frame, Span::of(&own))?;
                has_moved |= self.is_told[seat];
                self.blocked.extend((!self.is_told[seat]).then_some((rank, Way::Out)));
            }
            if self.reports[seat].is_none() {
                self.reports[seat] = read_report(team, pipe, stamp)?;
                has_moved |= self.reports[seat].is_some();
                self.blocked.extend(self.reports[seat].is_none().then_some((rank, Way::In)));
            }
        }
        Ok(has_moved)
    }

    /// After an exchange.
    pub fn outcome(&mut self, team: &Team) -> Result<Outcome, Fault> {
        if !self.blocked.is_empty() {
            return Ok(Outcome::Pending);
        }
        let reports = self.reports.iter().flatten();
        let loci = reports.clone().map(|report| Locus::from_words(report.locus));
        if reports.clone().any(|report| report.is_able != 1) || !self.device.are_linked(loci) {
            return Ok(Outcome::Unlinked);
        }
        if let Some(mates) = self.mates.take() {
            return Ok(Outcome::Linked(mates));
        }
        let mut mates = Vec::new();
        for (report, &rank) in reports.zip(team.map.mates_of(team.rank)) {
            let (offset, slot_bytes) = (report.offset as usize, report.slot_bytes as usize);
            let mut slots = None;
            if slot_bytes > 0 {
                let ordinal = Locus::from_words(report.locus).ordinal();
                let depot = match self.depot_of(team, rank, ordinal)? {
                    PeerDepot::Mapped(depot) => depot,
                    PeerDepot::Unusable => break,
                    PeerDepot::Pending => {
                        self.is_setting_up = team.peers[rank].depots.has_ticket(ordinal);
                        self.blocked.extend((!self.is_setting_up).then_some((rank, Way::In)));
                        return Ok(Outcome::Pending);
                    }
                };
                let rest = depot.part(offset, depot.len().saturating_sub(offset));
                slots = Some(rest.ok_or(BadRange)?);
            }
            mates.push(Mate { slots, slot_bytes, factor: report.factor });
        }
        self.begin_second_round(team, mates);
        Ok(Outcome::Moved)
    }

    fn begin_second_round(&mut self, team: &Team, mates: Vec<Mate>) {
        let is_able = u64::from(mates.len() == self.reports.len());
        let own = self.reports[team.seat].map(|first| Report { is_able, ..first });
        self.reports.fill(None);
        self.is_told.fill(false);
        (self.reports[team.seat], self.is_told[team.seat]) = (own, true);
        (self.mates, self.is_setting_up) = (Some(mates), false);
    }

    fn depot_of(&self, team: &Team, rank: usize, ordinal: usize) -> Result<PeerDepot, Fault> {
        if rank == team.rank {
            let own = team.home.depot_on(self.device).ok_or(BadRange)?;
            return Ok(PeerDepot::Mapped(own.memory.clone()));
        }
        Ok(team.peers[rank].depots.map(ordinal, self.device, &team.home.chores)?)
    }
}

fn read_report(team: &Team, pipe: &mut Pipe, stamp: u64) -> Result<Option<Report>, Fault> {
    let Some(frame) = pipe.peek(&team.mailboxes)? else {
        return Ok(None);
    };
    if frame.words != [stamp, MUSTER, 0] {
        return Err(Fault::Differs);
    }
    let mut report = [Report::default()];
    Ok(pipe.read(&team.mailboxes, Span::of_mut(&mut report))?.then_some(report[0]))
}
