//! Writes the command's own output and messages.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes to stdout. Unlike `print!`, it returns an error if the reader has gone.
pub fn print(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())
}

/// Prints a message on stderr in one write, so that those of several ranks don't interleave.
pub fn log(message: impl Display) {
    let _ = io::stderr().write_all(format!("allfold: {message}\n").as_bytes());
}
