//! The fold of no inputs, which the first rank of an exclusive scan gets.

use half::{bf16, f16};

use crate::{DType, Op};

/// Fills `elements` with the value that leaves any other as it is under `op`, which must be defined
/// for the type.
pub fn fill_with_identity(dtype: DType, op: Op, elements: &mut [u8]) {
    let mut repeat = |one: &[u8]| {
        elements.chunks_exact_mut(one.len()).for_each(|element| element.copy_from_slice(one));
    };
    macro_rules! float {
        ($convert:expr) => {
            repeat(
                &$convert(match op {
                    Op::Product => 1.0,
                    Op::Min => f32::INFINITY,
                    Op::Max => f32::NEG_INFINITY,
                    _ => 0.0,
                })
                .to_ne_bytes(),
            )
        };
    }
    macro_rules! integer {
        ($type:ty) => {
            repeat(&<$type>::to_ne_bytes(match op {
                Op::Product => 1,
                Op::Min => <$type>::MAX,
                Op::Max => <$type>::MIN,
                Op::And => !0,
                _ => 0,
            }))
        };
    }
    let real = u8::from(op == Op::Product);
    match dtype {
        DType::F16 => float!(f16::from_f32),
        DType::BF16 => float!(bf16::from_f32),
        DType::F32 => float!(f32::from),
        DType::F64 => float!(f64::from),
        DType::I8 => integer!(i8),
        DType::I16 => integer!(i16),
        DType::I32 => integer!(i32),
        DType::I64 => integer!(i64),
        DType::U8 | DType::Opaque(_) => integer!(u8),
        DType::U16 => integer!(u16),
        DType::U32 => integer!(u32),
        DType::U64 => integer!(u64),
        DType::Bool => repeat(&[matches!(op, Op::Product | Op::Min | Op::And).into()]),
        DType::C64 => repeat([real, 0].map(|it| f32::from(it).to_ne_bytes()).as_flattened()),
        DType::C128 => repeat([real, 0].map(|it| f64::from(it).to_ne_bytes()).as_flattened()),
    }
}
