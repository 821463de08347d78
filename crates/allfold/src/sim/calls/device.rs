//! The devices of a call on CUDA memory: each rank's depot, and the jobs that use it.

use super::memory::Memory;
use crate::plan::hosts::{Area, Batch, Compute, Differs, HostMap, Mix, Place};
use crate::reduce::tests::reference::{fold, fold_to_f32};

/// Where a rank's buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Site {
    Host,
    /// The same on all ranks of a host.
    Device {
        is_linked: bool,
    },
}

/// One rank's slots. They go once its call has ended, so a late reader panics.
#[derive(Clone, Default)]
pub(super) struct Depot {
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
    pub depots: &'a mut [Depot],
}

impl Launch<'_> {
    pub fn run(mut self) -> Result<(), Differs> {
        self.batch.jobs.iter().try_for_each(|job| self.run_job(job))
    }

    fn run_job(&mut self, job: &Compute) -> Result<(), Differs> {
        let (bytes, to) = match *job {
            Compute::Copy { from, to } => {
                let areas = [from.area, to.area];
                assert_ne!(areas, [Area::Scratch; 2], "a device copies from host to host");
                if areas == [Area::Input, Area::Output] && self.memory.are_same(from, to) {
                    return Ok(());
                }
                (self.read(from)?, to)
            }
            Compute::Fold { ref sources, to, mix } => {
                let sources = self.batch.sources[sources.clone()].iter();
                let sources = sources.map(|&it| self.read(it)).collect::<Result<Vec<_>, _>>()?;
                let (call, mates) = (self.memory.reduction, self.map.mates_of(self.rank).iter());
                let factors = mates.map(|&mate| self.depots[mate].factor);
                let fold = if mix == (Mix::Mates { to_f32: true }) { fold_to_f32 } else { fold };
                (fold(call.dtype, call.op_on_host(), &sources, &factors.collect::<Vec<_>>()), to)
            }
            _ => panic!("a device can't do {job:?}"),
        };
        let dest = match to.area {
            Area::Depot => {
                &mut self.depots[self.rank].slots[self.batch.depot_slot][to.at..][..to.len]
            }
            _ => self.memory.write(self.slot, to),
        };
        dest.copy_from_slice(&bytes);
        Ok(())
    }

    fn read(&self, place: Place) -> Result<Vec<u8>, Differs> {
        let (owner, offset) = match place.area {
            Area::Depot => (self.rank, 0),
            Area::Loan(index) => {
                let loan = self.batch.loans[index as usize];
                let word = bytemuck::pod_read_unaligned(self.memory.read(self.slot, loan.word));
                assert_eq!(self.map.host_of(loan.lender), self.map.host_of(self.rank));
                (loan.lender, loan.offset(word)?)
            }
            _ => return Ok(self.memory.read(self.slot, place).to_vec()),
        };
        let slot = &self.depots[owner].slots[self.batch.depot_slot];
        Ok(slot[offset + place.at..][..place.len].to_vec())
    }
}
