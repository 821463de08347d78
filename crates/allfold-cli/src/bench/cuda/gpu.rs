//! A rank's GPU, and the time of a plain copy on it.

use std::time::Duration;

use allfold::Stream;
use allfold::cuda::{Device, measure};
use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::bench::timing;

/// The number of GPUs on this host. Having none is an error.
pub fn count_gpus() -> Result<usize> {
    let count = Device::count().context("--device cuda needs a GPU")?;
    ensure!(count > 0, "--device cuda needs a GPU: the driver finds no device");
    Ok(count)
}

pub struct Gpu {
    pub device: Device,
    pub stream: Stream,
    /// How many this host has.
    count: usize,
}

/// The time of a plain copy on the GPU, which is printed next to a collective's time.
#[derive(Serialize)]
pub struct Baseline {
    pub gpu: String,
    pub gpus: usize,
    /// `None` for a size of zero.
    pub copy_us: Option<f64>,
}

impl Gpu {
    pub fn of_rank(rank: usize) -> Result<Self> {
        let count = count_gpus()?;
        let device = Device::new(rank % count)?;
        Ok(Self { stream: device.stream()?, device, count })
    }

    pub fn baseline(&self, bytes: usize) -> Result<Baseline> {
        // A copy's time is steady, so the fewest batches will do.
        let copy_us = (bytes > 0).then(|| self.copy_us(bytes, Duration::ZERO)).transpose()?;
        Ok(Baseline { gpu: self.device.name().to_owned(), gpus: self.count, copy_us })
    }

    /// The median time of a copy from this GPU's memory to its own.
    pub fn copy_us(&self, bytes: usize, duration: Duration) -> Result<f64> {
        median_us(duration, |repeats| measure::copy(&self.device, bytes, repeats))
            .with_context(|| format!("a copy of {bytes} bytes"))
    }
}

/// Runs batches of something that returns the mean time of its repeats.
pub fn median_us(
    duration: Duration,
    mean: impl Fn(u32) -> allfold::Result<Duration>,
) -> Result<f64> {
    let batch = |repeats: u64| {
        let repeats = u32::try_from(repeats)?;
        let timed = mean(repeats)? * repeats;
        Ok(timing::Batch { timed, elapsed: timed })
    };
    Ok(timing::measure(duration, 1, batch)?.median_us)
}
