//! Compares a call's output with what it should be.

use anyhow::{Result, bail};

use super::args::{Collective, Reduction};
use super::case::{Case, ROOT};
use super::element::{Number, Sample};
use super::values::{PERIOD, Pattern};

/// Checks the `output` of one call on inputs that were filled with `seed`.
pub fn output<T: Sample>(case: &Case, seed: u32, output: &[T]) -> Result<()> {
    let sent_by = |rank| Pattern::of_rank(None, seed, rank);
    let start = case.output().start;
    // Compares each rank's block of the output with that rank's data from an index on.
    let by_block = |source_start: &dyn Fn(usize) -> usize| {
        (0..case.ranks).try_for_each(|rank| {
            let block = case.block(rank);
            compare(case, &output[block.clone()], block.start, &sent_by(rank), source_start(rank))
        })
    };
    match (case.collective, case.op) {
        (Collective::Reduce | Collective::Gather, _) if case.rank != ROOT => Ok(()),
        (_, Some(op)) => compare(case, output, 0, &Pattern::reduced(op, seed, case.ranks), start),
        (Collective::AllGather | Collective::Gather, _) => by_block(&|rank| case.block(rank).start),
        (Collective::AllToAll, _) => by_block(&|_| case.block(case.rank).start),
        (Collective::SendRecv, _) => compare(case, output, 0, &sent_by(case.previous()), start),
        (Collective::Floor, _) => compare(case, output, 0, &sent_by(case.rank), start),
        _ => compare(case, output, 0, &sent_by(ROOT), start),
    }
}

/// Compares `part`, which lies at `offset` in the output, with `pattern` from index `start` on.
fn compare<T: Sample>(
    case: &Case,
    part: &[T],
    offset: usize,
    pattern: &Pattern<T>,
    start: usize,
) -> Result<()> {
    let rounds = matches!(case.op, Some(Reduction::Avg | Reduction::PremulSum));
    let is_close = |found: Number, expected: Number| {
        (found - expected).l1_norm() <= 4.0 * T::EPSILON * expected.l1_norm()
    };
    let mut period = [T::default(); PERIOD];
    pattern.fill(&mut period, start);
    for (chunk, first) in part.chunks(PERIOD).zip((offset..).step_by(PERIOD)) {
        // Without an early exit, this is vectorised.
        if chunk.iter().zip(&period).fold(true, |same, (a, b)| same & (a == b)) {
            continue;
        }
        for ((&found, &expected), index) in chunk.iter().zip(&period).zip(first..) {
            if found != expected && !(rounds && is_close(found.to_number(), expected.to_number())) {
                bail!("wrong result: element {index} is {found:?}, and should be {expected:?}");
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn case(collective: Collective, op: Option<Reduction>) -> Case {
        Case::plain(collective, op, 1, 2)
    }

    fn input(case: &Case, seed: u32, rank: usize) -> Vec<f32> {
        let mut data = vec![0.0; case.len];
        Pattern::of_rank(case.op, seed, rank).fill(&mut data, 0);
        data
    }

    #[test]
    fn a_wrong_stale_or_missing_sum_is_caught() {
        let case = case(Collective::AllReduce, Some(Reduction::Sum));
        let (theirs, ours) = (input(&case, 0, 0), input(&case, 0, 1));
        let mut sum: Vec<f32> = theirs.iter().zip(&ours).map(|(a, b)| a + b).collect();
        output(&case, 0, &sum).unwrap();
        assert!(output(&case, 1, &sum).is_err());
        assert!(output(&case, 0, &ours).is_err());

        sum[4095] = sum[4095].next_up();
        let error = output(&case, 0, &sum).unwrap_err().to_string();
        assert!(error.contains("element 4095"), "{error}");
    }

    #[test]
    fn a_block_from_the_wrong_place_is_caught() {
        let case = case(Collective::AllToAll, None);
        let (theirs, ours) = (input(&case, 0, 0), input(&case, 0, 1));
        output(&case, 0, &[&theirs[2048..], &ours[2048..]].concat()).unwrap();
        assert!(output(&case, 0, &[&theirs[..2048], &ours[2048..]].concat()).is_err());
        assert!(output(&case, 0, &[&ours[2048..], &theirs[2048..]].concat()).is_err());
    }
}
