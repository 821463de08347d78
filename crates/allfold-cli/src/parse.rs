//! Parsers for the values of options.

use std::time::Duration;

/// Far more than one machine can use, and few enough that a typing error is no fork bomb.
const MAX_RANKS: usize = 4096;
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

/// Reads `512`, `4K`, `25MiB` and the like. Every unit is a power of 1024.
pub fn bytes(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let expected = "expected a whole number of bytes with an optional K, M or G, such as 25M";
    let unit: usize = match text[number.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        _ => return Err(expected.into()),
    };
    let number: usize = number.parse().map_err(|_| expected)?;
    number.checked_mul(unit).ok_or_else(|| "the size is too large".into())
}
