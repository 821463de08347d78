//! The entry point of a fold on the CPU: looks up the kernel for a type and an op, and runs it.

use std::sync::LazyLock;

use crate::kernel::{FoldArgs, MAX_SOURCES};
use crate::level::Level;
use crate::table::{Kernels, TableEntry};
use crate::{DType, Op, float_mode};

/// Every entry of one level.
struct KernelTable([[TableEntry; Op::ALL.len()]; DType::ALL.len()]);

impl KernelTable {
    fn new(level: Level) -> Self {
        Self(DType::ALL.map(|dtype| Op::ALL.map(|op| (level.entry)(dtype, op))))
    }

    #[inline]
    fn get(&self, dtype: DType, op: Op) -> TableEntry {
        self.0[dtype.index()][usize::from(op.code() - 1)]
    }
}

/// One op on one type, ready to run.
#[derive(Clone, Copy, Debug)]
pub struct Fold(pub(crate) &'static Kernels);

impl Fold {
    /// Looks up the fold at this CPU's best level. The factor of a `PremulSum` is ignored:
    /// [`run`](Self::run) takes one for each source.
    #[inline(always)]
    pub fn new(dtype: DType, op: Op) -> Result<Self, Unsupported> {
        static TABLE: LazyLock<KernelTable> = LazyLock::new(|| KernelTable::new(Level::best()));
        TABLE.get(dtype, op).map(Self).ok_or(Unsupported { dtype, op })
    }

    /// Folds `bytes` bytes of each of `sources`, which are in rank order, into each of `dests`.
    ///
    /// The result is unspecified unless `bytes` is a whole number of elements, and each dest either
    /// equals a source or doesn't overlap it. Memory safety depends on neither, since a kernel
    /// stops at the last whole lane, and passes each block through a buffer of its own.
    ///
    /// # Safety
    ///
    /// - There are 1 to [`MAX_SOURCES`] sources and, for `PremulSum`, as many `factors`.
    /// - `bytes` bytes can be read at each source and written at each dest, with any alignment.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        sources: &[*const u8],
        factors: &[f64],
        dests: &[*mut u8],
        bytes: usize,
    ) {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.run_with(&FoldArgs { sources, factors, dests, bytes, count: sources.len() }) }
    }

    #[inline(always)]
    pub(crate) unsafe fn run_with(&self, args: &FoldArgs) {
        debug_assert!((1..=MAX_SOURCES).contains(&args.sources.len()));
        let kernel = self.0.for_args(args);
        // SAFETY: the caller vouches for the arguments, the kernel fits their number of sources,
        // and the table holds only kernels that this CPU can run.
        unsafe {
            if self.0.rounds && !float_mode::is_default() {
                float_mode::in_default(&mut move || kernel(args));
            } else {
                kernel(args);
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
