//! The tree fold, and the copies that go with it.
//!
//! A fold combines its *sources* element by element along a balanced tree, which splits n sources
//! at the largest power of two below n, and stores the result to each of its *dests*.
//!
//! - [`rule`] says what an op does to one element, and [`format`](mod@format) how floats are stored.
//! - [`kernel`] runs a rule over memory, in loops written for the compiler to vectorise.
//! - [`level`] compiles those loops for each instruction set, and picks the CPU's best.
//! - [`table`] maps a type and an op to its kernels.
//! - [`staged`] splits one reduction into several folds, for ranks on several hosts, and
//!   [`encoding`] says how the partial results between them are stored.
//!
//! Peers may change the memory at any time, so nothing here forms a reference to it.
//!
//! This crate is internal to allfold, and any release may change all of it.

#![expect(missing_docs, reason = "items are public only so that allfold can use them")]

mod copy;
mod dtype;
mod encoding;
mod float_mode;
mod format;
mod kernel;
mod level;
mod op;
#[cfg(any(test, feature = "reference"))]
pub mod reference;
mod rule;
#[cfg(any(test, feature = "reference"))]
pub mod samples;
mod staged;
mod streams;
mod table;
#[cfg(test)]
mod tests;
mod trade;

use std::sync::LazyLock;

pub use copy::copy;
pub use dtype::DType;
use kernel::{Job, Kernels};
use level::Level;
pub use op::Op;
pub use staged::{Reduction, Stage, Stager, Staging};
use table::Table;
pub use trade::{STREAMED_BYTES, hands_back, stream, trade};

/// The CUDA kernels in `cuda/`, compiled, as a C string.
pub const PTX: &str = concat!(include_str!("../cuda/kernels.ptx"), "\0");

/// The CPU features that the kernels use on this machine.
pub fn simd_features() -> &'static str {
    Level::best().features
}

/// The most sources that one fold takes.
pub const MAX_SOURCES: usize = 1024;

/// One op on one type, ready to run.
#[derive(Clone, Copy, Debug)]
pub struct Fold(&'static Kernels);

impl Fold {
    /// Looks up the fold at this CPU's best level. The factor of a `PremulSum` is ignored:
    /// [`run`](Self::run) takes one for each source.
    #[inline(always)]
    pub fn new(dtype: DType, op: Op) -> Result<Self, Unsupported> {
        static TABLE: LazyLock<Table> = LazyLock::new(|| Table::new(Level::best()));
        TABLE.get(dtype, op).map(Self).ok_or(Unsupported { dtype, op })
    }

    /// Folds `bytes` bytes of each of `sources`, which are in rank order, into each of `dests`.
    ///
    /// # Safety
    ///
    /// - There are 1 to [`MAX_SOURCES`] sources and, for `PremulSum`, as many `factors`.
    /// - `bytes` is a whole number of elements. That many can be read at each source and written
    ///   at each dest, with any alignment.
    /// - A dest either equals a source or doesn't overlap it.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        sources: &[*const u8],
        factors: &[f64],
        dests: &[*mut u8],
        bytes: usize,
    ) {
        // SAFETY: the caller vouches for the job.
        unsafe { self.run_job(&Job { sources, factors, dests, bytes, count: sources.len() }) }
    }

    #[inline(always)]
    unsafe fn run_job(&self, job: &Job) {
        debug_assert!((1..=MAX_SOURCES).contains(&job.sources.len()));
        let kernel = self.0.for_job(job);
        // SAFETY: the caller vouches for the job, the kernel fits its number of sources, and a
        // table holds only kernels that this CPU can run.
        unsafe {
            if self.0.rounds && !float_mode::is_default() {
                float_mode::in_default(&mut move || kernel(job));
            } else {
                kernel(job);
            }
        }
    }
}

/// An op that has no meaning for a type.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{op} is not defined for {dtype:#}: {}", self.reason())]
pub struct Unsupported {
    dtype: DType,
    op: Op,
}

impl Unsupported {
    fn reason(&self) -> &'static str {
        match (self.dtype, self.op) {
            (DType::Opaque(_), _) => "opaque data can be moved, but not reduced",
            (_, Op::And | Op::Or | Op::Xor) => "bitwise ops need integers or bool",
            (_, Op::Min | Op::Max) => "complex numbers have no order",
            (_, Op::PremulSum(_)) => "a factor needs floats or complex numbers",
            _ => "it needs numbers",
        }
    }
}
