//! The ways that a call's bytes can take. Only variables choose them, so each needs a process.

use crate::harness::Job;

/// The variables, and the host of each rank unless there is only one.
#[derive(Clone, Copy, Debug)]
pub struct Route(pub &'static [(&'static str, &'static str)], pub &'static [usize]);

pub const DEVICE: Route = Route(&[], &[]);
/// Just enough for a send to take slots from it.
pub const SMALL_POOL: Route = Route(&[("ALLFOLD_CUDA_STAGING", "640K")], &[]);
pub const PINNED: Route = Route(&[("ALLFOLD_CUDA_STAGING", "0"), ("ALLFOLD_STAGING", "256K")], &[]);
pub const NO_STAGING: Route =
    Route(&[("ALLFOLD_CUDA_STAGING", "0"), ("ALLFOLD_STAGING", "0")], &[]);
pub const TCP: Route = Route(&[("ALLFOLD_SLICE", "64K")], &[0, 1, 2, 3, 4, 5, 6, 7, 8]);
pub const PEERS: Route = Route(&[("DOUBLE_DEVICES", "3"), ("ALLFOLD_CUDA_STAGING", "640K")], &[]);
pub const NO_PEERS: Route = Route(&[("DOUBLE_DEVICES", "2"), ("DOUBLE_PEER_ACCESS", "0")], &[]);
pub const NO_SHARING: Route = Route(&[("DOUBLE_NO_SHARING", "1")], &[]);

/// Of four ranks or more, each has another on its host.
const UNEVEN: &[usize] = &[0, 1, 0, 1, 0, 2, 0];
pub const HOSTS: Route = Route(&[("ALLFOLD_CUDA_STAGING", "1M")], UNEVEN);
pub const HOSTS_WITH_PEERS: Route = Route(&[("DOUBLE_DEVICES", "3")], UNEVEN);

impl Route {
    pub fn job(self, size: usize) -> Job {
        let job = self.0.iter().fold(Job::here(size), |job, (name, value)| job.env(name, value));
        let hosts = self.hosts(size).iter().enumerate();
        hosts.fold(job, |job, (rank, host)| job.env_of(rank, "ALLFOLD_HOST", &host.to_string()))
    }

    /// The host of each rank, as a recipe has it.
    pub fn hosts(self, size: usize) -> &'static [usize] {
        &self.1[..size.min(self.1.len())]
    }
}
