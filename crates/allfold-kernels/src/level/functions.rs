//! Gathers the functions of one instruction set as pointers, so that it can be picked at run time.

#[cfg(target_arch = "x86_64")]
use super::x86_moves;
use crate::copy_loops::CopyLong;
use crate::encoding::Codec;
use crate::instruction_set::InstructionSet;
use crate::table::TableEntry;
use crate::trade_loops::TradeLoops;
use crate::{DType, Op, table};

/// The functions of an instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(crate) struct Level {
    pub features: &'static str,
    pub codec: Codec,
    pub entry: fn(DType, Op) -> TableEntry,
    pub copy_long: CopyLong,
    pub trade_loops: TradeLoops,
}

impl Level {
    pub(super) fn of<I: InstructionSet>() -> Self {
        Self {
            features: I::FEATURES,
            codec: Codec { decode: I::decode, encode: I::encode, are_below: I::are_below },
            entry: table::entry::<I>,
            copy_long: I::copy_long,
            trade_loops: TradeLoops {
                take: I::trade_blocks::<true, false>,
                give: I::trade_blocks::<false, true>,
                both: I::trade_blocks::<true, true>,
                #[cfg(target_arch = "x86_64")]
                take_non_temporal: x86_moves::take_blocks_non_temporal::<true>,
                #[cfg(not(target_arch = "x86_64"))]
                take_non_temporal: I::trade_blocks::<true, false>,
                hands_back: true,
            },
        }
    }
}
