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

/// Reads an element of each cache line, which brings all of `data` to this core.
pub fn read<T: Sample>(data: &[T]) {
    let lines = data.iter().step_by(64 / size_of::<T>());
    black_box(lines.fold(T::default(), |all, &element| all.xor(element)));
}
