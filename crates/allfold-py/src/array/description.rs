//! What the buffer protocol and DLPack say about an array, in one form.

use allfold::bindings::{DType, OnDevice};
use pyo3::prelude::*;
use smallvec::SmallVec;

/// A length and a stride in bytes for each axis.
pub(super) type Axes = SmallVec<[(usize, isize); 6]>;

/// The length of each axis.
pub type Shape = SmallVec<[usize; 4]>;

/// An array's address, element type and axes. They are valid as long as `owner` lives.
pub struct Description<'py> {
    pub(super) first: *mut u8,
    pub(super) dtype: DType,
    pub(super) unit: usize,
    pub(super) axes: Axes,
    pub(super) is_writable: bool,
    pub(super) cuda: Option<OnDevice>,
    pub(super) owner: Bound<'py, PyAny>,
}

/// The axes of an array whose strides, in bytes, are those of C unless they are given.
#[inline(always)]
pub(super) fn axes(
    shape: impl Iterator<Item = usize>,
    strides: Option<impl Iterator<Item = isize>>,
    unit: usize,
) -> Axes {
    if let Some(strides) = strides {
        let mut axes = Axes::new();
        shape.zip(strides).for_each(|axis| axes.push(axis));
        return axes;
    }
    let (mut axes, mut step): (Axes, _) = (shape.map(|len| (len, 0)).collect(), unit);
    for (len, stride) in axes.iter_mut().rev() {
        (*stride, step) = (step as isize, step.saturating_mul(*len));
    }
    axes
}
