//! Decides which entries of a coalesced call share one exchange.
//!
//! That depends only on what the ranks must agree on anyway, so ranks that agree make the same calls.

use pyo3::intern;
use pyo3::prelude::*;

use super::tensor::Tensor;
use crate::array::Shape;

/// A larger entry gains too little from saving one exchange.
const SMALL_BYTES: usize = 32 << 10;
/// So that a batch stays in the cache.
const BATCH_BYTES: usize = 256 << 10;

pub(super) struct Batch {
    pub entries: Vec<usize>,
    /// For the ranks to compare. It stands for the indices and shapes of the entries.
    pub shape: Shape,
}

/// For a call whose entries each move `ranks` blocks like one of `blocks`. Unless `may_fuse`, each
/// goes alone.
pub(super) fn batches(
    blocks: &[&Tensor<'_>],
    ranks: usize,
    may_fuse: bool,
) -> PyResult<Vec<Batch>> {
    let mut batches: Vec<Vec<usize>> = Vec::new();
    // For each dtype, its last batch and the bytes in that.
    let mut unfilled: Vec<(Bound<'_, PyAny>, usize, usize)> = Vec::new();
    for (entry, block) in blocks.iter().enumerate() {
        let py = block.object.py();
        let dtype = block.object.getattr(intern!(py, "dtype"))?;
        let unit: usize = dtype.getattr(intern!(py, "itemsize"))?.extract()?;
        let bytes = block.count().saturating_mul(unit * ranks);
        if bytes > SMALL_BYTES || !may_fuse {
            batches.push(vec![entry]);
            continue;
        }
        match unfilled.iter_mut().find(|last| last.0.is(&dtype)) {
            Some((_, batch, filled)) if *filled + bytes <= BATCH_BYTES => {
                batches[*batch].push(entry);
                *filled += bytes;
            }
            _ => {
                unfilled.retain(|last| !last.0.is(&dtype));
                unfilled.push((dtype, batches.len(), bytes));
                batches.push(vec![entry]);
            }
        }
    }
    Ok(batches
        .into_iter()
        .map(|entries| Batch { shape: digest(&entries, blocks), entries })
        .collect())
}

/// As for a single tensor, axes of length one do not count, nor does an empty tensor's shape.
fn digest(entries: &[usize], blocks: &[&Tensor<'_>]) -> Shape {
    // The core hashes a shape that is too long to show. The first length makes sure that it is.
    let mut words = Shape::from_slice(&[1 << 60]);
    for &entry in entries {
        let block = blocks[entry];
        let axes = block.shape().iter().filter(|&&len| len != 1 && block.count() > 0);
        words.extend([entry, block.count(), axes.clone().count()]);
        words.extend(axes.copied());
    }
    words
}
