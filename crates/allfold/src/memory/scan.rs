//! The local part of a scan: the folds of the first source, of the first two, and so on.
//!
//! Each result has the bits of one fold over those sources. That fold's tree has a complete subtree
//! for each bit that is set in their number, and joins these from the right. So this keeps the
//! subtrees on a stack, as a binary counter keeps its digits, and takes O(n log n) steps for n
//! sources.

use allfold_kernels::{FoldStage, Reduction, fill_with_identity};

use super::fold::StageScratch;
use super::span::{BadRange, Span};

/// The bytes of each source that go through the stack at a time.
const CHUNK: usize = 4 << 10;

/// A rank's input, and where its result goes if this rank computes that.
pub(crate) type ScanOperand<'a> = (Span<'a>, Option<Span<'a>>);

/// Keeps its memory between calls. It has none until the first.
#[derive(Default)]
pub(crate) struct ScanScratch {
    stages: StageScratch,
    /// Partial results, each with room for a chunk of half floats as f32.
    partials: Vec<u8>,
}

impl ScanScratch {
    /// Scans the ranks below `count`, whose operands all have one length. A result may replace the
    /// input of its own rank.
    pub fn run<'a>(
        &mut self,
        (call, is_exclusive): (Reduction, bool),
        count: usize,
        operand: impl Fn(usize) -> Result<ScanOperand<'a>, BadRange>,
    ) -> Result<(), BadRange> {
        let stage = |is_leaf, is_root| FoldStage::unrounded(call.dtype, call.op, is_leaf, is_root);
        let (Some(enter), Some(join), Some(leave)) =
            (stage(true, false), stage(false, false), stage(false, true))
        else {
            return Err(BadRange);
        };
        // The identity, the running total of the subtrees, and then the stack.
        let places = count.max(1).ilog2() as usize + 3;
        self.partials.resize(self.partials.len().max(places * 2 * CHUNK), 0);
        let (identity, partials) = self.partials.split_at_mut(2 * CHUNK);
        let bytes = operand(0)?.0.len();
        if is_exclusive {
            fill_with_identity(call.dtype, call.op, &mut identity[..bytes.min(CHUNK)]);
        }
        let (identity, partials) = (Span::of(identity), Span::of_mut(partials));
        let mut fold = |stage, sources: &[Span<'_>], dest: Span<'_>| {
            self.stages.run((call, stage), &[], sources.iter().copied().map(Ok), dest)
        };
        for start in (0..bytes).step_by(CHUNK) {
            let len = CHUNK.min(bytes - start);
            let place = |index: usize| partials.part(index * 2 * CHUNK, join.from.bytes_for(len));
            let (total, subtree) = (place(0)?, |depth: usize| place(depth + 1));
            for rank in 0..count {
                let ((source, dest), depth) = (operand(rank)?, rank.count_ones() as usize);
                fold(enter, &[source.part(start, len)?], subtree(depth)?)?;
                if let Some(dest) = dest.map(|dest| dest.part(start, len)).transpose()? {
                    match depth + usize::from(!is_exclusive) {
                        0 => identity.part(0, len)?.copy_to(dest)?,
                        1 => fold(leave, &[subtree(0)?], dest)?,
                        subtrees => {
                            let mut right = subtree(subtrees - 1)?;
                            for left in (1..subtrees - 1).rev() {
                                fold(join, &[subtree(left)?, right], total)?;
                                right = total;
                            }
                            fold(leave, &[subtree(0)?, right], dest)?;
                        }
                    }
                }
                let carries = if rank + 1 < count { rank.trailing_ones() as usize } else { 0 };
                for left in (depth - carries..depth).rev() {
                    fold(join, &[subtree(left)?, subtree(left + 1)?], subtree(left)?)?;
                }
            }
        }
        Ok(())
    }
}
