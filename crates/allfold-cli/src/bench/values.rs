//! The data that the ranks contribute, and what it reduces to.
//!
//! An element is a *digit* from 1 to 7 that is hashed from its rank and index, so sums are exact
//! in any order. For a sum the digit counts in units of the type's smallest normal value, which
//! leaves repeated in-place calls the type's whole range to grow into.

use super::args::{Collective, Reduction};
use super::case::Case;
use super::element::{Kind, Number, Sample};

/// The data repeats after this many elements, so that filling a buffer is a plain copy. It is a
/// prime, so that a slice which lands in the wrong place doesn't fit there.
pub const PERIOD: usize = 1021;
const DIGIT_BITS: u32 = 3;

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

/// How many calls freshly filled data lasts before it could overflow, or wrap to zero.
///
/// An in-place sum grows by up to the number of ranks with every call, if every rank gets it in
/// turn.
pub fn calls_per_fill<T: Sample>(case: &Case) -> u64 {
    let grows = (case.collective == Collective::AllReduce || case.rotates_root)
        && case.op == Some(Reduction::Sum)
        && case.in_place
        && case.ranks > 1;
    if !grows {
        return u64::MAX;
    }
    let doublings_per_call = case.ranks.next_power_of_two().ilog2();
    ((T::DOUBLINGS - DIGIT_BITS) / doublings_per_call).max(1).into()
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
        (_, Some(Reduction::Sum)) => number(digits) * T::SMALLEST,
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

#[cfg(test)]
mod tests {
    use allfold::{bf16, f16};

    use super::*;

    fn assert_data_lasts<T: Sample>(ranks: usize) {
        let case = Case::plain(Collective::AllReduce, Some(Reduction::Sum), 0, ranks);
        let fresh = Pattern::<T>::of_rank(case.op, 0, 0).0;
        let mut data = Pattern::<T>::reduced(Reduction::Sum, 0, ranks).0;
        for _ in 1..calls_per_fill::<T>(&case) {
            for element in &mut data {
                *element = T::from_number(element.to_number() * ranks as f64);
            }
        }
        for element in fresh.into_iter().chain(data) {
            let size = element.to_number().re.abs();
            assert!(size.is_finite() && size >= T::SMALLEST, "{element:?} on {ranks} ranks");
        }
    }

    #[test]
    fn repeated_sums_stay_finite_normal_and_non_zero() {
        for ranks in [2, 3, 4, 7, 8, 16] {
            assert_data_lasts::<f16>(ranks);
            assert_data_lasts::<bf16>(ranks);
            assert_data_lasts::<f32>(ranks);
            assert_data_lasts::<f64>(ranks);
            assert_data_lasts::<i8>(ranks);
            assert_data_lasts::<u32>(ranks);
        }
    }
}
