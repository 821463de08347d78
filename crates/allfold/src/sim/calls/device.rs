//! Simulates the GPUs of a call on CUDA memory: each rank's device pool, and the jobs that use it.

use allfold_kernels::reference::{fold, fold_to_f32};
use allfold_proto::program::{Area, Batch, CallsDiffer, Compute, Extent, FoldMode, HostMap};

use super::memory::Memory;

/// One rank's device pool. Its slots are freed when the call ends, so that a late reader panics.
#[derive(Clone, Default)]
pub(super) struct DevicePool {
    pub slots: Vec<Vec<u8>>,
    pub factor: f64,
}

/// One batch of one rank.
pub(super) struct Launch<'a> {
    pub map: &'a HostMap,
    pub rank: usize,
    pub slot: usize,
    pub batch: Batch<'a>,
    pub memory: &'a mut Memory,
    pub device_pools: &'a mut [DevicePool],
}

impl Launch<'_> {
    pub fn run(mut self) -> Result<(), CallsDiffer> {
        self.batch.jobs.iter().try_for_each(|job| self.run_job(job))
    }

    fn run_job(&mut self, job: &Compute) -> Result<(), CallsDiffer> {
        let (bytes, to) = match *job {
            Compute::Copy { from, to } => {
                let areas = [from.area, to.area];
                assert_ne!(areas, [Area::Scratch; 2], "a device copies from host to host");
                if areas == [Area::Input, Area::Output] && self.memory.are_same(from, to) {
                    return Ok(());
                }
                (self.read(from)?, to)
            }
            Compute::Fold { ref sources, to, mode } => {
                let sources = self.batch.sources[sources.clone()].iter();
                let sources = sources.map(|&it| self.read(it)).collect::<Result<Vec<_>, _>>()?;
                let (call, local_peers) =
                    (self.memory.reduction, self.map.local_peers_of(self.rank).iter());
                let factors = local_peers.map(|&local_peer| self.device_pools[local_peer].factor);
                let fold = if mode == (FoldMode::LocalPeers { to_f32: true }) {
                    fold_to_f32
                } else {
                    fold
                };
                (fold(call.dtype, call.op_on_host(), &sources, &factors.collect::<Vec<_>>()), to)
            }
            _ => panic!("a device can't do {job:?}"),
        };
        let dest = match to.area {
            Area::DevicePool => {
                &mut self.device_pools[self.rank].slots[self.batch.device_pool_slot][to.at..]
                    [..to.len]
            }
            _ => self.memory.write(self.slot, to),
        };
        dest.copy_from_slice(&bytes);
        Ok(())
    }

    fn read(&self, extent: Extent) -> Result<Vec<u8>, CallsDiffer> {
        let (owner, offset) = match extent.area {
            Area::DevicePool => (self.rank, 0),
            Area::Loan(index) => {
                let loan = self.batch.loans[index as usize];
                let word = bytemuck::pod_read_unaligned(self.memory.read(self.slot, loan.word));
                assert_eq!(self.map.host_of(loan.lender), self.map.host_of(self.rank));
                (loan.lender, loan.offset(word)?)
            }
            _ => return Ok(self.memory.read(self.slot, extent).to_vec()),
        };
        let slot = &self.device_pools[owner].slots[self.batch.device_pool_slot];
        Ok(slot[offset + extent.at..][..extent.len].to_vec())
    }
}
