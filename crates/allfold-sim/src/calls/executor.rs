//! A simulated [`Executor`]. The CPU's jobs go to the real one. A GPU's are late by whatever the
//! seed says, and fold with the scalar reference.

use std::cell::RefCell;

use allfold::simulation::{Batch, CpuExecutor, Executor, Fault, Span};
use allfold_kernels::reference::{fold, fold_to_f32};
use allfold_proto::program::{Area, Extent, FoldMode, Job};

use super::memory::POISON;
use super::transport::{Event, Network};

pub(super) struct SimExecutor<'a> {
    network: &'a RefCell<Network>,
    cpu: CpuExecutor,
    pub is_on_device: bool,
    pub scratch_bytes: usize,
}

impl<'a> SimExecutor<'a> {
    pub fn new(network: &'a RefCell<Network>) -> Self {
        Self { network, cpu: CpuExecutor::default(), is_on_device: false, scratch_bytes: 0 }
    }
}

impl Executor for SimExecutor<'_> {
    type Span<'a> = Span<'a>;

    fn reserve(&mut self, bytes: usize) -> Result<bool, Fault> {
        self.cpu.reserve(bytes)?;
        self.scratch_bytes = bytes;
        Span::of(&vec![POISON; bytes]).copy_to(self.scratch())?;
        Ok(true)
    }

    fn scratch(&mut self) -> Span<'_> {
        self.cpu.scratch().part(0, self.scratch_bytes).unwrap()
    }

    fn run<'a>(
        &mut self,
        batch: Batch<'_>,
        locate: impl Fn(Extent) -> Result<Span<'a>, Fault>,
    ) -> Result<bool, Fault> {
        if !self.is_on_device {
            return self.cpu.run(batch, locate);
        }
        let network = &mut *self.network.borrow_mut();
        if network.rng.bool() {
            network.later(1, Event::Device(network.rank));
            return Ok(false);
        }
        for job in batch.jobs {
            let alone = Batch { jobs: std::slice::from_ref(job), ..batch };
            match *job {
                Job::Fold { ref sources, to, mode: FoldMode::OnDevice { to_f32 } } => {
                    let scratch = self.cpu.scratch();
                    let span = |extent: Extent| match extent.area {
                        Area::Scratch => scratch.part(extent.at, extent.len).unwrap(),
                        _ => locate(extent).unwrap(),
                    };
                    let read = |&source: &Extent| {
                        let mut bytes = vec![0; source.len];
                        span(source).copy_to(Span::of_mut(&mut bytes)).map(|()| bytes).unwrap()
                    };
                    let sources: Vec<_> = batch.sources[sources.clone()].iter().map(read).collect();
                    let call = batch.reduction.unwrap();
                    let fold = if to_f32 { fold_to_f32 } else { fold };
                    let op = call.op_among(sources.len());
                    Span::of(&fold(call.dtype, op, &sources, batch.factors)).copy_to(span(to))?;
                }
                _ if job.needs_device() => _ = self.cpu.run(alone, &locate)?,
                _ => _ = self.cpu.run(alone, |extent| panic!("the CPU touches {extent:?}"))?,
            }
        }
        Ok(true)
    }
}
