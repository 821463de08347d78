//! Runs collectives across hosts on real bytes, over pipes whose capacity and delays the seed
//! picks.

mod balance;
mod budgets;
mod case;
mod device;
mod expected;
mod memory;
mod pipe;
mod tests;
mod world;
