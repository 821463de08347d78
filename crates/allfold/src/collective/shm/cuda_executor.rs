//! Runs the stages of a one-host collective on a GPU.
//!
//! Publishing, serving and collecting each have a CUDA stream. Events order them where one stage
//! reads what another overwrites. The protocol between ranks is the same as on the CPU: a rank
//! raises its count once the stage's event has been reached, and its peers then queue the work that
//! depends on it.

use std::collections::VecDeque;

use allfold_proto::call::Checked;
use allfold_proto::shm::tuning::{DEPTH, LEAST_DEVICE_PIECE, LONGEST_DEVICE_PIECE};
use allfold_proto::shm::{Piece, Plan, SliceStage, Step, tuning};

use super::executor::{Executor, MatchedCall};
use super::route::{PeerAccessOffer, Route, Window};
use crate::device::{CudaEvent, CudaStream, Device, Extent, StreamRole};
use crate::error::{Error, Result};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::operands::DeviceOperands;
use crate::memory::{DeviceSpan, StagingLease};
use crate::transport::{PeerDevicePool, TrafficClass};

/// The GPU resources of one call, which are kept from one poll to the next.
pub(crate) struct CudaState {
    device: Device,
    /// This rank's slots in its device pool. They are held here until it is known whether every
    /// peer can access them.
    lease: Option<StagingLease>,
    /// Whether all ranks have said that they can access each other's device pools.
    uses_device_pools: bool,
    /// Where each rank's slots begin.
    slots: Vec<Option<Extent>>,
    /// As of the last poll: whether the device pool was being allocated, and the ranks whose slots
    /// were being mapped or pinned.
    lacks_device_pool: bool,
    unmapped: Vec<usize>,
    /// The stages that are queued on each of the three streams, oldest first.
    in_flight: [VecDeque<InFlightStage>; 3],
}

struct InFlightStage {
    stage: SliceStage,
    slice: usize,
    event: CudaEvent,
    /// The start time for the flight recorder, if it records stages.
    began: Option<u64>,
}

/// The CUDA executor: a call's GPU resources, together with its buffers.
pub(crate) struct CudaExecutor<'a> {
    pub cuda_state: &'a mut CudaState,
    pub operands: DeviceOperands<'a>,
}

impl CudaState {
    pub fn new(group: &GroupState, device: Device) -> Self {
        let slots = vec![None; group.size()];
        let (unmapped, in_flight) = Default::default();
        Self {
            device,
            lease: None,
            uses_device_pools: false,
            slots,
            lacks_device_pool: false,
            unmapped,
            in_flight,
        }
    }

    /// Whether the device pool is still being allocated. The call is not posted until it is there.
    pub fn awaits_device_pool(&mut self, group: &GroupState) -> bool {
        self.lacks_device_pool = group.size() > 1 && group.context.awaits_device_pool(self.device);
        self.lacks_device_pool
    }

    /// Returns this rank's offer. If the rank has input for others (`columns` is `Some`), this
    /// leases slots in the device pool, provided that any are free.
    pub fn offer(
        &mut self,
        group: &GroupState,
        call: &Checked,
        columns: Option<usize>,
    ) -> PeerAccessOffer {
        let mut lease_slots = |columns: usize| {
            let device_pool = group.context.device_pool_on(self.device)?;
            // A longer piece than the longest block would take room from other groups for nothing.
            let longest = Plan::longest_block(call, columns, group.size());
            let best = longest.min(LONGEST_DEVICE_PIECE).next_multiple_of(LEAST_DEVICE_PIECE);
            let [want, least] = [best, LEAST_DEVICE_PIECE].map(|piece| DEPTH * columns * piece);
            let lease = self.lease.insert(device_pool.pool.lease(want, least)?);
            group.others().for_each(|rank| device_pool.export_to(&group.peers[rank]));
            Some((lease.offset(), tuning::piece_within(lease.bytes(), columns).min(best)))
        };
        PeerAccessOffer { slots: columns.and_then(&mut lease_slots), gpu_id: self.device.gpu_id() }
    }

    pub fn is_idle(&self) -> bool {
        let is_set_up = !self.lacks_device_pool && self.unmapped.is_empty();
        is_set_up && self.in_flight.iter().all(VecDeque::is_empty)
    }

    /// The events that a failed call must wait for before it releases any memory.
    pub fn unfinished(&self) -> Vec<CudaEvent> {
        let last = self.in_flight.iter().filter_map(VecDeque::back);
        last.map(|begun| begun.event.clone()).collect()
    }

    /// Maps the device pools that peers offer, and returns whether this rank can use them all.
    /// `None` while one is still being mapped.
    fn map_device_pools(&mut self, group: &GroupState, seq: u64) -> Result<Option<bool>> {
        let mut are_usable = true;
        self.unmapped.clear();
        for rank in group.others() {
            let PeerAccessOffer { gpu_id, slots: Some(_) } =
                PeerAccessOffer::of(group.mailboxes[rank].cell(seq))
            else {
                continue;
            };
            match group.peers[rank].device_pools.map(
                gpu_id.ordinal(),
                self.device,
                &group.context.background_worker,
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
                let ordinal = PeerAccessOffer::of(mailbox.cell(seq)).gpu_id.ordinal();
                (
                    peer.device_pools
                        .map(ordinal, self.device, &group.context.background_worker)?
                        .mapped(),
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

impl Executor for CudaExecutor<'_> {
    const LONGEST_PIECE: usize = LONGEST_DEVICE_PIECE;

    /// The driver may report peer access that then does not work, and only a rank itself learns
    /// whether its mappings succeed. So each rank posts its answer, and the call uses device pools
    /// only if all ranks can.
    fn agree_on_routes(&mut self, group: &GroupState, seq: u64) -> Result<bool, Failed> {
        let cells = group.mailboxes.iter().map(|mailbox| mailbox.cell(seq));
        let offers = cells.clone().map(PeerAccessOffer::of);
        if offers.clone().all(|offer| offer.slots.is_none())
            || !self.cuda_state.device.are_linked(offers.map(|offer| offer.gpu_id))
        {
            return Ok(true);
        }
        if PeerAccessOffer::answer_in(group.mailbox().cell(seq), seq).is_none() {
            let Some(answer) =
                Failed::or_abort(group, self.cuda_state.map_device_pools(group, seq))?
            else {
                return Ok(false);
            };
            PeerAccessOffer::post_answer(group.mailbox().cell(seq), seq, answer);
            group.notify_all(TrafficClass::Collectives);
        }
        let mut answers = cells.map(|cell| PeerAccessOffer::answer_in(cell, seq));
        let agreed = answers.try_fold(true, |all, answer| Some(all & answer?));
        self.cuda_state.uses_device_pools = agreed == Some(true);
        Ok(agreed.is_some())
    }

    fn reroute(
        &mut self,
        group: &GroupState,
        seq: u64,
        windows: &mut [Window],
        lease: &mut Option<StagingLease>,
    ) {
        let offers = group.mailboxes.iter().map(|mailbox| PeerAccessOffer::of(mailbox.cell(seq)));
        let on_device = self.cuda_state.lease.take();
        if !self.cuda_state.uses_device_pools {
            return;
        }
        for (window, offer) in windows.iter_mut().zip(offers) {
            if let Some((offset, piece)) = offer.slots {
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
        if !window.route.uses_slots() || self.cuda_state.slots[rank].is_some() {
            return Ok(true);
        }
        let slots = self.cuda_state.find_slots(group, seq, rank, window.route);
        self.cuda_state.slots[rank] = Failed::or_abort(group, slots)?;
        let is_mapped = self.cuda_state.slots[rank].is_some();
        self.cuda_state.unmapped.retain(|&other| other != rank);
        self.cuda_state.unmapped.extend((!is_mapped).then_some(rank));
        Ok(is_mapped)
    }

    fn start_stage(
        &mut self,
        call: MatchedCall<'_>,
        stage: SliceStage,
        slice: usize,
    ) -> Result<bool, Failed> {
        let begun = match stage {
            SliceStage::Publish => self.begin(&call, stage, slice, None),
            // In an in-place call, serving may overwrite input that is still being published.
            SliceStage::Serve => {
                self.begin(&call, stage, slice, Some((SliceStage::Publish, slice)))
            }
            SliceStage::Collect => self.begin(&call, stage, slice, None),
            SliceStage::Refill => {
                self.begin(&call, SliceStage::Collect, slice, None).and_then(|()| {
                    self.begin(
                        &call,
                        SliceStage::Publish,
                        slice + DEPTH,
                        Some((SliceStage::Collect, slice)),
                    )
                })
            }
        };
        Failed::or_abort(call.group, begun).map(|()| false)
    }

    fn next_ended(
        &mut self,
        group: &GroupState,
        seq: u64,
    ) -> Result<Option<(SliceStage, usize)>, Failed> {
        for queue in &mut self.cuda_state.in_flight {
            let Some(&InFlightStage { stage, slice, ref event, began }) = queue.front() else {
                continue;
            };
            if Failed::or_abort(group, event.is_reached())? {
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
        self.cuda_state.is_idle()
    }
}

fn stream_role_of(stage: SliceStage) -> StreamRole {
    match stage {
        SliceStage::Publish => StreamRole::Publish,
        SliceStage::Serve => StreamRole::Serve,
        SliceStage::Collect | SliceStage::Refill => StreamRole::Collect,
    }
}

impl CudaExecutor<'_> {
    /// Queues a stage of a slice, behind the stage `after` unless that has ended.
    fn begin(
        &mut self,
        call: &MatchedCall<'_>,
        stage: SliceStage,
        slice: usize,
        after: Option<(SliceStage, usize)>,
    ) -> Result<()> {
        let stream = self.cuda_state.device.stream_for(stream_role_of(stage));
        let began = call.group.flight_recorder.begin_stage();
        let mut in_flight = self.cuda_state.in_flight.iter().flatten();
        if let Some(earlier) = in_flight.find(|begun| Some((begun.stage, begun.slice)) == after) {
            stream.wait(&earlier.event)?;
        }
        let queued = call.plan.steps(stage, slice, |step| self.queue(call, step, &stream));
        // Record the event even after an error, since earlier steps may be running.
        let begun = InFlightStage { stage, slice, event: stream.record_or_drain()?, began };
        self.cuda_state.in_flight[stream_role_of(stage) as usize].push_back(begun);
        queued
    }

    fn queue(&self, call: &MatchedCall<'_>, step: Step, stream: &CudaStream) -> Result<()> {
        let (rank, DeviceOperands { input, output, .. }) = (call.group.rank, self.operands);
        let slot = |owner: usize, piece: Piece| {
            let slots =
                DeviceSpan::of_extent(self.cuda_state.slots[owner].as_ref().ok_or_else(no_slots)?);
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
                DeviceSpan::fold(rule, &sources, &call.fold_scratch.factors, &dests, stream)
            }
        }
    }
}
