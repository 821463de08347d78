//! The reduce ops, as users name them.

use std::fmt;

/// How a reduction combines the ranks' elements.
///
/// Integers wrap. `f16` and `bf16` accumulate in `f32`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// The sum. For `bool`, whether any is true.
    Sum,
    /// The sum divided by the number of ranks, not for `bool`. An integer sum wraps first, and
    /// the quotient is cut towards zero.
    Avg,
    /// The product. For `bool`, whether all are true.
    Product,
    /// The least. NaN wins, and −0 is below +0. Not for complex numbers.
    Min,
    /// The greatest. NaN wins, and +0 is above −0. Not for complex numbers.
    Max,
    /// Bitwise and, for integers and `bool`.
    And,
    /// Bitwise or, for integers and `bool`.
    Or,
    /// Bitwise exclusive or, for integers and `bool`.
    Xor,
    /// The sum, after each rank's input is multiplied by the factor that this rank passed.
    /// For floats and complex numbers.
    PremulSum(f64),
}

impl Op {
    #[inline(always)]
    pub(crate) fn for_kernels(self) -> allfold_kernels::Op {
        match self {
            Self::Sum => allfold_kernels::Op::Sum,
            Self::Avg => allfold_kernels::Op::Avg,
            Self::Product => allfold_kernels::Op::Product,
            Self::Min => allfold_kernels::Op::Min,
            Self::Max => allfold_kernels::Op::Max,
            Self::And => allfold_kernels::Op::And,
            Self::Or => allfold_kernels::Op::Or,
            Self::Xor => allfold_kernels::Op::Xor,
            Self::PremulSum(factor) => allfold_kernels::Op::PremulSum(factor),
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.for_kernels().fmt(f)
    }
}
