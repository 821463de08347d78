//! What `allfold bench` measures below the calls. **Unstable.**

use std::time::Duration;

use allfold_kernels::Fold;

use crate::api::op::Op;
use crate::device::{self, Device, Extent, MAX_SOURCES, StreamRole, poll_until};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::memory::DeviceSpan;

/// The mean time of the driver's own copy of `bytes` from device to device.
pub fn copy(device: &Device, bytes: usize, repeats: u32) -> Result<Duration> {
    let (from, to) = (noise(*device, bytes)?, device.allocate(bytes)?);
    let (from, to) = (DeviceSpan::of_extent(&from), DeviceSpan::of_extent(&to));
    time(*device, repeats, |stream| from.copy_to(to, stream))
}

/// The mean time of a fold of `sources` inputs, of `bytes` each, into one output.
pub fn fold<T: Element>(
    device: &Device,
    op: Op,
    sources: usize,
    bytes: usize,
    repeats: u32,
) -> Result<Duration> {
    Fold::new(T::dtype(), op.for_kernels()).map_err(Error::invalid)?;
    if !(1..=MAX_SOURCES).contains(&sources) || !bytes.is_multiple_of(size_of::<T>()) {
        let message = format_args!("a fold takes 1 to {MAX_SOURCES} sources of whole elements");
        return Err(Error::invalid(message));
    }
    let inputs = (0..sources).map(|_| noise(*device, bytes)).collect::<Result<Vec<_>>>()?;
    let output = device.allocate(bytes)?;
    let sources: Vec<_> = inputs.iter().map(DeviceSpan::of_extent).collect();
    let dest = (DeviceSpan::of_extent(&output), false);
    time(*device, repeats, |stream| {
        DeviceSpan::fold((T::dtype(), op.for_kernels()), &sources, &[], dest, stream)
    })
}

/// Bytes that are finite in every float type. Zeroes could move faster than real data.
fn noise(device: Device, bytes: usize) -> Result<Extent> {
    let (extent, stream) = (device.allocate(bytes)?, device.stream_for(StreamRole::Spare));
    let hash = |index: usize| xxhash_rust::xxh3::xxh3_64(&index.to_ne_bytes());
    let words: Vec<_> = (0..1 << 17).map(|index| hash(index) & 0xbfff_bfff_bfff_bfff).collect();
    let (tile, tile_bytes) = (device.upload(&words)?, size_of_val(words.as_slice()));
    let tile = tile.extent().ok_or_else(|| Error::invalid("the tile is not on the device"))?;
    for at in (0..bytes).step_by(tile_bytes) {
        let len = tile_bytes.min(bytes - at);
        let to = DeviceSpan::of_extent(&extent).part(at, len)?;
        DeviceSpan::of_extent(tile).part(0, len)?.copy_to(to, &stream)?;
    }
    let filled = stream.record()?;
    poll_until(|| filled.is_reached()).map(|()| extent)
}

fn time(
    device: Device,
    repeats: u32,
    queue: impl Fn(&device::CudaStream) -> Result<()>,
) -> Result<Duration> {
    let (stream, repeats) = (device::CudaStream::new(device)?, repeats.max(1));
    queue(&stream)?;
    let start = stream.record_with_time()?;
    (0..repeats).try_for_each(|_| queue(&stream))?;
    let end = stream.record_with_time()?;
    poll_until(|| end.is_reached())?;
    Ok(end.elapsed_since(&start)?.unwrap_or_default() / repeats)
}
