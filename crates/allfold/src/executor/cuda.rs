//! The executor for CUDA memory. Its scratch is pinned host memory, which the GPU and the CPU can
//! both use. It queues the GPU's jobs on a stream, and polls an event to see them end. The jobs
//! that touch only scratch run on the CPU, in their turn.

use allfold_kernels::Reduction;
use allfold_proto::program::{Area, Extent, FoldMode, Job};

use super::cpu::{JobScratch, run_job};
use super::interface::{Batch, Executor, Fault};
use crate::device::{CudaEvent, CudaStream, Device};
use crate::memory::{BadRange, DeviceSpan, PinnedBuffer, Span};

pub(crate) struct CudaExecutor {
    scratch: PinnedBuffer,
    /// How many jobs of the current batch have been queued or run.
    started: usize,
    job_scratch: JobScratch,
}

impl CudaExecutor {
    pub fn new(device: Device) -> Self {
        Self { scratch: PinnedBuffer::new(device), started: 0, job_scratch: Default::default() }
    }

    /// Whether the last poll found the GPU at work, or the scratch being pinned.
    pub fn is_busy(&self) -> bool {
        self.scratch.is_busy()
    }

    /// The event that a failed call has to wait for, before it releases its buffers.
    pub fn unfinished(&self) -> Option<CudaEvent> {
        self.scratch.unfinished()
    }
}

impl Executor for CudaExecutor {
    type Span<'a> = DeviceSpan<'a>;

    fn reserve(&mut self, bytes: usize) -> Result<bool, Fault> {
        Ok(self.scratch.make_room(bytes)?)
    }

    fn scratch(&mut self) -> Span<'_> {
        self.scratch.span()
    }

    fn run<'a>(
        &mut self,
        batch: Batch<'_>,
        locate: impl Fn(Extent) -> Result<DeviceSpan<'a>, Fault>,
    ) -> Result<bool, Fault> {
        while self.scratch.is_idle()? {
            let rest = batch.jobs.get(self.started..).ok_or(BadRange)?;
            let on_device = rest.iter().take_while(|job| job.needs_device()).count();
            match rest.first() {
                None => {
                    self.started = 0;
                    return Ok(true);
                }
                Some(job) if on_device == 0 => {
                    let scratch = self.scratch.span();
                    let span = |extent: Extent| match extent.area {
                        Area::Scratch => Ok(scratch.part(extent.at, extent.len)?),
                        _ => Err(Fault::BadRange),
                    };
                    run_job(job, batch, &span, &mut self.job_scratch)?;
                }
                Some(_) => self.scratch.queue(|scratch, stream| {
                    let span = |extent: Extent| match extent.area {
                        Area::Scratch => Ok(scratch.part(extent.at, extent.len)?),
                        _ => locate(extent),
                    };
                    rest[..on_device].iter().try_for_each(|job| queue(job, batch, &span, stream))
                })?,
            }
            self.started += on_device.max(1);
        }
        Ok(false)
    }
}

fn queue<'a>(
    job: &Job,
    batch: Batch<'_>,
    span: &impl Fn(Extent) -> Result<DeviceSpan<'a>, Fault>,
    stream: &CudaStream,
) -> Result<(), Fault> {
    match *job {
        Job::Copy { from, to } => Ok(span(from)?.copy_to(span(to)?, stream)?),
        Job::Fold { ref sources, to, mode: FoldMode::OnDevice { to_f32 } } => {
            let sources = batch.sources[sources.clone()].iter().map(|&source| span(source));
            let sources = sources.collect::<Result<Vec<_>, _>>()?;
            let reduction @ Reduction { dtype, .. } = batch.reduction.ok_or(BadRange)?;
            let rule = (dtype, reduction.op_among(sources.len()));
            Ok(DeviceSpan::fold(rule, &sources, batch.factors, (span(to)?, to_f32), stream)?)
        }
        _ => Err(Fault::BadRange),
    }
}
