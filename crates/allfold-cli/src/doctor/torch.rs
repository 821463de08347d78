//! Python, torch and the backend, as `probe.py` finds them in a child process.

use std::ffi::{OsStr, OsString};
use std::process::{Command, Output};

use allfold::doctor::Finding;

const PROBE: &str = include_str!("probe.py");
/// What the probe writes in front of each finding.
const PREFIX: &str = "allfold-doctor: ";
/// The probe's findings, in its order. Every rank has all of them, so that they can be compared.
const NAMES: [&str; 3] = ["Python", "torch", "backend"];

/// Asks the Python that the user has chosen, or else the one that runs this command, or else the
/// one on `PATH`. Only the last may be missing, since Rust programs need none.
pub fn findings(chosen: Option<&OsStr>, itself: &[OsString]) -> Vec<Finding> {
    let own = match itself {
        [python, flag, _module] if flag == "-m" => Some(python.as_os_str()),
        _ => None,
    };
    let required = chosen.or(own);
    let python = required.unwrap_or("python3".as_ref());
    let (mut found, why_no_more) = match Command::new(python).args(["-c", PROBE]).output() {
        Ok(output) => (parse(&output.stdout), describe_exit(python, &output)),
        Err(error) => (Vec::new(), format!("cannot start {}: {error}", python.display())),
    };
    let mut missing = NAMES.iter().skip(found.len()).map(|&name| name.to_owned());
    if let Some(name) = missing.next() {
        let may_be_missing = found.is_empty() && required.is_none();
        let outcome =
            if may_be_missing { Ok(format!("none: {why_no_more}")) } else { Err(why_no_more) };
        found.push(Finding { name, outcome });
    }
    found.extend(missing.map(|name| Finding { name, outcome: Ok("unknown".to_owned()) }));
    found
}

fn parse(stdout: &[u8]) -> Vec<Finding> {
    let finding = |line: &str| serde_json::from_str(line.strip_prefix(PREFIX)?).ok();
    String::from_utf8_lossy(stdout).lines().filter_map(finding).collect()
}

/// How the child ended, with its last line on stderr.
fn describe_exit(python: &OsStr, output: &Output) -> String {
    let ending = format!("{} ended with {}", python.display(), output.status);
    match String::from_utf8_lossy(&output.stderr).trim_end().lines().last() {
        Some(line) => format!("{ending}\n{line}"),
        None => ending,
    }
}
