//! Runs the stages of a collective on one host on a GPU.
//!
//! Publishing, serving and collecting each have a stream, and events join them where one reads
//! what another overwrites. Between ranks nothing changes: a rank raises its count once the
//! stage's event has been reached, and its peers then queue what depends on it.

use std::collections::VecDeque;

use allfold_proto::call::Checked;
use allfold_proto::shm::tuning::{DEPTH, LEAST_DEVICE_PIECE, LONGEST_DEVICE_PIECE};
use allfold_proto::shm::{Piece, Plan, Stage, Step, tuning};

use super::executor::{Carrier, Matched};
use super::route::{Pitch, Route, Window};
use crate::device::{Device, Event, Extent, Stream, StreamRole};
use crate::error::{Error, Result};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::{DeviceSpan, Lease};
use crate::transport::{Channel, PeerDevicePool};

#[derive(Clone, Copy)]
pub(crate) struct DeviceOperands<'a> {
    pub device: Device,
    pub input: DeviceSpan<'a>,
    pub output: DeviceSpan<'a>,
}

/// One call's dealings with its GPU.
pub(crate) struct Crane {
    device: Device,
    /// Slots in the depot, until it is known whether every peer can reach them.
    lease: Option<Lease>,
    /// Whether all ranks have said that they can.
    uses_device_pools: bool,
    /// Where each rank's slots begin.
    slots: Vec<Option<Extent>>,
    /// As of the last look: whether the depot was being allocated, and the ranks whose slots were
    /// being mapped or pinned.
    lacks_device_pool: bool,
    unmapped: Vec<usize>,
    /// For each of the three streams, oldest first.
    under_way: [VecDeque<Begun>; 3],
}

struct Begun {
    stage: Stage,
    slice: usize,
    event: Event,
    /// For the logbook.
    began: Option<u64>,
}

/// A crane with its load.
pub(crate) struct Lift<'a> {
    pub crane: &'a mut Crane,
    pub operands: DeviceOperands<'a>,
}

impl Crane {
    pub fn new(group: &GroupState, device: Device) -> Self {
        let slots = vec![None; group.size()];
        let (unmapped, under_way) = Default::default();
        Self {
            device,
            lease: None,
            uses_device_pools: false,
            slots,
            lacks_device_pool: false,
            unmapped,
            under_way,
        }
    }

    /// Before the call enters.
    pub fn awaits_device_pool(&mut self, group: &GroupState) -> bool {
        self.lacks_device_pool = group.size() > 1 && group.context.awaits_device_pool(self.device);
        self.lacks_device_pool
    }

    /// Takes slots on the device for a rank that has something to give, if any are free.
    pub fn pitch(&mut self, group: &GroupState, call: &Checked, columns: Option<usize>) -> Pitch {
        let mut lease_slots = |columns: usize| {
            let device_pool = group.context.device_pool_on(self.device)?;
            // A longer piece than the longest block would take room from other groups for nothing.
            let longest = Plan::longest_block(call, columns, group.size());
            let best = longest.min(LONGEST_DEVICE_PIECE).next_multiple_of(LEAST_DEVICE_PIECE);
            let [want, least] = [best, LEAST_DEVICE_PIECE].map(|piece| DEPTH * columns * piece);
            let lease = self.lease.insert(device_pool.pool.lease(want, least)?);
            group.others().for_each(|rank| device_pool.show_to(&group.peers[rank]));
            Some((lease.offset(), tuning::piece_within(lease.bytes(), columns).min(best)))
        };
        Pitch { slots: columns.and_then(&mut lease_slots), gpu_id: self.device.gpu_id() }
    }

    pub fn is_idle(&self) -> bool {
        let is_set_up = !self.lacks_device_pool && self.unmapped.is_empty();
        is_set_up && self.under_way.iter().all(VecDeque::is_empty)
    }

    /// For a call that has failed: what it has to wait for before it lets go of any memory.
    pub fn unfinished(&self) -> Vec<Event> {
        let last = self.under_way.iter().filter_map(VecDeque::back);
        last.map(|begun| begun.event.clone()).collect()
    }

    /// Whether this rank can use every depot that a peer offers. `None` while one is being mapped.
    fn map_device_pools(&mut self, group: &GroupState, seq: u64) -> Result<Option<bool>> {
        let mut are_usable = true;
        self.unmapped.clear();
        for rank in group.others() {
            let Pitch { gpu_id, slots: Some(_) } = Pitch::of(group.mailboxes[rank].cell(seq))
            else {
                continue;
            };
            match group.peers[rank].device_pools.map(
                gpu_id.ordinal(),
                self.device,
                &group.context.chores,
            )? {
                PeerDevicePool::Pending => self.unmapped.push(rank),
                PeerDevicePool::Unusable => are_usable = false,
                PeerDevicePool::Mapped(_) => {}
            }
        }
        Ok(self.unmapped.is_empty().then_some(are_usable))
    }

    fn find_slots(
        &self,
        group: &GroupState,
        seq: u64,
        rank: usize,
        route: Route,
    ) -> Result<Option<Extent>> {
        let (peer, mailbox) = (&group.peers[rank], &group.mailboxes[rank]);
        let (memory, offset) = match (route, peer.segment()) {
            (Route::DevicePool { offset, .. }, _) if rank == group.rank => (
                group
                    .context
                    .device_pool_on(self.device)
                    .map(|device_pool| device_pool.memory.clone()),
                offset,
            ),
            (Route::DevicePool { offset, .. }, _) => {
                let ordinal = Pitch::of(mailbox.cell(seq)).gpu_id.ordinal();
                (
                    peer.device_pools.map(ordinal, self.device, &group.context.chores)?.mapped(),
                    offset,
                )
            }
            (Route::Slots { pool_offset: Some(offset), .. }, Some(segment)) => {
                (self.device.pin(segment)?, offset)
            }
            _ => {
                let (segment, payload) = mailbox.cell(seq).payload_place();
                return Ok(self
                    .device
                    .pin(segment)?
                    .and_then(|it| it.part(payload.start, payload.len())));
            }
        };
        let rest = |memory: Extent| memory.part(offset, memory.len().saturating_sub(offset));
        memory.map(|memory| rest(memory).ok_or_else(no_slots)).transpose()
    }
}

fn no_slots() -> Error {
    Error::invalid("a peer's slots are not where it says")
}

impl Carrier for Lift<'_> {
    const LONGEST_PIECE: usize = LONGEST_DEVICE_PIECE;

    /// The driver's word on peer access is not enough, and only a rank itself learns whether its
    /// mappings work. So each says so, and depots serve only if all can use them.
    fn agree_on_routes(&mut self, group: &GroupState, seq: u64) -> Result<bool, Failed> {
        let cells = group.mailboxes.iter().map(|mailbox| mailbox.cell(seq));
        let pitches = cells.clone().map(Pitch::of);
        if pitches.clone().all(|pitch| pitch.slots.is_none())
            || !self.crane.device.are_linked(pitches.map(|pitch| pitch.gpu_id))
        {
            return Ok(true);
        }
        if Pitch::answer_in(group.mailbox().cell(seq), seq).is_none() {
            let Some(answer) = Failed::unless(group, self.crane.map_device_pools(group, seq))?
            else {
                return Ok(false);
            };
            Pitch::post_answer(group.mailbox().cell(seq), seq, answer);
            group.ring_all(Channel::Collectives);
        }
        let mut answers = cells.map(|cell| Pitch::answer_in(cell, seq));
        let agreed = answers.try_fold(true, |all, answer| Some(all & answer?));
        self.crane.uses_device_pools = agreed == Some(true);
        Ok(agreed.is_some())
    }

    fn reroute(
        &mut self,
        group: &GroupState,
        seq: u64,
        windows: &mut [Window],
        lease: &mut Option<Lease>,
    ) {
        let pitches = group.mailboxes.iter().map(|mailbox| Pitch::of(mailbox.cell(seq)));
        let on_device = self.crane.lease.take();
        if !self.crane.uses_device_pools {
            return;
        }
        for (window, pitch) in windows.iter_mut().zip(pitches) {
            if let Some((offset, piece)) = pitch.slots {
                window.route = Route::DevicePool { offset, piece };
            }
        }
        if on_device.is_some() {
            *lease = on_device;
        }
    }

    fn map(
        &mut self,
        group: &GroupState,
        seq: u64,
        rank: usize,
        window: &mut Window,
    ) -> Result<bool, Failed> {
        if !window.route.uses_slots() || self.crane.slots[rank].is_some() {
            return Ok(true);
        }
        let slots = self.crane.find_slots(group, seq, rank, window.route);
        self.crane.slots[rank] = Failed::unless(group, slots)?;
        let is_mapped = self.crane.slots[rank].is_some();
        self.crane.unmapped.retain(|&other| other != rank);
        self.crane.unmapped.extend((!is_mapped).then_some(rank));
        Ok(is_mapped)
    }

    fn carry(&mut self, call: Matched<'_>, stage: Stage, slice: usize) -> Result<bool, Failed> {
        let begun = match stage {
            Stage::Publish => self.begin(&call, stage, slice, None),
            // In place, it may overwrite what is being published.
            Stage::Serve => self.begin(&call, stage, slice, Some((Stage::Publish, slice))),
            Stage::Collect => self.begin(&call, stage, slice, None),
            Stage::Refill => self.begin(&call, Stage::Collect, slice, None).and_then(|()| {
                self.begin(&call, Stage::Publish, slice + DEPTH, Some((Stage::Collect, slice)))
            }),
        };
        Failed::unless(call.group, begun).map(|()| false)
    }

    fn next_ended(
        &mut self,
        group: &GroupState,
        seq: u64,
    ) -> Result<Option<(Stage, usize)>, Failed> {
        for queue in &mut self.crane.under_way {
            let Some(&Begun { stage, slice, ref event, began }) = queue.front() else { continue };
            if Failed::unless(group, event.is_reached())? {
                queue.pop_front();
                if let Some(began) = began {
                    group.flight_recorder.end_stage(began, (seq, stage.name()), Some(slice), None);
                }
                return Ok(Some((stage, slice)));
            }
        }
        Ok(None)
    }

    fn is_idle(&self) -> bool {
        self.crane.is_idle()
    }
}

fn stream_role_of(stage: Stage) -> StreamRole {
    match stage {
        Stage::Publish => StreamRole::Publish,
        Stage::Serve => StreamRole::Serve,
        Stage::Collect | Stage::Refill => StreamRole::Collect,
    }
}

impl Lift<'_> {
    /// Queues a stage of a slice, behind the stage `after` unless that has ended.
    fn begin(
        &mut self,
        call: &Matched<'_>,
        stage: Stage,
        slice: usize,
        after: Option<(Stage, usize)>,
    ) -> Result<()> {
        let stream = self.crane.device.stream_for(stream_role_of(stage));
        let began = call.group.flight_recorder.begin_stage();
        let mut under_way = self.crane.under_way.iter().flatten();
        if let Some(earlier) = under_way.find(|begun| Some((begun.stage, begun.slice)) == after) {
            stream.wait(&earlier.event)?;
        }
        let queued = call.plan.steps(stage, slice, |step| self.queue(call, step, &stream));
        // Also after an error, since earlier steps are under way.
        let begun = Begun { stage, slice, event: stream.seal()?, began };
        self.crane.under_way[stream_role_of(stage) as usize].push_back(begun);
        queued
    }

    fn queue(&self, call: &Matched<'_>, step: Step, stream: &Stream) -> Result<()> {
        let (rank, DeviceOperands { input, output, .. }) = (call.group.rank, self.operands);
        let slot = |owner: usize, piece: Piece| {
            let slots =
                DeviceSpan::of_extent(self.crane.slots[owner].as_ref().ok_or_else(no_slots)?);
            slots.part(call.plan.slot_offset(owner, piece), piece.len)
        };
        let input_of = |owner, piece: Piece| match owner == rank {
            true => input.part(piece.at, piece.len),
            false => slot(owner, piece),
        };
        match step {
            Step::Publish(piece) => input_of(rank, piece)?.copy_to(slot(rank, piece)?, stream),
            Step::Fetch { owner, piece, to } => {
                input_of(owner, piece)?.copy_to(output.part(to, piece.len)?, stream)
            }
            Step::Collect(piece) => {
                slot(rank, piece)?.copy_to(output.part(piece.at, piece.len)?, stream)
            }
            Step::Refill(..) => unreachable!("`carry` makes two stages of a refill"),
            Step::Fold { piece, to } => {
                let owners = 0..call.group.size();
                let sources =
                    owners.map(|owner| input_of(owner, piece)).collect::<Result<Vec<_>>>()?;
                let returned =
                    call.group.others().filter(|&owner| call.plan.returns.include(owner));
                let own = to.map(|to| output.part(to, piece.len));
                let dests = own.into_iter().chain(returned.map(|owner| slot(owner, piece)));
                let signature = call.call.signature;
                let rule = (signature.dtype(), signature.op().ok_or_else(no_slots)?);
                let dests = dests.collect::<Result<Vec<_>>>()?;
                DeviceSpan::fold(rule, &sources, &call.folder.factors, &dests, stream)
            }
        }
    }
}
