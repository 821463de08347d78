//! Runs the `allfold` binary as a user would.

use std::process::{Command, Output, Stdio};

/// The command with `words`, which are split at spaces.
pub fn allfold(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    command.args(words.split_whitespace()).stdin(Stdio::null());
    command
}

/// Runs `command`, asserts that it exits with `status`, and returns its stdout and stderr.
#[track_caller]
pub fn expect(status: i32, command: &mut Command) -> (String, String) {
    let Output { status: found, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(found.code(), Some(status), "{command:?}\n{stdout}{stderr}");
    (stdout, stderr)
}
