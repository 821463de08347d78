//! The data that the ranks contribute, and what it reduces to.
//!
//! An element is a *digit* from 1 to 7 that is hashed from its rank and index, so sums are exact
//! in any order.

use super::args::Reduction;
use super::element::{Kind, Number, Sample};

/// The data repeats after this many elements, so that filling a buffer is a plain copy. It is a
/// prime, so that a slice which lands in the wrong place doesn't fit there.
pub const PERIOD: usize = 1021;

/// One period of an endless array.
pub struct Pattern<T>(Vec<T>);

impl<T: Sample> Pattern<T> {
    /// What `rank` contributes. Each `seed` gives other data.
    pub fn of_rank(op: Option<Reduction>, seed: u32, rank: usize) -> Self {
        Self::from_fn(|index| value::<T>(op, seed, rank, index))
    }

    /// The reduction of what `ranks` ranks contribute.
    pub fn reduced(op: Reduction, seed: u32, ranks: usize) -> Self {
        Self::from_fn(|index| {
            let values = (0..ranks).map(|rank| value::<T>(Some(op), seed, rank, index));
            let folded = values.reduce(|a, b| fold(op, a, b)).unwrap_or_default();
            match op {
                // An integer's sum wraps before it is divided.
                Reduction::Avg | Reduction::PremulSum => {
                    T::from_number(folded).to_number() / ranks as f64
                }
                _ => folded,
            }
        })
    }

    fn from_fn(number: impl Fn(usize) -> Number) -> Self {
        Self((0..PERIOD).map(number).map(T::from_number).collect())
    }

    /// Fills `data` with the elements from index `start` on.
    pub fn fill(&self, data: &mut [T], start: usize) {
        let (front, back) = self.0.split_at(start % PERIOD);
        for period in data.chunks_mut(PERIOD) {
            let (first, second) = period.split_at_mut(back.len().min(period.len()));
            first.copy_from_slice(&back[..first.len()]);
            second.copy_from_slice(&front[..second.len()]);
        }
    }
}

fn value<T: Sample>(op: Option<Reduction>, seed: u32, rank: usize, index: usize) -> Number {
    let hash = hash(seed, rank as u32, index as u32);
    let digits = [hash % 7 + 1, hash / 7 % 7 + 1];
    let number = |[re, im]: [u32; 2]| Number::new(re.into(), im.into());
    match (T::KIND, op) {
        (Kind::Bool, _) => number([hash % 2, 0]),
        // Only roots of one stay in range under repeated products.
        (Kind::Complex, Some(Reduction::Product)) => Number::I.powu(hash % 4),
        (_, Some(Reduction::Product)) => Number::I.powu(hash % 2 * 2),
        // A bit that all ranks share keeps the result from being zero.
        (_, Some(Reduction::And)) => number(digits.map(|digit| digit | 1)),
        _ => number(digits),
    }
}

fn hash(seed: u32, rank: u32, index: u32) -> u32 {
    // 2^32 over the golden ratio.
    const ODD: u32 = 0x9e37_79b9;
    let mixed = ((seed << 28) ^ (rank << 10) ^ index).wrapping_mul(ODD);
    (mixed ^ (mixed >> 15)).wrapping_mul(ODD) >> 16
}

fn fold(op: Reduction, a: Number, b: Number) -> Number {
    let (bits_a, bits_b) = (a.re as u32, b.re as u32);
    match op {
        Reduction::Sum | Reduction::Avg | Reduction::PremulSum => a + b,
        Reduction::Product => a * b,
        Reduction::Min => a.re.min(b.re).into(),
        Reduction::Max => a.re.max(b.re).into(),
        Reduction::And => f64::from(bits_a & bits_b).into(),
        Reduction::Or => f64::from(bits_a | bits_b).into(),
        Reduction::Xor => f64::from(bits_a ^ bits_b).into(),
    }
}
