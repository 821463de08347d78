//! The reduce ops.

use std::fmt;

/// How a fold combines elements. The public `allfold::Op` says what each means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Sum,
    Avg,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
    PremulSum(f64),
}

impl Op {
    /// Every op, in the order of its code.
    pub const ALL: [Self; 9] = [
        Self::Sum,
        Self::Avg,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::And,
        Self::Or,
        Self::Xor,
        Self::PremulSum(1.0),
    ];

    /// The number that stands for this op between ranks. It is never zero, and omits the factor.
    #[inline]
    pub const fn code(self) -> u8 {
        match self {
            Self::Sum => 1,
            Self::Avg => 2,
            Self::Product => 3,
            Self::Min => 4,
            Self::Max => 5,
            Self::And => 6,
            Self::Or => 7,
            Self::Xor => 8,
            Self::PremulSum(_) => 9,
        }
    }

    /// The op with this [`code`](Self::code), if there is one. A factor comes back as 1.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code.checked_sub(1)?)).copied()
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Avg => "avg",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::And => "and",
            Self::Or => "or",
            Self::Xor => "xor",
            Self::PremulSum(_) => "premul_sum",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_round_trip() {
        for op in Op::ALL {
            assert_eq!(Op::from_code(op.code()), Some(op));
        }
        assert_eq!(Op::from_code(0), None);
        assert_eq!(Op::from_code(10), None);
    }
}
