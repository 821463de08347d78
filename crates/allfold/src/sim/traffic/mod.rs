//! Counts what a collective on one host costs each rank, at sizes for which we have no machine.

mod cells;
mod count;
mod tests;
