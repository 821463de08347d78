//! The buffers of one call on a GPU.

use std::ops::Deref;
use std::time::Duration;

use allfold::{Group, Stream};
use anyhow::Result;

use super::gpu::Gpu;
use crate::bench::case::Case;
use crate::bench::element::Sample;
use crate::bench::operands::{Buffers, CallArgs, Operands, allocate};

/// Device memory, for queued calls on a CUDA stream.
pub struct OnGpu<T: Sample> {
    buffers: Buffers<T>,
    stream: Stream,
}

impl<T: Sample> OnGpu<T> {
    pub fn new(gpu: &Gpu, case: &Case) -> Result<Self> {
        let buffers = Buffers::new(case, |len| Ok(gpu.device.alloc(len)?))?;
        Ok(Self { buffers, stream: gpu.stream.clone() })
    }
}

impl<T: Sample> Operands<T> for OnGpu<T> {
    // An upload takes longer than the calls, and a GPU adds infinities as fast as other values.
    const IS_REFILLED: bool = false;

    fn fill_input(&mut self, case: &Case, fill: impl FnOnce(&mut [T])) -> Result<()> {
        let mut data = allocate(case.input().len())?;
        fill(&mut data);
        Ok(self.buffers.input.copy_from(&data)?)
    }

    fn clear_output(&mut self, case: &Case) -> Result<()> {
        Ok(self.buffers.output.copy_from(&allocate(case.output().len())?)?)
    }

    fn output(&self, _: &Case) -> Result<impl Deref<Target = [T]>> {
        Ok(self.buffers.output.try_borrow()?)
    }

    fn call(&mut self, group: &Group, case: &Case, call: CallArgs) -> Result<()> {
        self.buffers.call(group.queue_on(&self.stream), case, call)
    }

    fn time(&mut self, calls: impl FnOnce(&mut Self) -> Result<()>) -> Result<Duration> {
        let start = self.stream.record()?;
        // Or a call could be under way before the GPU has noted the time.
        start.synchronize()?;
        calls(self)?;
        let end = self.stream.record()?;
        end.synchronize()?;
        Ok(end.elapsed_since(&start)?)
    }
}
