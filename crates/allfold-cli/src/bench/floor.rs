//! The least that a collective must do: one pass over the bytes, with no peer.

use std::hint::black_box;

use multiversion::multiversion;

use super::element::Sample;

/// Reads each element and writes it back.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
pub fn in_place<T: Sample>(data: &mut [T]) {
    let zero = black_box(T::default());
    for element in data {
        *element = element.xor(zero);
    }
}
