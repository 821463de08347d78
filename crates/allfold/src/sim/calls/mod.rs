//! Collectives with real bytes, over pipes that are as awkward as the seed makes them.

mod device;
mod expected;
mod memory;
mod pipe;
mod tests;
mod world;
