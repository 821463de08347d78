//! A control group that limits CPU time, as a container's does.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Removed when dropped, which its processes must not outlive.
pub struct Quota(PathBuf);

impl Quota {
    /// One core's worth of time, for all its processes together.
    pub fn of_one_core() -> io::Result<Self> {
        let (parent, limit) = cpu_controller()?;
        let folder = parent.join(format!("allfold-test-{}", std::process::id()));
        fs::create_dir(&folder)?;
        let quota = Self(folder);
        // Both versions have a period of 100 ms by default.
        fs::write(quota.0.join(limit), "100000")?;
        Ok(quota)
    }

    pub fn admit(&self, pid: u32) -> io::Result<()> {
        fs::write(self.0.join("cgroup.procs"), pid.to_string())
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        if let Err(cause) = fs::remove_dir(&self.0) {
            eprintln!("{} is left behind: {cause}", self.0.display());
        }
    }
}

/// The group under which ours goes, and the file that takes the limit.
fn cpu_controller() -> io::Result<(PathBuf, &'static str)> {
    let (root, memberships) =
        (Path::new("/sys/fs/cgroup"), fs::read_to_string("/proc/self/cgroup")?);
    let own_group = |controller: &str| {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })
    };
    if let Some(path) = own_group("cpu") {
        return Ok((root.join("cpu").join(path), "cpu.cfs_quota_us"));
    }
    // In version 2, only a group with no processes of its own can pass a controller down.
    let passes_cpu = |group: &&Path| {
        let controllers = fs::read_to_string(group.join("cgroup.subtree_control"));
        controllers.is_ok_and(|names| names.split_whitespace().any(|name| name == "cpu"))
    };
    let own = root.join(own_group("").unwrap_or_default());
    let parent = own.ancestors().find(passes_cpu);
    Ok((parent.ok_or(io::Error::other("no group has the cpu controller"))?.into(), "cpu.max"))
}
