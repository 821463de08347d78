//! Copies between many small arrays and one flat one, which from Python costs more than the call.

use std::ptr;

use pyo3::prelude::*;

use super::description::Description;

/// Beyond this, holding the GIL hurts, and the array's own library may copy on several threads.
const MOST_BYTES: usize = 1 << 20;

/// Cuts each of `parts` into `rows` equal pieces, and lays those side by side as the rows of `flat`.
///
/// Returns false, with nothing done, unless all are small, contiguous and on the host.
#[pyfunction]
pub fn pack(flat: &Bound<'_, PyAny>, parts: Vec<Bound<'_, PyAny>>, rows: usize) -> bool {
    copy(flat, &parts, rows, true).is_some()
}

/// The reverse of [`pack`].
#[pyfunction]
pub fn unpack(flat: &Bound<'_, PyAny>, parts: Vec<Bound<'_, PyAny>>, rows: usize) -> bool {
    copy(flat, &parts, rows, false).is_some()
}

fn copy(
    flat: &Bound<'_, PyAny>,
    parts: &[Bound<'_, PyAny>],
    rows: usize,
    fills_flat: bool,
) -> Option<()> {
    let (flat, flat_bytes) = small_and_contiguous(flat, fills_flat)?;
    let parts = parts.iter().map(|part| small_and_contiguous(part, !fills_flat));
    let parts: Vec<_> = parts.collect::<Option<_>>()?;
    let row_bytes = flat_bytes.checked_div(rows)?;
    if parts.iter().any(|(_, bytes)| bytes % rows != 0)
        || parts.iter().map(|(_, bytes)| bytes).sum::<usize>() != flat_bytes
    {
        return None;
    }
    let mut column = 0;
    for (part, bytes) in parts.iter().filter(|(_, bytes)| *bytes > 0) {
        let piece = bytes / rows;
        for row in 0..rows {
            // SAFETY: the descriptions keep the arrays alive, the lengths add up, the target is
            // writable, and no reference is formed.
            unsafe {
                let in_flat = flat.first.add(row * row_bytes + column);
                let in_part = part.first.add(row * piece);
                let (from, to) = if fills_flat { (in_part, in_flat) } else { (in_flat, in_part) };
                ptr::copy(from, to, piece);
            }
        }
        column += piece;
    }
    Some(())
}

/// Describes a small, contiguous host array, and gives its length in bytes. `None` for any other.
fn small_and_contiguous<'py>(
    array: &Bound<'py, PyAny>,
    is_written: bool,
) -> Option<(Description<'py>, usize)> {
    let array = Description::of(array, false).ok()?;
    let mut bytes = array.unit;
    for &(len, stride) in array.axes.iter().rev() {
        if len > 1 && bytes > 0 && stride != bytes as isize {
            return None;
        }
        bytes = bytes.checked_mul(len).filter(|&bytes| bytes <= MOST_BYTES)?;
    }
    let has_memory = bytes == 0 || !array.first.is_null();
    (array.cuda.is_none() && has_memory && (array.is_writable || !is_written))
        .then_some((array, bytes))
}
