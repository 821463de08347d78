//! The ways that a call's bytes can take. Only variables choose them, so each needs a process.

use crate::harness::Job;

#[derive(Clone, Copy, Debug)]
pub struct Route(pub &'static [(&'static str, &'static str)]);

pub const DEVICE: Route = Route(&[]);
/// Just enough for a send to take slots from it.
pub const SMALL_POOL: Route = Route(&[("ALLFOLD_CUDA_STAGING", "640K")]);
pub const PINNED: Route = Route(&[("ALLFOLD_CUDA_STAGING", "0"), ("ALLFOLD_STAGING", "256K")]);
pub const CELL: Route = Route(&[("ALLFOLD_CUDA_STAGING", "0"), ("ALLFOLD_STAGING", "0")]);
pub const TCP: Route = Route(&[("ALLFOLD_LINK", "tcp"), ("ALLFOLD_SLICE", "64K")]);
pub const PEERS: Route = Route(&[("DOUBLE_DEVICES", "3"), ("ALLFOLD_CUDA_STAGING", "640K")]);
pub const NO_PEERS: Route = Route(&[("DOUBLE_DEVICES", "2"), ("DOUBLE_PEER_ACCESS", "0")]);
pub const NO_SHARING: Route = Route(&[("DOUBLE_NO_SHARING", "1")]);

impl Route {
    pub fn job(self, size: usize) -> Job {
        self.0.iter().fold(Job::here(size), |job, (name, value)| job.env(name, value))
    }

    /// The host of each rank, as a recipe has it.
    pub fn hosts(self, size: usize) -> &'static [usize] {
        if self.0 == TCP.0 { &[0, 1, 2, 3, 4, 5, 6, 7, 8][..size] } else { &[] }
    }
}
