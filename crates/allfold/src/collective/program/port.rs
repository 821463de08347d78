//! Carries out the operations of a collective across hosts: messages become frames in pipes, and
//! reductions become kernel calls.

use std::sync::Arc;

use allfold_kernels::{DType, FoldStage, Op, Reduction};
use allfold_proto::membership::Departure;
use allfold_proto::program::{Area, Batch, Chunk, Compute, Extent, FoldMode, Port};

use super::cuda_executor::CudaProgramExecutor;
use super::fault::Fault;
use crate::device::Device;
use crate::group::GroupState;
use crate::memory::operands::{DeviceOperands, Operands};
use crate::memory::{BadRange, Span, StageScratch, StagingLease, StagingPool};
use crate::transport::{ChannelKind, Frame, Pipe};

/// A slot keeps this much heap memory between calls. Scratch up to this size takes no lease.
const KEPT_SCRATCH_BYTES: usize = 16 << 10;

/// One slice's scratch memory. It comes from the pool, or from the heap if the pool has no room.
#[derive(Default)]
struct Scratch {
    lease: Option<StagingLease>,
    heap: Vec<u8>,
}

impl Scratch {
    fn make_room(&mut self, pool: &Arc<StagingPool>, bytes: usize) {
        if self.lease.as_ref().map_or(self.heap.len(), StagingLease::bytes) >= bytes {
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
struct ScratchSlots {
    on_host: Vec<Scratch>,
    /// Replaces `on_host` during a call on CUDA memory.
    cuda_executor: Option<CudaProgramExecutor>,
}

impl ScratchSlots {
    fn span<'a>(&'a mut self, slot: usize, group: &'a GroupState) -> Result<Span<'a>, BadRange> {
        match &self.cuda_executor {
            Some(cuda_executor) => Ok(cuda_executor.scratch(slot)),
            None => self.on_host[slot].span(group),
        }
    }
}

/// The pipes and scratch memory of one channel, which are kept from call to call.
pub(crate) struct ChannelBuffers {
    pub pipes: Vec<Pipe>,
    /// The ranks on other hosts for which this call's frames may not have left yet.
    pub unflushed: Vec<usize>,
    is_unflushed: Vec<bool>,
    is_corked: bool,
    /// Whether a shared-memory ring was written or read since the local peers were last notified.
    pub owes_notification: bool,
    scratch: ScratchSlots,
    fold_scratch: StageScratch,
}

impl ChannelBuffers {
    pub fn new(group: &GroupState, channel_kind: ChannelKind, depth: usize) -> Self {
        Self {
            pipes: group.pipes(channel_kind),
            unflushed: Vec::new(),
            is_unflushed: vec![false; group.size()],
            is_corked: false,
            owes_notification: false,
            scratch: ScratchSlots {
                on_host: (0..depth).map(|_| Scratch::default()).collect(),
                cuda_executor: None,
            },
            fold_scratch: StageScratch::default(),
        }
    }

    /// Removes from `unflushed` the ranks for which `is_flushed` returns true.
    pub fn forget_flushed(&mut self, is_flushed: impl Fn(usize, &Pipe) -> bool) {
        self.unflushed.retain(|&rank| {
            self.is_unflushed[rank] = !is_flushed(rank, &self.pipes[rank]);
            self.is_unflushed[rank]
        });
    }

    /// Continues this call's unfinished writes to other hosts.
    pub fn flush(&self) {
        let data_connections = self.unflushed.iter().filter_map(|&rank| self.pipes[rank].remote());
        data_connections.for_each(|(data_connection, id)| data_connection.flush(id));
    }

    pub fn begin_on_device(&mut self, device: Device) {
        self.scratch.cuda_executor =
            Some(CudaProgramExecutor::new(device, self.scratch.on_host.len()));
    }

    pub fn cuda_executor_mut(&mut self) -> Option<&mut CudaProgramExecutor> {
        self.scratch.cuda_executor.as_mut()
    }

    pub fn cuda_executor(&self) -> Option<&CudaProgramExecutor> {
        self.scratch.cuda_executor.as_ref()
    }

    pub fn free_scratch(&mut self) {
        self.scratch.cuda_executor = None;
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
    /// The call's digest, with its number mixed in. Every frame carries it, so that the receiver
    /// notices if the sender is in a different call.
    pub call_tag: u64,
}

fn locate<'a>(
    extent: Extent,
    operands: Operands<'a>,
    scratch: Span<'a>,
) -> Result<Span<'a>, BadRange> {
    let area = match extent.area {
        Area::Input => operands.input,
        Area::Output => operands.output,
        Area::Scratch => scratch,
        Area::DevicePool | Area::Loan(_) => return Err(BadRange),
    };
    area.part(extent.at, extent.len)
}

impl Port for ProgramPort<'_> {
    type Error = Fault;

    fn open(&mut self, slot: usize, scratch_bytes: usize) -> Result<bool, Fault> {
        let ScratchSlots { on_host, cuda_executor } = &mut self.channel_buffers.scratch;
        if let Some(cuda_executor) = cuda_executor {
            return Ok(cuda_executor.open(slot, scratch_bytes)?);
        }
        on_host[slot].make_room(&self.group.context.pool, scratch_bytes);
        Ok(true)
    }

    fn send(
        &mut self,
        peer: usize,
        slice: usize,
        slot: usize,
        from: Extent,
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
            Frame { words: [self.call_tag, slice as u64, from.len as u64], ..Frame::default() };
        let has_left = || self.group.departure(peer).is_some_and(Departure::has_left);
        let is_taken = match pipe.remote() {
            // Drop a frame for a peer that has left. The peer may have forgotten the group, and
            // would then keep the frame for a group that has yet to form.
            Some(_) if self.group.has_absent_member() && has_left() => true,
            Some((data_connection, id)) if channel_buffers.is_corked && slice == 0 => {
                data_connection.write_corked(id, frame, body)?
            }
            _ => pipe.write(mailboxes, frame, body)?,
        };
        if !is_taken {
            return Ok(None);
        }
        if pipe.local_rank().is_some() {
            channel_buffers.owes_notification = true;
        } else if !std::mem::replace(&mut channel_buffers.is_unflushed[peer], true) {
            channel_buffers.unflushed.push(peer);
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
        let [call_tag, slice, left] = frame.words;
        if call_tag != self.call_tag {
            return Err(Fault::CallsDiffer);
        }
        Ok(Some(Chunk {
            slice: slice as usize,
            left: left as usize,
            len: frame.body_bytes as usize,
        }))
    }

    fn receive(&mut self, peer: usize, slot: usize, to: Extent) -> Result<bool, Fault> {
        let channel_buffers = &mut *self.channel_buffers;
        let to = locate(to, self.operands, channel_buffers.scratch.span(slot, self.group)?)?;
        channel_buffers.owes_notification |= channel_buffers.pipes[peer].local_rank().is_some();
        Ok(channel_buffers.pipes[peer].read(&self.group.mailboxes, to)?)
    }

    fn compute(&mut self, slot: usize, compute: &Compute, sources: &[Extent]) -> Result<(), Fault> {
        let (scratch, operands) =
            (self.channel_buffers.scratch.span(slot, self.group)?, self.operands);
        let span = move |extent: Extent| locate(extent, operands, scratch);
        match *compute {
            Compute::Copy { from, to } => span(from)?.copy_to(span(to)?)?,
            Compute::Fill(extent, word) => span(extent)?.fill(word)?,
            Compute::Fold { sources: ref range, to, mode } => {
                let (reduction, stage) = match mode {
                    FoldMode::Call(stage) => (self.reduction.ok_or(BadRange)?, stage),
                    FoldMode::LocalPeers { .. } => return Err(Fault::BadRange),
                    FoldMode::Xor => (
                        Reduction { dtype: DType::U8, op: Op::Xor, ranks: 1 },
                        FoldStage::default(),
                    ),
                };
                let sources = sources[range.clone()].iter().copied().map(span);
                self.channel_buffers.fold_scratch.run(
                    (reduction, stage),
                    self.group.map.host_sizes(),
                    sources,
                    span(to)?,
                )?;
            }
            Compute::Verify(extent) => {
                let mut word = [0u64];
                span(extent)?.copy_to(Span::of_mut(&mut word))?;
                if word != [0] {
                    return Err(Fault::CallsDiffer);
                }
            }
        }
        Ok(())
    }

    fn launch(&mut self, slot: usize, batch: Batch<'_>) -> Result<bool, Fault> {
        let (cuda_executor, operands) = self
            .channel_buffers
            .scratch
            .cuda_executor
            .as_mut()
            .zip(self.on_device)
            .ok_or(BadRange)?;
        cuda_executor.launch((self.group, slot), batch, operands, self.reduction)
    }
}
