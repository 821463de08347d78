//! Numbers as the tables spell them.

/// `bytes` in the largest unit that divides it.
pub fn size_name(bytes: usize) -> String {
    let (unit, name) = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")]
        .into_iter()
        .find(|&(unit, _)| bytes >= unit && bytes.is_multiple_of(unit))
        .unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}

/// As in `1 rank` and `2 ranks`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
