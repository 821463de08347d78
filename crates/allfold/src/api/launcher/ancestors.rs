//! Reads the environments of this process's ancestors, to find out how launchers are nested.

use std::fs;

/// Whether some ancestor has the variable `outer` but not `inner`. If this process has both, then
/// whatever set `inner` was started after `outer` was set. Ancestors that cannot be read don't
/// count.
pub(super) fn any_has_only(outer: &str, inner: &str) -> bool {
    let ancestors = std::iter::successors(parent_of("self"), |pid| parent_of(pid));
    let mut environments =
        ancestors.filter_map(|pid| fs::read(format!("/proc/{pid}/environ")).ok());
    environments.any(|environment| has(&environment, outer) && !has(&environment, inner))
}

fn parent_of(pid: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
}

fn has(environment: &[u8], name: &str) -> bool {
    let entries = environment.split(|&byte| byte == 0);
    entries
        .filter_map(|entry| entry.strip_prefix(name.as_bytes()))
        .any(|rest| matches!(rest, [b'=', _, ..]))
}
