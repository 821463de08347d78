//! Runs the copies and reductions of a collective across hosts on a GPU, and owns their slots.
//!
//! Each slice has pinned scratch memory. If the ranks of the host are *linked*, which means that
//! they can access each other's GPU memory, the slice also has a slot in the device pool of each
//! rank that lends data to the others.

use allfold_kernels::Reduction;
use allfold_proto::program::{Area, Batch, Compute, Extent, FoldMode};

use super::fault::Fault;
use super::peer_access::LocalPeer;
use crate::device::{CudaEvent, CudaStream, Device, StreamRole};
use crate::error::Result;
use crate::group::GroupState;
use crate::memory::operands::DeviceOperands;
use crate::memory::{BadRange, DeviceSpan, PinnedBuffer, Span, StagingLease};

pub(crate) struct CudaProgramExecutor {
    /// Each slot's scratch, and whether a batch has been launched on it and not seen to end.
    slots: Vec<(PinnedBuffer, bool)>,
    /// This rank's slots in its device pool.
    pub lease: Option<StagingLease>,
    /// By local rank. It is empty unless the ranks are linked.
    pub local_peers: Vec<LocalPeer>,
}

/// The memory that the jobs of one batch refer to.
struct BatchMemory<'a> {
    group: &'a GroupState,
    operands: DeviceOperands<'a>,
    local_peers: &'a [LocalPeer],
    batch: Batch<'a>,
    /// The pinned scratch, as the host and the device see it.
    scratch: (Span<'a>, DeviceSpan<'a>),
}

impl CudaProgramExecutor {
    pub fn new(device: Device, depth: usize) -> Self {
        let slots = (0..depth).map(|_| (PinnedBuffer::new(device), false)).collect();
        Self { slots, lease: None, local_peers: Vec::new() }
    }

    /// Gives the slot to a new slice. Returns false while its scratch is being pinned.
    pub fn open(&mut self, slot: usize, scratch_bytes: usize) -> Result<bool> {
        self.slots[slot].0.make_room(scratch_bytes)
    }

    pub fn scratch(&self, slot: usize) -> Span<'_> {
        self.slots[slot].0.span()
    }

    /// Returns whether the batch has ended. If not, it is called again.
    pub fn launch(
        &mut self,
        (group, slot): (&GroupState, usize),
        batch: Batch<'_>,
        operands: DeviceOperands<'_>,
        reduction: Option<Reduction>,
    ) -> Result<bool, Fault> {
        let (pinned_buffer, is_launched) = &mut self.slots[slot];
        if !std::mem::replace(is_launched, true) {
            pinned_buffer.queue(stream_role_of(batch), |scratch, stream| {
                let memory =
                    BatchMemory { group, operands, local_peers: &self.local_peers, batch, scratch };
                batch.jobs.iter().try_for_each(|job| memory.queue(job, reduction, stream))
            })?;
        }
        *is_launched = !pinned_buffer.is_idle()?;
        Ok(!*is_launched)
    }

    /// Whether the GPU had work to do for any slot, as of the last poll.
    pub fn is_busy(&self) -> bool {
        self.slots.iter().any(|(pinned_buffer, _)| pinned_buffer.is_busy())
    }

    pub fn unfinished(&self) -> Vec<CudaEvent> {
        self.slots.iter().filter_map(|(pinned_buffer, _)| pinned_buffer.unfinished()).collect()
    }
}

/// Each stage has a stream, so that those of different slices overlap.
fn stream_role_of(batch: Batch<'_>) -> StreamRole {
    let reads_input =
        |job: &Compute| matches!(job, Compute::Copy { from, .. } if from.area == Area::Input);
    if batch.jobs.iter().any(|job| matches!(job, Compute::Fold { .. })) {
        StreamRole::Serve
    } else if batch.jobs.iter().all(reads_input) {
        StreamRole::Publish
    } else {
        StreamRole::Collect
    }
}

impl<'a> BatchMemory<'a> {
    fn queue(
        &self,
        job: &Compute,
        reduction: Option<Reduction>,
        stream: &CudaStream,
    ) -> Result<(), Fault> {
        match *job {
            Compute::Copy { from, to } => Ok(self.span(from)?.copy_to(self.span(to)?, stream)?),
            Compute::Fold { ref sources, to, mode } => {
                let sources = self.batch.sources[sources.clone()].iter();
                let sources = sources.map(|&it| self.span(it)).collect::<Result<Vec<_>, _>>()?;
                let reduction = reduction.ok_or(BadRange)?;
                let rule = (reduction.dtype, reduction.op_on_host());
                let factors: Vec<_> =
                    self.local_peers.iter().map(|local_peer| local_peer.factor).collect();
                let fold = match mode {
                    FoldMode::LocalPeers { to_f32: true } => DeviceSpan::fold_to_f32,
                    _ => DeviceSpan::fold,
                };
                Ok(fold(rule, &sources, &factors, &[self.span(to)?], stream)?)
            }
            Compute::Fill(..) | Compute::Verify(_) => unreachable!("the host does these"),
        }
    }

    fn span(&self, extent: Extent) -> Result<DeviceSpan<'a>, Fault> {
        let area = match extent.area {
            Area::Input => self.operands.input,
            Area::Output => self.operands.output,
            Area::Scratch => self.scratch.1,
            Area::DevicePool => self.slot_of(self.group.rank)?,
            Area::Loan(index) => {
                let (loan, mut word) = (self.batch.loans[index as usize], [0u64]);
                let told = self.scratch.0.part(loan.word.at, loan.word.len)?;
                told.copy_to(Span::of_mut(&mut word))?;
                self.slot_of(loan.lender)?.part(loan.offset(word[0])?, loan.len)?
            }
        };
        Ok(area.part(extent.at, extent.len)?)
    }

    /// The slice's slot in the device pool of a rank on this host.
    fn slot_of(&self, rank: usize) -> Result<DeviceSpan<'a>, Fault> {
        let LocalPeer { slots, slot_bytes, .. } =
            &self.local_peers[self.group.map.local_rank_of(rank)];
        let start = self.batch.device_pool_slot.saturating_mul(*slot_bytes);
        Ok(DeviceSpan::of_extent(slots.as_ref().ok_or(BadRange)?).part(start, *slot_bytes)?)
    }
}
