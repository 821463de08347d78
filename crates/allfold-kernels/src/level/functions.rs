//! Gathers the functions of one instruction set as pointers, so that it can be picked at run time.

use std::marker::PhantomData;

#[cfg(target_arch = "aarch64")]
use super::aarch64_moves::{move_string, take_non_temporal};
#[cfg(target_arch = "x86_64")]
use super::x86_moves::{move_string, take_non_temporal};
use crate::encoding::Codec;
use crate::instruction_set::InstructionSet;
use crate::table::TableEntry;
use crate::trade_loops::{Copier, TradeLoops, trade_by_copies};
use crate::{CopyMethod, DType, Op, table};

/// Up to this, a loop of vector moves has finished before a string move has got going.
const SHORT_BYTES: usize = 4 << 10;

/// The functions of an instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(crate) struct Level {
    pub features: &'static str,
    pub codec: Codec,
    pub entry: fn(DType, Op) -> TableEntry,
    pub loops: fn(CopyMethod) -> TradeLoops,
}

impl Level {
    pub(super) fn of<I: InstructionSet>() -> Self {
        Self {
            features: I::FEATURES,
            codec: Codec { decode: I::decode, encode: I::encode, are_below: I::are_below },
            entry: table::entry::<I>,
            loops: loops::<I>,
        }
    }
}

fn loops<I: InstructionSet>(method: CopyMethod) -> TradeLoops {
    let both = I::trade_blocks::<true, true>;
    match method {
        CopyMethod::HandBack => TradeLoops {
            copy_long: I::copy_long,
            take: I::trade_blocks::<true, false>,
            give: I::trade_blocks::<false, true>,
            both,
            both_uncached: both,
            take_non_temporal: take_non_temporal::<true>,
        },
        CopyMethod::Vectors => TradeLoops { both, ..by_copies::<I, Vectors<I>>() },
        CopyMethod::Strings => by_copies::<I, Strings<I>>(),
    }
}

fn by_copies<I: InstructionSet, C: Copier>() -> TradeLoops {
    TradeLoops {
        copy_long: C::copy_long,
        take: trade_by_copies::<C, true, false>,
        give: trade_by_copies::<C, false, true>,
        both: trade_by_copies::<C, true, true>,
        both_uncached: I::trade_blocks::<true, true>,
        take_non_temporal: take_non_temporal::<false>,
    }
}

struct Vectors<I>(PhantomData<I>);

impl<I: InstructionSet> Copier for Vectors<I> {
    unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller has the same contract.
        unsafe { I::copy_long(from, to, bytes) }
    }
}

struct Strings<I>(PhantomData<I>);

impl<I: InstructionSet> Copier for Strings<I> {
    unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize) {
        let copy = if bytes > SHORT_BYTES { move_string } else { I::copy_long };
        // SAFETY: the caller has the same contract.
        unsafe { copy(from, to, bytes) }
    }
}
