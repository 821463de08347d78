//! Finds the SIMD *levels* that this CPU supports, and picks the fastest. A level is all of this
//! crate's loops, compiled for one instruction set.

#[cfg(target_arch = "aarch64")]
mod aarch64_moves;
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod functions;
#[cfg(target_arch = "x86_64")]
mod x86_moves;

use std::sync::LazyLock;

pub(crate) use functions::Level;

use crate::copy_method::CopyMethod;
use crate::trade_loops::TradeLoops;

impl Level {
    /// Every level of this CPU, from the baseline up.
    pub fn available() -> impl Iterator<Item = Self> {
        std::iter::once(arch::baseline()).chain(arch::extensions())
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or_else(arch::baseline)
    }
}

/// The CPU features that the kernels use on this machine.
pub fn simd_features() -> &'static str {
    Level::best().features
}

/// The selected copy method's loops at the best level.
#[inline]
pub(super) fn selected_loops() -> &'static TradeLoops {
    static LOOPS: LazyLock<[TradeLoops; CopyMethod::ALL.len()]> =
        LazyLock::new(|| CopyMethod::ALL.map(Level::best().loops));
    &LOOPS[CopyMethod::selected() as usize]
}
