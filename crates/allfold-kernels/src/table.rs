//! Maps each pair of a type and an op to its rule, and so to its kernels.

use half::{bf16, f16};

use crate::format::Format;
use crate::instruction_set::InstructionSet;
use crate::kernel::{ANY, FoldArgs, Kernel};
use crate::rule::integer::{And, Integer, Logical, Or, Xor};
use crate::rule::{Rule, float, integer, order};
use crate::{DType, Op};

/// The kernels of one rule at one level.
#[derive(Debug)]
pub(super) struct Kernels {
    by_sources: [Kernel; 9],
    /// Whether they depend on the thread's floating-point mode.
    pub rounds: bool,
}

impl Kernels {
    pub fn of<I: InstructionSet, R: Rule>() -> &'static Self {
        // At compile time, so that no code is generated for the kernels left out.
        &const {
            let mut by_sources: [Kernel; 9] = [I::fold::<R, ANY>; 9];
            by_sources[2] = I::fold::<R, 2>;
            if R::IS_HOT {
                by_sources[3] = I::fold::<R, 3>;
                by_sources[4] = I::fold::<R, 4>;
                by_sources[8] = I::fold::<R, 8>;
            }
            Self { by_sources, rounds: R::ROUNDS }
        }
    }

    #[inline]
    pub fn for_args(&self, args: &FoldArgs) -> Kernel {
        let fixed = self.by_sources.get(args.count).filter(|_| args.count == args.sources.len());
        *fixed.unwrap_or(&self.by_sources[ANY])
    }
}

/// The kernels for a type and an op, or `None` if the op has no meaning for the type.
pub(super) type TableEntry = Option<&'static Kernels>;

pub(super) fn entry<I: InstructionSet>(dtype: DType, op: Op) -> TableEntry {
    match dtype {
        DType::F16 => floats::<I, I::F16, f16>(op),
        DType::BF16 => floats::<I, I::Bf16, bf16>(op),
        DType::F32 => floats::<I, f32, f32>(op),
        DType::F64 => floats::<I, f64, f64>(op),
        DType::I8 => integers::<I, i8, u8>(op),
        DType::I16 => integers::<I, i16, u16>(op),
        DType::I32 => integers::<I, i32, u32>(op),
        DType::I64 => integers::<I, i64, u64>(op),
        DType::U8 => integers::<I, u8, u8>(op),
        DType::U16 => integers::<I, u16, u16>(op),
        DType::U32 => integers::<I, u32, u32>(op),
        DType::U64 => integers::<I, u64, u64>(op),
        DType::Bool => bools::<I>(op),
        DType::C64 => complex::<I, f32>(op),
        DType::C128 => complex::<I, f64>(op),
        DType::Opaque(_) => None,
    }
}

/// For floats of type `T`, whose arithmetic uses format `F`.
fn floats<I: InstructionSet, F: Format, T>(op: Op) -> TableEntry
where
    order::Min<T>: Rule,
    order::Max<T>: Rule,
{
    Some(match op {
        Op::Sum => Kernels::of::<I, float::Sum<F>>(),
        Op::Avg => Kernels::of::<I, float::Avg<F>>(),
        Op::PremulSum(_) => Kernels::of::<I, float::PremulSum<F>>(),
        Op::Product => Kernels::of::<I, float::Product<F>>(),
        Op::Min => Kernels::of::<I, order::Min<T>>(),
        Op::Max => Kernels::of::<I, order::Max<T>>(),
        Op::And | Op::Or | Op::Xor => return None,
    })
}

/// For complex numbers whose parts have format `F`.
fn complex<I: InstructionSet, F: Format>(op: Op) -> TableEntry
where
    float::ComplexProduct<F>: Rule,
{
    Some(match op {
        Op::Sum => Kernels::of::<I, float::Sum<F>>(),
        Op::Avg => Kernels::of::<I, float::Avg<F>>(),
        Op::PremulSum(_) => Kernels::of::<I, float::PremulSum<F>>(),
        Op::Product => Kernels::of::<I, float::ComplexProduct<F>>(),
        Op::Min | Op::Max | Op::And | Op::Or | Op::Xor => return None,
    })
}

/// For integers of type `T`. Where the sign makes no difference, `Unsigned` stands in for it.
fn integers<I: InstructionSet, T: Integer, Unsigned: Integer>(op: Op) -> TableEntry {
    Some(match op {
        Op::Sum => Kernels::of::<I, integer::Sum<Unsigned>>(),
        Op::Product => Kernels::of::<I, integer::Product<Unsigned>>(),
        Op::Avg => Kernels::of::<I, integer::Avg<T>>(),
        Op::Min => Kernels::of::<I, integer::Min<T>>(),
        Op::Max => Kernels::of::<I, integer::Max<T>>(),
        Op::And => Kernels::of::<I, And<u8>>(),
        Op::Or => Kernels::of::<I, Or<u8>>(),
        Op::Xor => Kernels::of::<I, Xor<u8>>(),
        Op::PremulSum(_) => return None,
    })
}

fn bools<I: InstructionSet>(op: Op) -> TableEntry {
    Some(match op {
        Op::Sum | Op::Max | Op::Or => Kernels::of::<I, Logical<Or<u8>>>(),
        Op::Product | Op::Min | Op::And => Kernels::of::<I, Logical<And<u8>>>(),
        Op::Xor => Kernels::of::<I, Logical<Xor<u8>>>(),
        Op::Avg | Op::PremulSum(_) => return None,
    })
}
