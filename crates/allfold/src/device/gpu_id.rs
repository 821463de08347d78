//! Which GPU a rank uses, and whether ranks can reach each other's memory.

use xxhash_rust::xxh3::xxh3_64;

use super::context::Device;
use super::driver::{call, sys};
use crate::error::Result;

/// The GPUs that this process can see, by ordinal.
pub(super) struct Fleet {
    pub handles: Vec<sys::CUdevice>,
    /// Hashes of their UUIDs.
    ids: Vec<u64>,
    /// For each, which of them it has peer access to.
    reach: Vec<Vec<bool>>,
}

/// A GPU, as one process tells it to another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GpuId {
    gpu: u64,
    /// A hash of all the GPUs that the process can see, with the ordinal in the low bits.
    place: u64,
}

const ORDINAL_MASK: u64 = 0xffff;

impl Fleet {
    pub fn survey(count: usize) -> Result<Self> {
        let (mut handles, mut ids) = (vec![0; count], Vec::new());
        for (ordinal, handle) in handles.iter_mut().enumerate() {
            let mut uuid = sys::CUuuid { bytes: [0; 16] };
            // SAFETY: there is room for both answers.
            unsafe {
                call!(cuDeviceGet(handle, ordinal as i32))?;
                call!(cuDeviceGetUuid_v2(&raw mut uuid, *handle))?;
            }
            ids.push(xxh3_64(bytemuck::bytes_of(&uuid.bytes)));
        }
        let can_access = |from, to| {
            let mut answer = 1;
            if from != to {
                // SAFETY: there is room for the answer.
                unsafe { call!(cuDeviceCanAccessPeer(&raw mut answer, from, to)) }?;
            }
            Ok(answer != 0)
        };
        let row = |&from| handles.iter().map(|&to| can_access(from, to)).collect();
        let reach = handles.iter().map(row).collect::<Result<_>>()?;
        Ok(Self { handles, ids, reach })
    }
}

impl GpuId {
    pub fn from_words([gpu, place]: [u64; 2]) -> Self {
        Self { gpu, place }
    }

    pub fn words(self) -> [u64; 2] {
        [self.gpu, self.place]
    }

    /// The GPU's number in its own process.
    pub fn ordinal(self) -> usize {
        (self.place & ORDINAL_MASK) as usize
    }
}

impl Device {
    pub(crate) fn gpu_id(self) -> GpuId {
        let ids = &self.0.fleet.ids;
        let fleet = xxh3_64(bytemuck::cast_slice(ids)) & !ORDINAL_MASK;
        GpuId { gpu: ids[self.ordinal()], place: fleet | self.ordinal() as u64 }
    }

    /// Whether each of these GPUs, among them this one, can use the memory of all the others.
    /// Every process that has one of them gets the same answer: either they are one GPU, or all
    /// processes see the same GPUs, and so the same links.
    pub(crate) fn are_linked(self, gpu_ids: impl Iterator<Item = GpuId> + Clone) -> bool {
        let (own, reach) = (self.gpu_id(), &self.0.fleet.reach);
        let reaches = |from: GpuId, to: GpuId| {
            reach.get(from.ordinal()).and_then(|row| row.get(to.ordinal())) == Some(&true)
        };
        let is_in_fleet = |gpu_id: GpuId| (gpu_id.place ^ own.place) & !ORDINAL_MASK == 0;
        gpu_ids.clone().all(|gpu_id| gpu_id.gpu == own.gpu)
            || gpu_ids
                .clone()
                .all(|from| is_in_fleet(from) && gpu_ids.clone().all(|to| reaches(from, to)))
    }
}
