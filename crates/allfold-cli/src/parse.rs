//! Parsers for the values of options.

use std::time::Duration;

use allfold::options::MAX_RANKS;
pub use allfold::options::parse_bytes as bytes;

const MAX_SECONDS: f64 = 86_400.0;

pub fn ranks(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|ranks| (1..=MAX_RANKS).contains(ranks))
        .ok_or_else(|| format!("expected a number of ranks from 1 to {MAX_RANKS}"))
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    text.parse()
        .ok()
        .filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or_else(|| format!("expected seconds from 0 to {MAX_SECONDS}"))
}
