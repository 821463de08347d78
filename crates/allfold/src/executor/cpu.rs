//! The executor for host memory. It runs each job to its end on the calling thread.

use std::sync::Arc;

use allfold_kernels::{DType, FoldStage, Op, Reduction};
use allfold_proto::program::{Area, Extent, FoldMode, Job};

use super::interface::{Batch, Executor, Fault};
use crate::memory::{BadRange, ScanScratch, Span, StageScratch, StagingLease, StagingPool};
use crate::sys::memory::Segment;

/// An executor keeps this much heap memory between calls. Scratch up to this size takes no lease.
const KEPT_BYTES: usize = 16 << 10;

/// Its scratch comes from the staging pool, or from the heap if there is no room in one.
#[derive(Default)]
pub struct CpuExecutor {
    /// The pool, and the memory that it hands out.
    pool: Option<(Arc<StagingPool>, Segment)>,
    lease: Option<StagingLease>,
    heap: Vec<u8>,
    job_scratch: JobScratch,
}

/// The private memory that jobs keep between calls.
#[derive(Default)]
pub(super) struct JobScratch {
    folds: StageScratch,
    scans: ScanScratch,
}

impl CpuExecutor {
    pub(crate) fn new(pool: &Arc<StagingPool>, memory: Option<&Segment>) -> Self {
        Self { pool: memory.map(|memory| (Arc::clone(pool), memory.clone())), ..Self::default() }
    }

    /// Gives the scratch back, when a call ends.
    pub(crate) fn release(&mut self) {
        self.lease = None;
        self.heap.truncate(KEPT_BYTES);
        self.heap.shrink_to(KEPT_BYTES);
    }

    fn parts(&mut self) -> (Span<'_>, &mut JobScratch) {
        let scratch = match self.lease.as_ref().zip(self.pool.as_ref()) {
            Some((lease, (_, memory))) => {
                Span::of_segment(memory).part(lease.offset(), lease.bytes()).unwrap_or(Span::EMPTY)
            }
            None => Span::of_mut(&mut self.heap),
        };
        (scratch, &mut self.job_scratch)
    }
}

impl Executor for CpuExecutor {
    type Span<'a> = Span<'a>;

    fn reserve(&mut self, bytes: usize) -> Result<bool, Fault> {
        if self.scratch().len() < bytes {
            self.lease = None;
            let pool = self.pool.as_ref().filter(|_| bytes > KEPT_BYTES);
            self.lease = pool.and_then(|(pool, _)| pool.lease(bytes, bytes));
            if self.lease.is_none() {
                self.heap.resize(bytes.max(KEPT_BYTES), 0);
            }
        }
        Ok(true)
    }

    fn scratch(&mut self) -> Span<'_> {
        self.parts().0
    }

    fn run<'a>(
        &mut self,
        batch: Batch<'_>,
        locate: impl Fn(Extent) -> Result<Span<'a>, Fault>,
    ) -> Result<bool, Fault> {
        let (scratch, job_scratch) = self.parts();
        let span = |extent: Extent| match extent.area {
            Area::Scratch => Ok(scratch.part(extent.at, extent.len)?),
            _ => locate(extent),
        };
        batch.jobs.iter().try_for_each(|job| run_job(job, batch, &span, job_scratch))?;
        Ok(true)
    }
}

pub(super) fn run_job<'a>(
    job: &Job,
    batch: Batch<'_>,
    span: &impl Fn(Extent) -> Result<Span<'a>, Fault>,
    job_scratch: &mut JobScratch,
) -> Result<(), Fault> {
    match *job {
        Job::Copy { from, to } => span(from)?.copy_to(span(to)?)?,
        Job::Fill(extent, word) => span(extent)?.fill(word)?,
        Job::Fold { ref sources, to, mode } => {
            let rule = match mode {
                FoldMode::Call(stage) => (batch.reduction.ok_or(BadRange)?, stage),
                FoldMode::OnDevice { .. } => return Err(Fault::BadRange),
                FoldMode::Xor => {
                    (Reduction { dtype: DType::U8, op: Op::Xor, ranks: 1 }, FoldStage::default())
                }
            };
            let sources = batch.sources[sources.clone()].iter();
            let sources = sources.map(|&source| span(source).map_err(|_| BadRange));
            job_scratch.folds.run(rule, batch.host_sizes, sources, span(to)?)?;
        }
        Job::Scan { ref sources, ref dests, is_exclusive } => {
            let listed = |index: usize| span(batch.sources[index]).map_err(|_| BadRange);
            let operand = |rank: usize| {
                let dest = (rank + dests.len()).checked_sub(sources.len());
                let dest = dest.map(|index| listed(dests.start + index)).transpose()?;
                Ok((listed(sources.start + rank)?, dest))
            };
            let rule = (batch.reduction.ok_or(BadRange)?, is_exclusive);
            job_scratch.scans.run(rule, sources.len(), operand)?;
        }
        Job::Verify(extent) => {
            let mut word = [0u64];
            span(extent)?.copy_to(Span::of_mut(&mut word))?;
            return if word == [0] { Ok(()) } else { Err(Fault::CallsDiffer) };
        }
    }
    Ok(())
}
