//! [`Executor`], the interface through which collectives, sends and receives copy and fold.

use allfold_kernels::Reduction;
use allfold_proto::program::{Extent, Job};

use crate::error::Error;
use crate::memory::{BadRange, Span};

/// Jobs that run one after another, and what their folds need to know.
#[derive(Clone, Copy, Default)]
pub struct Batch<'a> {
    pub jobs: &'a [Job],
    /// The list of which each fold names a range.
    pub sources: &'a [Extent],
    pub reduction: Option<Reduction>,
    /// How many inputs each host's partial result stands for.
    pub host_sizes: &'a [usize],
    /// In a pre-multiplied sum on a GPU, the factor of each source.
    pub factors: &'a [f64],
}

/// Runs jobs on one kind of memory. No method blocks.
pub trait Executor {
    /// A range of that memory.
    type Span<'a>: Copy;

    /// Makes room for this much scratch, whose contents are then unspecified. No batch may be under
    /// way. Returns false while the memory is not ready, and must then be called again.
    fn reserve(&mut self, scratch_bytes: usize) -> Result<bool, Fault>;

    /// The scratch, as the host sees it. A batch that is under way may still be using it.
    fn scratch(&mut self) -> Span<'_>;

    /// Runs a batch. `locate` finds each extent that is not scratch. Returns false while the batch
    /// is under way, and must then be called again with the same batch.
    fn run<'a>(
        &mut self,
        batch: Batch<'_>,
        locate: impl Fn(Extent) -> Result<Self::Span<'a>, Fault>,
    ) -> Result<bool, Fault>;
}

/// Why a job or a message could not be carried out.
#[derive(Debug)]
pub enum Fault {
    /// A peer's message does not fit this rank's call.
    CallsDiffer,
    /// A length or an offset is out of range.
    BadRange,
    /// A CUDA operation has failed.
    Device(Error),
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
