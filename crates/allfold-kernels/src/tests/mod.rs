//! Every level of this CPU against the scalar reference, and a few results worked out on paper.

mod encodings;
use fastrand::Rng;
use half::{bf16, f16};

use crate::float_mode::register;
use crate::level::Level;
use crate::*;

/// Flush-to-zero, denormals-are-zero and rounding towards zero.
#[cfg(target_arch = "x86_64")]
const ODD_MODE: u32 = register::DEFAULT | 1 << 15 | 1 << 6 | 3 << 13;
/// Flush-to-zero, rounding towards zero and the alternative f16 format.
#[cfg(target_arch = "aarch64")]
const ODD_MODE: u64 = 1 << 24 | 3 << 22 | 1 << 26;

/// Bytes at a random alignment, between guard bytes.
struct Guarded {
    memory: Vec<u8>,
    range: std::ops::Range<usize>,
}

impl Guarded {
    const GUARD: u8 = 0xa5;

    fn new(rng: &mut Rng, content: &[u8]) -> Self {
        let start = rng.usize(64..128);
        let range = start..start + content.len();
        let mut memory = vec![Self::GUARD; range.end + 64];
        memory[range.clone()].copy_from_slice(content);
        Self { memory, range }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.range.start)
    }

    fn content(&self) -> &[u8] {
        let mut guards =
            self.memory[..self.range.start].iter().chain(&self.memory[self.range.end..]);
        assert!(guards.all(|&byte| byte == Self::GUARD), "wrote out of bounds");
        &self.memory[self.range.clone()]
    }
}

fn supported() -> impl Iterator<Item = (DType, Op)> {
    let pairs = DType::ALL.into_iter().flat_map(|dtype| Op::ALL.map(|op| (dtype, op)));
    pairs.filter(|&(dtype, op)| reference::supports(dtype, op))
}

/// Folds random sources at every level, into a random mix of fresh dests and sources.
fn check(rng: &mut Rng, (dtype, op): (DType, Op), count: usize, elements: usize, odd_mode: bool) {
    let bytes = elements * dtype.size();
    let inputs = samples::sources(rng, dtype, count, bytes);
    let factors: Vec<f64> = match op {
        Op::PremulSum(_) => (0..count).map(|_| rng.f64() * 4.0 - 2.0).collect(),
        _ => Vec::new(),
    };
    let expected = samples::without_payloads(dtype, &reference::fold(dtype, op, &inputs, &factors));
    let before = [inputs, vec![vec![0x5a; bytes]; 2]].concat();

    for (number, level) in Level::available().enumerate() {
        let case = format!("level {number}, {op} of {count} x {elements} {dtype}");
        let fold = Fold((level.entry)(dtype, op).unwrap());
        let mut buffers: Vec<_> = before.iter().map(|bytes| Guarded::new(rng, bytes)).collect();
        let pointers: Vec<_> = buffers.iter_mut().map(Guarded::pointer).collect();
        let sources: Vec<_> = pointers[..count].iter().map(|p| p.cast_const()).collect();
        let mut dests = pointers.clone();
        rng.shuffle(&mut dests);
        dests.truncate(rng.usize(1..=dests.len().min(10)));

        let mode = if odd_mode { ODD_MODE } else { register::DEFAULT };
        // SAFETY: the buffers are distinct and `bytes` long, and both modes are valid.
        let mode_after = unsafe {
            register::write(mode);
            fold.run(&sources, &factors, &dests, bytes);
            let mode_after = register::read();
            register::write(register::DEFAULT);
            mode_after
        };
        assert_eq!((mode_after ^ mode) & register::MODE_BITS, 0, "{case}: mode changed");

        for ((buffer, pointer), before) in buffers.iter().zip(&pointers).zip(&before) {
            if dests.contains(pointer) {
                assert_eq!(samples::without_payloads(dtype, buffer.content()), expected, "{case}");
            } else {
                assert_eq!(buffer.content(), before, "{case}: not a dest");
            }
        }
    }
}

/// Enough elements for the widest block, a short block and a ragged end.
fn past_every_block(dtype: DType) -> usize {
    (256 + 16 + 15) / dtype.size()
}

#[test]
fn any_number_of_sources_matches_the_reference() {
    let mut rng = Rng::with_seed(1);
    for pair in supported() {
        for count in (1..=20).chain([31, 32, 33, 100, 255, 256, MAX_SOURCES - 1, MAX_SOURCES]) {
            check(&mut rng, pair, count, past_every_block(pair.0), false);
        }
    }
}

#[test]
fn lengths_around_every_block_match_the_reference() {
    let mut rng = Rng::with_seed(2);
    for pair in supported() {
        for edge in [0, 8, 16, 32, 64, 128, 256, 512, 1024].map(|bytes| bytes / pair.0.size()) {
            for elements in edge.saturating_sub(1)..=edge + 1 {
                for count in [2, 3, 4, 5, 8] {
                    check(&mut rng, pair, count, elements, false);
                }
            }
        }
    }
}

#[test]
fn two_long_sources_match_the_reference() {
    let mut rng = Rng::with_seed(6);
    for pair in supported() {
        for bytes in [8191, 8192, 8192 + 256, 8192 + 511] {
            check(&mut rng, pair, 2, bytes / pair.0.size(), false);
        }
    }
}

#[test]
fn the_threads_float_mode_is_ignored_and_restored() {
    let mut rng = Rng::with_seed(3);
    for pair in supported() {
        for count in 1..=9 {
            check(&mut rng, pair, count, past_every_block(pair.0), true);
        }
    }
}

trait Element: Copy {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, i8 => I8, i32 => I32, u8 => U8);

/// Folds one value from each source, repeated so that it passes through every size of block.
fn fold_values<T: Element + bytemuck::Pod>(op: Op, inputs: &[T], factors: &[f64]) -> T {
    let elements = past_every_block(T::DTYPE);
    let inputs: Vec<_> = inputs.iter().map(|&value| vec![value; elements]).collect();
    let sources: Vec<_> = inputs.iter().map(|input| input.as_ptr().cast()).collect();
    let mut result = vec![T::zeroed(); elements];
    let fold = Fold::new(T::DTYPE, op).unwrap();
    // SAFETY: the vectors are distinct and equally long.
    unsafe {
        fold.run(&sources, factors, &[result.as_mut_ptr().cast()], elements * size_of::<T>())
    };
    let first = result[0];
    assert!(result.iter().all(|value| bytemuck::bytes_of(value) == bytemuck::bytes_of(&first)));
    first
}

#[test]
fn sums_follow_the_tree() {
    // From left to right these would give 1 and 4.
    assert_eq!(fold_values(Op::Sum, &[1e8, 1.0, -1e8, 1.0f32], &[]), 0.0);
    assert_eq!(fold_values(Op::Sum, &[1e8, 0.0, 0.0, 0.0, -1e8, 4.0f32], &[]), 0.0);
}

#[test]
fn half_floats_round_once() {
    let mut inputs = [1.0; 8];
    inputs[0] = 256.0;
    assert_eq!(fold_values(Op::Sum, &inputs.map(bf16::from_f32), &[]).to_f32(), 264.0);
    inputs[0] = 2048.0;
    assert_eq!(fold_values(Op::Sum, &inputs.map(f16::from_f32), &[]).to_f32(), 2056.0);
}

#[test]
fn half_averages_do_not_overflow() {
    for count in (1..=20).chain([1000, MAX_SOURCES]) {
        assert_eq!(fold_values(Op::Avg, &vec![bf16::MAX; count], &[]), bf16::MAX);
        assert_eq!(fold_values(Op::Avg, &vec![f16::MAX; count], &[]), f16::MAX);
    }
}

#[test]
fn integer_averages_wrap_and_truncate() {
    assert_eq!(fold_values(Op::Avg, &[-3, -4i32], &[]), -3);
    assert_eq!(fold_values(Op::Avg, &[200, 100u8], &[]), 22);
    assert_eq!(fold_values(Op::Avg, &[1i8; 128], &[]), -1);
    assert_eq!(fold_values(Op::Avg, &[1u8; 257], &[]), 0);
}

#[test]
fn min_and_max_order_zeros_and_propagate_nan() {
    for zeros in [[0.0, -0.0f32], [-0.0, 0.0]] {
        assert!(fold_values(Op::Min, &zeros, &[]).is_sign_negative());
        assert!(fold_values(Op::Max, &zeros, &[]).is_sign_positive());
    }
    for op in [Op::Min, Op::Max] {
        for nan in [f64::NAN, -f64::NAN] {
            assert!(fold_values(op, &[f64::INFINITY, nan, f64::NEG_INFINITY], &[]).is_nan());
        }
    }
}

#[test]
fn a_nan_factor_with_a_full_payload_stays_nan_in_bf16() {
    let factors = [f64::from_bits(u64::MAX), 1.0];
    assert!(fold_values(Op::PremulSum(1.0), &[bf16::ONE; 2], &factors).is_nan());
}

#[test]
fn only_meaningless_pairs_are_refused() {
    for dtype in DType::ALL {
        for op in Op::ALL {
            assert_eq!(
                Fold::new(dtype, op).is_ok(),
                reference::supports(dtype, op),
                "{op} of {dtype}"
            );
        }
    }
    assert_eq!(
        Fold::new(DType::C64, Op::Max).unwrap_err().to_string(),
        "max is not defined for complex64: complex numbers have no order"
    );
}

/// Each copy method at each level.
fn all_loops() -> impl Iterator<Item = trade_loops::TradeLoops> {
    Level::available().flat_map(|level| CopyMethod::ALL.map(level.loops))
}

fn check_copy(copy: copy_loops::CopyLong, lengths: impl Iterator<Item = usize>) {
    let mut rng = Rng::with_seed(4);
    for bytes in lengths {
        let content: Vec<u8> = (0..bytes).map(|_| rng.u8(1..)).collect();
        let mut from = Guarded::new(&mut rng, &content);
        from.memory[..from.range.start].fill(0);
        from.memory[from.range.end..].fill(0);
        let mut to = Guarded::new(&mut rng, &vec![0; bytes]);
        // SAFETY: the buffers are distinct and `bytes` long.
        unsafe { copy(from.pointer(), to.pointer(), bytes) };
        assert_eq!(to.content(), content, "{bytes} bytes");
    }
}

#[test]
fn copy_moves_exactly_the_bytes_asked_for() {
    check_copy(copy, 0..700);
    for loops in all_loops() {
        check_copy(loops.copy_long, (128..700).chain([4096, 8191, 8192, 8320, 8447, 100_003]));
    }
}

#[test]
fn a_trade_empties_a_slot_and_fills_it_again() {
    let mut rng = Rng::with_seed(5);
    let lengths = [0, 1, 64, 127, 128, 129, 256, 400, 8191, 8192, 8320, 16_384, 16_600];
    let pairs = lengths.into_iter().flat_map(|taken| lengths.map(|given| (taken, given)));
    for trade_loops in all_loops().flat_map(|it| [it, it.non_temporal(), it.uncached()]) {
        for (taken, given) in pairs.clone() {
            let [old, new] = [taken.max(given), given]
                .map(|bytes| (0..bytes).map(|_| rng.u8(1..)).collect::<Vec<_>>());
            let [mut slot, mut out, mut next] =
                [&old, &vec![0; taken], &new].map(|content| Guarded::new(&mut rng, content));
            let (to, from) = ((out.pointer(), taken), (next.pointer().cast_const(), given));
            // SAFETY: the buffers are distinct and long enough, and the CPU has the level.
            unsafe { trade_loops.trade(slot.pointer(), to, from) };
            let found = [out.content(), &slot.content()[..given], next.content()];
            assert_eq!(found, [&old[..taken], &new, &new], "{taken} out and {given} in");
        }
    }
}
