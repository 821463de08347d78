//! Turns the messages and folds of a collective across hosts into frames and kernels.

use std::sync::Arc;

use allfold_kernels::{DType, Op, Reduction, Stage};
use allfold_proto::membership::Departure;
use allfold_proto::program::{Area, Batch, Chunk, Compute, Differs, Mix, Place, Port};

use super::cuda_executor::Pager;
use crate::collective::shm::cpu_executor::Operands;
use crate::collective::shm::cuda_executor::DeviceOperands;
use crate::device::Device;
use crate::error::Error;
use crate::group::GroupState;
use crate::memory::{BadRange, Lease, Pool, Span, StageFolder};
use crate::transport::{Frame, Pipe, Track};

/// A slot keeps this much of the heap between calls, and takes no lease for it.
const KEPT_SCRATCH_BYTES: usize = 16 << 10;

pub(crate) enum Fault {
    Differs,
    BadRange,
    Device(Error),
}

impl From<Differs> for Fault {
    fn from(_: Differs) -> Self {
        Self::Differs
    }
}

impl From<BadRange> for Fault {
    fn from(_: BadRange) -> Self {
        Self::BadRange
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Device(error)
    }
}

/// One slice's memory. It comes from the pool, or from the heap while that is taken.
#[derive(Default)]
struct Scratch {
    lease: Option<Lease>,
    heap: Vec<u8>,
}

impl Scratch {
    fn make_room(&mut self, pool: &Arc<Pool>, bytes: usize) {
        if self.lease.as_ref().map_or(self.heap.len(), Lease::bytes) >= bytes {
            return;
        }
        self.lease = None;
        if bytes > KEPT_SCRATCH_BYTES {
            self.lease = pool.lease(bytes, bytes);
        }
        if self.lease.is_none() {
            self.heap.resize(bytes.max(KEPT_SCRATCH_BYTES), 0);
        }
    }

    fn span<'a>(&'a mut self, group: &'a GroupState) -> Result<Span<'a>, BadRange> {
        match &self.lease {
            Some(lease) => group.context.me.memory().part(lease.offset(), lease.bytes()),
            None => Ok(Span::of_mut(&mut self.heap)),
        }
    }
}

/// The slots of a call.
struct Slots {
    on_host: Vec<Scratch>,
    /// Stands in for them during a call on CUDA memory.
    pager: Option<Pager>,
}

impl Slots {
    fn span<'a>(&'a mut self, slot: usize, group: &'a GroupState) -> Result<Span<'a>, BadRange> {
        match &self.pager {
            Some(pager) => Ok(pager.scratch(slot)),
            None => self.on_host[slot].span(group),
        }
    }
}

/// What a port keeps from call to call.
pub(crate) struct ChannelBuffers {
    pub pipes: Vec<Pipe>,
    /// The ranks on other hosts for which this call's frames may not have left yet.
    pub unsettled: Vec<usize>,
    is_unsettled: Vec<bool>,
    is_corked: bool,
    /// Whether a ring has moved since the bells were last rung.
    pub owes_ring: bool,
    scratch: Slots,
    folder: StageFolder,
}

impl ChannelBuffers {
    pub fn new(group: &GroupState, track: Track, depth: usize) -> Self {
        Self {
            pipes: group.pipes(track),
            unsettled: Vec::new(),
            is_unsettled: vec![false; group.size()],
            is_corked: false,
            owes_ring: false,
            scratch: Slots {
                on_host: (0..depth).map(|_| Scratch::default()).collect(),
                pager: None,
            },
            folder: StageFolder::default(),
        }
    }

    /// Forgets the unsettled ranks for which `is_settled`.
    pub fn settle(&mut self, is_settled: impl Fn(usize, &Pipe) -> bool) {
        self.unsettled.retain(|&rank| {
            self.is_unsettled[rank] = !is_settled(rank, &self.pipes[rank]);
            self.is_unsettled[rank]
        });
    }

    /// Goes on with what is left of this call's writes to other hosts.
    pub fn flush(&self) {
        let wires = self.unsettled.iter().filter_map(|&rank| self.pipes[rank].far());
        wires.for_each(|(wire, id)| wire.flush(id));
    }

    pub fn begin_paging(&mut self, device: Device) {
        self.scratch.pager = Some(Pager::new(device, self.scratch.on_host.len()));
    }

    pub fn pager_mut(&mut self) -> Option<&mut Pager> {
        self.scratch.pager.as_mut()
    }

    pub fn pager(&self) -> Option<&Pager> {
        self.scratch.pager.as_ref()
    }

    pub fn free_scratch(&mut self) {
        self.scratch.pager = None;
        for scratch in &mut self.scratch.on_host {
            scratch.lease = None;
            scratch.heap.truncate(KEPT_SCRATCH_BYTES);
            scratch.heap.shrink_to(KEPT_SCRATCH_BYTES);
        }
    }
}

pub(crate) struct ProgramPort<'a> {
    pub group: &'a GroupState,
    pub channel_buffers: &'a mut ChannelBuffers,
    pub operands: Operands<'a>,
    pub on_device: Option<DeviceOperands<'a>>,
    pub reduction: Option<Reduction>,
    /// The call's digest, with its number mixed in.
    pub stamp: u64,
}

fn locate<'a>(
    place: Place,
    operands: Operands<'a>,
    scratch: Span<'a>,
) -> Result<Span<'a>, BadRange> {
    let area = match place.area {
        Area::Input => operands.input,
        Area::Output => operands.output,
        Area::Scratch => scratch,
        Area::DevicePool | Area::Loan(_) => return Err(BadRange),
    };
    area.part(place.at, place.len)
}

impl Port for ProgramPort<'_> {
    type Error = Fault;

    fn open(&mut self, slot: usize, scratch_bytes: usize) -> Result<bool, Fault> {
        let Slots { on_host, pager } = &mut self.channel_buffers.scratch;
        if let Some(pager) = pager {
            return Ok(pager.open(slot, scratch_bytes)?);
        }
        on_host[slot].make_room(&self.group.context.pool, scratch_bytes);
        Ok(true)
    }

    fn send(
        &mut self,
        peer: usize,
        slice: usize,
        slot: usize,
        from: Place,
    ) -> Result<Option<usize>, Fault> {
        let (channel_buffers, mailboxes) = (&mut *self.channel_buffers, &self.group.mailboxes);
        let pipe = &mut channel_buffers.pipes[peer];
        let len = from.len.min(pipe.chunk_bytes(mailboxes));
        let body = locate(
            from.part(0..len),
            self.operands,
            channel_buffers.scratch.span(slot, self.group)?,
        )?;
        let frame =
            Frame { words: [self.stamp, slice as u64, from.len as u64], ..Frame::default() };
        let has_left = || self.group.departure(peer).is_some_and(Departure::has_left);
        let is_taken = match pipe.far() {
            // It may have forgotten the group, and would keep the frame for one that is to come.
            Some(_) if self.group.is_alarmed() && has_left() => true,
            Some((wire, id)) if channel_buffers.is_corked && slice == 0 => {
                wire.hold(id, frame, body)?
            }
            _ => pipe.write(mailboxes, frame, body)?,
        };
        if !is_taken {
            return Ok(None);
        }
        if pipe.local_rank().is_some() {
            channel_buffers.owes_ring = true;
        } else if !std::mem::replace(&mut channel_buffers.is_unsettled[peer], true) {
            channel_buffers.unsettled.push(peer);
        }
        Ok(Some(len))
    }

    fn cork(&mut self, is_corked: bool) {
        self.channel_buffers.is_corked = is_corked;
        if !is_corked {
            self.channel_buffers.flush();
        }
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Chunk>, Fault> {
        let Some(frame) = self.channel_buffers.pipes[peer].peek(&self.group.mailboxes)? else {
            return Ok(None);
        };
        let [stamp, slice, left] = frame.words;
        if stamp != self.stamp {
            return Err(Fault::Differs);
        }
        Ok(Some(Chunk {
            slice: slice as usize,
            left: left as usize,
            len: frame.body_bytes as usize,
        }))
    }

    fn receive(&mut self, peer: usize, slot: usize, to: Place) -> Result<bool, Fault> {
        let channel_buffers = &mut *self.channel_buffers;
        let to = locate(to, self.operands, channel_buffers.scratch.span(slot, self.group)?)?;
        channel_buffers.owes_ring |= channel_buffers.pipes[peer].local_rank().is_some();
        Ok(channel_buffers.pipes[peer].read(&self.group.mailboxes, to)?)
    }

    fn compute(&mut self, slot: usize, compute: &Compute, sources: &[Place]) -> Result<(), Fault> {
        let (scratch, operands) =
            (self.channel_buffers.scratch.span(slot, self.group)?, self.operands);
        let span = move |place: Place| locate(place, operands, scratch);
        match *compute {
            Compute::Copy { from, to } => span(from)?.copy_to(span(to)?)?,
            Compute::Fill(place, word) => span(place)?.fill(word)?,
            Compute::Fold { sources: ref range, to, mix } => {
                let (reduction, stage) = match mix {
                    Mix::Call(stage) => (self.reduction.ok_or(BadRange)?, stage),
                    Mix::LocalPeers { .. } => return Err(Fault::BadRange),
                    Mix::Xor => {
                        (Reduction { dtype: DType::U8, op: Op::Xor, ranks: 1 }, Stage::default())
                    }
                };
                let sources = sources[range.clone()].iter().copied().map(span);
                self.channel_buffers.folder.run(
                    (reduction, stage),
                    self.group.map.host_sizes(),
                    sources,
                    span(to)?,
                )?;
            }
            Compute::Verify(place) => {
                let mut word = [0u64];
                span(place)?.copy_to(Span::of_mut(&mut word))?;
                if word != [0] {
                    return Err(Fault::Differs);
                }
            }
        }
        Ok(())
    }

    fn launch(&mut self, slot: usize, batch: Batch<'_>) -> Result<bool, Fault> {
        let (pager, operands) =
            self.channel_buffers.scratch.pager.as_mut().zip(self.on_device).ok_or(BadRange)?;
        pager.launch((self.group, slot), batch, operands, self.reduction)
    }
}
