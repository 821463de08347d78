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

    /// Whether this GPU can use the memory of another process's: either they are one GPU, or both
    /// processes see the same GPUs, and the driver reports peer access.
    pub(crate) fn is_linked_to(self, other: GpuId) -> bool {
        let (own, reach) = (self.gpu_id(), &self.0.topology.reach[self.ordinal()]);
        let sees_same_gpus =
            (other.topology_and_ordinal ^ own.topology_and_ordinal) & !ORDINAL_MASK == 0;
        other.gpu == own.gpu || sees_same_gpus && reach.get(other.ordinal()) == Some(&true)
    }
}
