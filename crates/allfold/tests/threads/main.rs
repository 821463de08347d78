//! The public API, with ranks as threads of this process.
//!
//! Set `TEST_SEED` to run the property tests on other cases.

mod auto_traits;
mod buffers;
mod builder;
mod call;
mod case;
mod clocks;
mod composite;
mod half_floats;
mod hosts;
mod identity;
mod interrupts;
mod matching;
mod probes;
mod reference;
mod refusals;
mod scans;
mod several;
mod streams;
mod subgroups;
mod support;
mod survival;
mod transfers;
mod values;
mod work;
