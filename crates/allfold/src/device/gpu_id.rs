//! Identifies a GPU across processes, so that ranks can tell whether their GPUs have peer access.

use xxhash_rust::xxh3::xxh3_64;

use super::context::Device;

/// The identity of a GPU, as one process sends it to another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GpuId {
    /// A hash of its UUID.
    gpu: u64,
    /// A hash of all the GPUs that the process can see, with the ordinal in the low bits.
    topology_and_ordinal: u64,
}

const ORDINAL_MASK: u64 = 0xffff;

impl GpuId {
    pub fn from_words([gpu, topology_and_ordinal]: [u64; 2]) -> Self {
        Self { gpu, topology_and_ordinal }
    }

    pub fn words(self) -> [u64; 2] {
        [self.gpu, self.topology_and_ordinal]
    }

    /// The GPU's number in its own process.
    pub fn ordinal(self) -> usize {
        (self.topology_and_ordinal & ORDINAL_MASK) as usize
    }
}

impl Device {
    pub(crate) fn gpu_id(self) -> GpuId {
        let ids = &self.0.topology.ids;
        let topology = xxh3_64(bytemuck::cast_slice(ids)) & !ORDINAL_MASK;
        GpuId { gpu: ids[self.ordinal()], topology_and_ordinal: topology | self.ordinal() as u64 }
    }

    /// Whether each of these GPUs, among them this one, can use the memory of all the others.
    /// Every process that has one of them gets the same answer: either they are one GPU, or all
    /// processes see the same GPUs, and so the same links.
    pub(crate) fn are_linked(self, gpu_ids: impl Iterator<Item = GpuId> + Clone) -> bool {
        let (own, reach) = (self.gpu_id(), &self.0.topology.reach);
        let reaches = |from: GpuId, to: GpuId| {
            reach.get(from.ordinal()).and_then(|row| row.get(to.ordinal())) == Some(&true)
        };
        let sees_same_gpus = |gpu_id: GpuId| {
            (gpu_id.topology_and_ordinal ^ own.topology_and_ordinal) & !ORDINAL_MASK == 0
        };
        gpu_ids.clone().all(|gpu_id| gpu_id.gpu == own.gpu)
            || gpu_ids
                .clone()
                .all(|from| sees_same_gpus(from) && gpu_ids.clone().all(|to| reaches(from, to)))
    }
}
